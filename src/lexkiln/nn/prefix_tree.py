"""Attention over a prefix tree, which computes each token that several sequences share only once.

The choices of a question share its text, and few-shot prompts may share their solved examples. A causal model gives a
token the same hidden state in every sequence with the same prefix, so the sequences can be merged into a trie, in which
a token attends to itself and its ancestors. For "a b c", "a b d" and "a e":

    node           0  1  2  3  4
    input_ids      a  b  c  d  e
    position_ids   0  1  2  2  1
    subtree_ends   5  4  3  4  5

Nodes are numbered depth first, so i is j or an ancestor of j exactly if `i <= j < subtree_ends[i]`. It follows that a
range of consecutive nodes attends only to itself and to the ancestors of its first node. This is used twice:

- A forward pass takes any range of nodes, and inherits the keys and values of those ancestors from the previous pass.
- Within a pass, each block of queries attends to a short list of keys, so the cost is linear in the size of the pass.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.nn.attention import AttentionMaskSpec, round_up_to_bucket

QUERY_BLOCK_SIZE = 64
_KEY_LENGTH_MULTIPLE = 16  # CUDA's attention kernels need aligned masks.
# Each block gathers its own copy of its keys and values. This limits the copies for one call of the attention kernel.
_MAX_GATHERED_KEYS = {"cpu": 1 << 12, "cuda": 1 << 16}


@dataclass(frozen=True)
class PrefixTree:
    """A trie of token sequences. Its arrays have shape [node_count]."""

    input_ids: np.ndarray
    position_ids: np.ndarray
    subtree_ends: np.ndarray

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[np.ndarray], suffix_lengths: Sequence[int]
    ) -> tuple[Self, list[np.ndarray]]:
        """Return the trie of `sequences`, and the nodes of the last `suffix_lengths[i]` tokens of each sequence i.

        Only neighbors share their prefix, so `sequences` should be in the order of `sort_sequences`.
        """
        shared_lengths = compute_shared_lengths(sequences)
        node_count = sum(map(len, sequences)) - sum(shared_lengths)
        tree = cls(*np.zeros((3, node_count), np.int32))
        path = np.empty(0, np.int64)  # the nodes of the previous sequence
        suffix_nodes = []
        start = 0
        for sequence, shared_length, suffix_length in zip(sequences, shared_lengths, suffix_lengths, strict=True):
            stop = start + len(sequence) - shared_length
            tree.input_ids[start:stop] = sequence[shared_length:]
            tree.position_ids[start:stop] = np.arange(shared_length, len(sequence))
            path = np.concatenate([path[:shared_length], np.arange(start, stop)])
            tree.subtree_ends[path] = stop
            suffix_nodes.append(path[len(path) - suffix_length :].copy())
            start = stop
        return tree, suffix_nodes

    @property
    def node_count(self) -> int:
        return len(self.input_ids)

    def pad_nodes(self, node_count: int) -> PrefixTree:
        """Return a copy that has `node_count` nodes. Each added node is a sequence of one token."""
        padding = (0, node_count - self.node_count)
        padding_ends = np.arange(self.node_count, node_count, dtype=np.int32) + 1
        subtree_ends = np.concatenate([self.subtree_ends, padding_ends])
        return PrefixTree(np.pad(self.input_ids, padding), np.pad(self.position_ids, padding), subtree_ends)

    def iter_passes(self, pass_size: int, device: torch.device) -> Iterator[PrefixTreePass]:
        """Yield the backend of each `pass_size` nodes. The model must run on each before it runs on the next.

        `pass_size` is a multiple of `QUERY_BLOCK_SIZE` that divides `node_count`.
        """
        cache: dict[int, tuple[Tensor, Tensor]] = {}
        ancestors = np.empty(0, np.int64)
        for start in range(0, self.node_count, pass_size):
            nodes = np.concatenate([ancestors, np.arange(start, start + pass_size)])
            yield PrefixTreePass(self, nodes, len(ancestors), cache, device)
            ancestors = nodes[self.subtree_ends[nodes] > start + pass_size]


def sort_sequences(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of `sequences` in lexicographic order, in which all that share a prefix are adjacent."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())


def compute_shared_lengths(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return the length of the prefix that each of `sequences` shares with the one before it."""
    shared_lengths = []
    previous = np.empty(0)
    for sequence in sequences:
        length = min(len(sequence), len(previous))
        mismatches = np.flatnonzero(sequence[:length] != previous[:length])
        shared_lengths.append(int(mismatches[0]) if len(mismatches) else length)
        previous = sequence
    return shared_lengths


class _BlockGroup(NamedTuple):
    """Blocks of queries that one call of the attention kernel handles. Indices count from a pass's first key."""

    query_indices: Tensor  # [block_count, QUERY_BLOCK_SIZE]
    key_indices: Tensor  # [block_count, key_length]
    key_ends: Tensor  # [block_count, key_length]: each key's subtree end, or 0 for padding


