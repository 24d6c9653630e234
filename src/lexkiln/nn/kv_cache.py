"""The key-value cache of autoregressive decoding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.nn.attention import AttentionMaskSpec, compute_batched_attention


class KVCache:
    """The `AttentionBackend` for autoregressive decoding of `batch_size` sequences of equal length.

    It stores each layer's keys and values, so that a new token costs one forward pass over that token alone. The
    first pass may hold an entire prompt per sequence (prefill), and each later pass holds one token per sequence.
    Call `extend` before each pass. The buffers are allocated for `capacity` tokens, and double when they are full.
    """

    def __init__(self, capacity: int, batch_size: int = 1) -> None:
        self.capacity = capacity
        self.batch_size = batch_size
        self.length = 0  # Tokens per sequence, including those of the current pass.
        self.position_ids = torch.empty(0)
        # By layer, the keys and the values: [2, batch_size, capacity, num_kv_heads, head_dim].
        self._buffers: dict[int, Tensor] = {}

    def extend(self, input_ids: Tensor) -> None:
        """Reserve positions for `input_ids`, of shape [batch_size * new_length], which the next pass will read."""
        new_length = input_ids.shape[0] // self.batch_size
        assert self.length == 0 or new_length == 1
        positions = torch.arange(self.length, self.length + new_length, device=input_ids.device)
        self.position_ids = positions.expand(self.batch_size, -1).flatten()
        self.length += new_length
        if self.length > self.capacity:
            added_capacity = max(self.capacity, self.length - self.capacity)
            self.capacity += added_capacity
            self._buffers = {
                layer_index: F.pad(buffer, (0, 0, 0, 0, 0, added_capacity))
                for layer_index, buffer in self._buffers.items()
            }

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, dropout: float
    ) -> Tensor:
        """Store `key` and `value`, and attend causally to the stored tokens in the window of `mask_spec`."""
        if layer_index not in self._buffers:
            self._buffers[layer_index] = key.new_empty(2, self.batch_size, self.capacity, *key.shape[1:])
        new_length = query.shape[0] // self.batch_size
        new_shape = (self.batch_size, new_length, -1, query.shape[2])
        keys, values = self._buffers[layer_index].narrow(2, 0, self.length).unbind()
        keys.narrow(1, -new_length, new_length).copy_(key.view(new_shape))
        values.narrow(1, -new_length, new_length).copy_(value.view(new_shape))
        if new_length > 1:
            mask_spec = AttentionMaskSpec(is_causal=True, window_size=mask_spec.window_size)
        else:  # A single new token needs no mask, because it attends to every token that its window contains.
            if mask_spec.window_size is not None:
                keys, values = (states[:, -mask_spec.window_size - 1 :] for states in (keys, values))
            mask_spec = AttentionMaskSpec()
        return compute_batched_attention(query.view(new_shape), keys, values, mask_spec, dropout).flatten(0, 1)

    @torch.no_grad()
    def reorder_cache(self, beam_indices: Tensor) -> None:
        """Make sequence i continue from sequence `beam_indices[i]`, as beam search requires after each step."""
        for layer_index, buffer in self._buffers.items():
            reordered = torch.empty_like(buffer)
            torch.index_select(
                buffer.narrow(2, 0, self.length), 1, beam_indices, out=reordered.narrow(2, 0, self.length)
            )
            self._buffers[layer_index] = reordered
