"""The prefix tree, and its attention compared with attention over each sequence alone."""

import numpy as np
import pytest
import torch

from lexkiln.nn.attention import AttentionMaskSpec, compute_batched_attention
from lexkiln.nn.prefix_tree import QUERY_BLOCK_SIZE, PrefixTree, sort_sequences
from support.few_shot import create_requests


def test_prefix_tree_numbers_nodes_depth_first():
    sequences = [np.array(ids) for ids in ([1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 4], [1, 5], [6])]
    tree, suffix_nodes = PrefixTree.from_sequences(sequences, [1, 3, 2, 1, 2, 1])
    assert tree.input_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert tree.position_ids.tolist() == [0, 1, 2, 2, 1, 0]
    assert tree.subtree_ends.tolist() == [5, 4, 3, 4, 5, 6]
    assert [nodes.tolist() for nodes in suffix_nodes] == [[1], [0, 1, 2], [1, 3], [3], [0, 4], [5]]


@pytest.mark.parametrize("window_size", [None, 1, 70])
@pytest.mark.parametrize("block_count", [1, 3])
def test_prefix_tree_attention_matches_separate_sequences(window_size, block_count):
    sequences = [request.token_ids for request in create_requests(40, max_length=200, seed=block_count)]
    sequences = [sequences[index] for index in sort_sequences(sequences)]
    tree, paths = PrefixTree.from_sequences(sequences, list(map(len, sequences)))
    assert tree.node_count == len({tuple(ids[: length + 1]) for ids in sequences for length in range(len(ids))})
    pass_size = block_count * QUERY_BLOCK_SIZE
    tree = tree.pad_nodes(tree.node_count + -tree.node_count % pass_size)
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(tree.node_count, head_count, 8, generator=generator) for head_count in (6, 2, 2)]
    mask_spec = AttentionMaskSpec(is_causal=True, window_size=window_size)
    passes = zip(
        tree.iter_passes(pass_size, torch.device("cpu")), *(item.split(pass_size) for item in states), strict=True
    )
    output = torch.cat([backend.attend(0, query, key, value, mask_spec, 0.0) for backend, query, key, value in passes])
    for path in paths:
        expected = compute_batched_attention(*(item[None, path] for item in states), mask_spec, 0.0)
        torch.testing.assert_close(output[None, path], expected)