class PrefixTreePass:
    """The causal `AttentionBackend` for one forward pass over a range of a tree's nodes. It is for inference only.

    `nodes` are the `ancestor_count` ancestors of the range's first node, followed by the range. `cache` holds those
    ancestors' keys and values by layer, and `attend` replaces them with those that the next pass needs.
    """

    def __init__(
        self,
        tree: PrefixTree,
        nodes: np.ndarray,
        ancestor_count: int,
        cache: dict[int, tuple[Tensor, Tensor]],
        device: torch.device,
    ) -> None:
        def copy_to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)

        subtree_ends = tree.subtree_ends[nodes] - nodes[ancestor_count] + ancestor_count  # as indices into `nodes`
        self._ancestor_count = ancestor_count
        self._cache = cache
        self._key_positions = copy_to_device(tree.position_ids[nodes])
        self._retained_indices = copy_to_device(np.flatnonzero(subtree_ends > len(nodes)))
        self._groups = [
            _BlockGroup(*map(copy_to_device, arrays))
            for arrays in _iter_block_groups(subtree_ends, ancestor_count, _MAX_GATHERED_KEYS[device.type])
        ]
        self.input_ids = copy_to_device(tree.input_ids[nodes[ancestor_count:]])
        self.position_ids = self._key_positions[ancestor_count:]

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, dropout: float
    ) -> Tensor:
        """Attend from each node to itself and its ancestors, and return [token_count, num_heads, head_dim]."""
        assert mask_spec.is_causal, "a prefix has the same hidden states in every sequence only in a causal model"
        if self._ancestor_count:
            cached_key, cached_value = self._cache[layer_index]
            key = torch.cat([cached_key, key])
            value = torch.cat([cached_value, value])
        self._cache[layer_index] = key[self._retained_indices], value[self._retained_indices]
        output = torch.empty_like(query)
        for group in self._groups:
            rows = group.query_indices - self._ancestor_count
            is_visible = self._build_mask(group, mask_spec.window_size)
            block_output = _attend_in_blocks(
                _gather_rows(query, rows),
                _gather_rows(key, group.key_indices),
                _gather_rows(value, group.key_indices),
                is_visible,
                dropout,
            )
            output.index_copy_(0, rows.flatten(), block_output.flatten(0, 1))
        return output

    def _build_mask(self, group: _BlockGroup, window_size: int | None) -> Tensor:
        """Return whether each query may attend to each key: [block_count, QUERY_BLOCK_SIZE, key_length]."""
        query_indices = group.query_indices[:, :, None]
        key_indices = group.key_indices[:, None, :]
        is_visible = (key_indices <= query_indices) & (query_indices < group.key_ends[:, None, :])
        if window_size is None:
            return is_visible
        return is_visible & (self._key_positions[query_indices] - window_size <= self._key_positions[key_indices])


def _iter_block_groups(
    subtree_ends: np.ndarray, first_query_index: int, max_key_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the fields of each `_BlockGroup`. The blocks of a group have similar numbers of keys."""
    blocks_by_key_length = defaultdict(list)
    ancestors = np.arange(first_query_index)
    for start in range(first_query_index, len(subtree_ends), QUERY_BLOCK_SIZE):
        query_indices = np.arange(start, start + QUERY_BLOCK_SIZE)
        key_indices = np.concatenate([ancestors, query_indices])
        key_ends = subtree_ends[key_indices]
        ancestors = key_indices[key_ends > start + QUERY_BLOCK_SIZE]
        key_length = round_up_to_bucket(len(key_indices), _KEY_LENGTH_MULTIPLE, buckets_per_doubling=2)
        padding = (0, key_length - len(key_indices))
        blocks_by_key_length[key_length].append(
            (query_indices, np.pad(key_indices, padding), np.pad(key_ends, padding))
        )
    for key_length, blocks in blocks_by_key_length.items():
        max_block_count = max(max_key_count // key_length, 1)
        for start in range(0, len(blocks), max_block_count):
            query_indices, key_indices, key_ends = map(
                np.stack, zip(*blocks[start : start + max_block_count], strict=True)
            )
            yield query_indices, key_indices, key_ends


def _gather_rows(states: Tensor, indices: Tensor) -> Tensor:
    """Return `states[indices]`. On a CPU, `index_select` copies whole rows, which is faster than indexing."""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor, dropout: float) -> Tensor:
    """Attend within each block. The states and the result have shape [block_count, length, heads, head_dim]."""
    block_count, query_length, num_heads, head_dim = query.shape
    num_kv_heads = key.shape[2]
    # The query heads that share a key head extend the query length, so GQA needs no copies of the keys.
    grouped_query = query.transpose(1, 2).reshape(block_count, num_kv_heads, -1, head_dim)
    mask = is_visible.repeat(1, num_heads // num_kv_heads, 1)[:, None]
    output = F.scaled_dot_product_attention(grouped_query, key.transpose(1, 2), value.transpose(1, 2), mask, dropout)
    return output.reshape(block_count, num_heads, query_length, head_dim).transpose(1, 2)
