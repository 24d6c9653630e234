"""A key-value cache whose rows hold sequences of different lengths, and the attention backends that use it.

Unlike in `KVCache`, positions are tensors and the buffers stay at their addresses, so a decoding step can be captured
as a CUDA graph. The key and the value of a token are stored in the slot whose index is the token's position.
"""

import itertools
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.nn.attention import AttentionMaskSpec, PackedSequences

# Attending to this many masked slots costs a CPU about as much as another call of the attention kernel.
_SPAN_LENGTH_TOLERANCE = 32


class RowSpan(NamedTuple):
    """Consecutive cache rows whose first `key_length` slots are read by one call of the attention kernel."""

    first_row: int
    row_count: int
    key_length: int
    needs_mask: bool = True  # False if every row uses exactly `key_length` slots.


class StaticKVCache:
    """The keys and values of `row_count` sequences of up to `capacity` tokens. Layers are allocated on first use."""

    def __init__(self, row_count: int, capacity: int) -> None:
        self.row_count = row_count
        self.capacity = capacity
        self._buffers: dict[int, Tensor] = {}  # By layer: [2, row_count, num_kv_heads, capacity, head_dim].
        self._slot_views: dict[int, Sequence[Tensor]] = {}  # Its two halves, as [row_count, capacity, ...].

    def store(self, layer_index: int, row_indices: Tensor, position_ids: Tensor, key: Tensor, value: Tensor) -> None:
        """Write `key` and `value`, [token_count, num_kv_heads, head_dim], at `row_indices` and `position_ids`."""
        if layer_index not in self._buffers:
            # Unused slots must be finite, because a masked slot has the weight 0, and 0 * NaN is NaN.
            shape = (2, self.row_count, key.shape[1], self.capacity, key.shape[2])
            self._set_buffer(layer_index, _allocate_zeros(key, shape))
        keys, values = self._slot_views[layer_index]
        keys.index_put_((row_indices, position_ids), key)
        values.index_put_((row_indices, position_ids), value)

    def get_span(self, layer_index: int, span: RowSpan) -> tuple[Tensor, Tensor]:
        """Return views of the keys and values in `span`, each [row_count, num_kv_heads, key_length, head_dim]."""
        buffer = self._buffers[layer_index]
        if span.row_count < self.row_count:
            buffer = buffer.narrow(1, span.first_row, span.row_count)
        keys, values = buffer.narrow(3, 0, span.key_length).unbind()
        return keys, values

    def grow_buffers(self, capacity: int) -> None:
        """Move the contents to buffers of `capacity` slots. This invalidates any graph that uses the cache."""
        for layer_index, buffer in self._buffers.items():
            self._set_buffer(layer_index, F.pad(buffer, (0, 0, 0, capacity - self.capacity)))
        self.capacity = capacity

    def _set_buffer(self, layer_index: int, buffer: Tensor) -> None:
        self._buffers[layer_index] = buffer
        self._slot_views[layer_index] = buffer.transpose(2, 3).unbind()


def _allocate_zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `like.new_zeros(shape)`. On a CPU its pages cost nothing until written, and a short row writes few."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


@dataclass(frozen=True)
class PrefillBackend:
    """The `AttentionBackend` that reads packed prompts, and stores their keys and values in `cache`."""

    cache: StaticKVCache
    packing: PackedSequences
    row_indices: Tensor  # [token_count]: the cache row of each token

    @property
    def position_ids(self) -> Tensor:
        return self.packing.position_ids

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, dropout: float
    ) -> Tensor:
        self.cache.store(layer_index, self.row_indices, self.position_ids, key, value)
        return self.packing.attend(layer_index, query, key, value, mask_spec, dropout)


def group_rows_by_length(key_lengths: dict[int, int]) -> list[RowSpan]:
    """Return spans that cover the rows in `key_lengths`, in order, each with rows of similar key length."""

    def get_group_key(indexed_row: tuple[int, int]) -> tuple[int, int]:
        index, row = indexed_row
        return row - index, key_lengths[row] // _SPAN_LENGTH_TOLERANCE  # `row - index` changes at a gap.

    spans = []
    for _, indexed_rows in itertools.groupby(enumerate(key_lengths), get_group_key):
        rows = [row for _, row in indexed_rows]
        lengths = {key_lengths[row] for row in rows}
        spans.append(RowSpan(rows[0], len(rows), max(lengths), needs_mask=len(lengths) > 1))
    return spans


class DecodingBackend:
    """The `AttentionBackend` for one new token in each row of `spans`.

    `row_indices` lists those rows, and `position_ids` the tokens' positions. Both have shape [batch_size].
    """

    def __init__(
        self,
        cache: StaticKVCache,
        spans: Sequence[RowSpan],
        row_indices: Tensor,
        position_ids: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.position_ids = position_ids
        self._cache = cache
        self._spans = spans
        self._row_indices = row_indices
        self._row_counts = [span.row_count for span in spans]
        self._dtype = dtype
        self._biases_by_window: dict[int | None, list[Tensor | None]] = {}

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, dropout: float
    ) -> Tensor:
        """Store `key` and `value`, and attend to each row's slots up to its position, within any sliding window."""
        self._cache.store(layer_index, self._row_indices, self.position_ids, key, value)
        biases = self._get_biases(mask_spec.window_size)
        # The query heads that share a key head take the role of the query length, so GQA needs no copy of the cache.
        grouped_query = query.view(*key.shape[:2], -1, key.shape[2])  # [batch_size, num_kv_heads, group_size, head_dim]
        outputs = [
            F.scaled_dot_product_attention(queries, *self._cache.get_span(layer_index, span), bias, dropout)
            for span, queries, bias in zip(self._spans, self._split_into_spans(grouped_query), biases, strict=True)
        ]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output.flatten(1, 2)

    def _get_biases(self, window_size: int | None) -> list[Tensor | None]:
        """Return the additive mask of each span, or None if it needs none. Layers with equal windows share them."""
        if window_size not in self._biases_by_window:
            self._biases_by_window[window_size] = [
                _build_slot_bias(positions, span, window_size, self._dtype)
                for span, positions in zip(self._spans, self._split_into_spans(self.position_ids), strict=True)
            ]
        return self._biases_by_window[window_size]

    def _split_into_spans(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(self._row_counts) if len(self._spans) > 1 else [rows]


def _build_slot_bias(position_ids: Tensor, span: RowSpan, window_size: int | None, dtype: torch.dtype) -> Tensor | None:
    """Return the additive mask, [batch_size, 1, 1, key_length], or None if all slots of `span` are visible.

    It hides the slots after `position_ids`, and those more than `window_size` before them.
    """
    max_distance = span.key_length if window_size is None else window_size
    exceeds_window = span.key_length - 1 > max_distance
    if not (span.needs_mask or exceeds_window):
        return None
    slot_indices = torch.arange(span.key_length, device=position_ids.device)
    positions = position_ids.view(-1, 1, 1, 1)
    is_hidden = slot_indices > positions
    if exceeds_window:
        is_hidden |= slot_indices < positions - max_distance
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
