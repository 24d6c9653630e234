"""Cached attention, compared with causal attention over the whole sequence."""

import pytest
import torch
import torch.nn.functional as F

from lexkiln.nn.attention import AttentionMaskSpec
from lexkiln.nn.kv_cache import KVCache


def create_batched_qkv(batch_size, length, num_kv_heads):
    """Return queries, keys and values of shape [batch_size, length, head_count, 16], with 4 query heads."""
    generator = torch.Generator().manual_seed(length)
    head_counts = (4, num_kv_heads, num_kv_heads)
    return [torch.randn(batch_size, length, head_count, 16, generator=generator) for head_count in head_counts]


def compute_causal_attention(qkv, window_size):
    query, key, value = (states.transpose(1, 2) for states in qkv)
    positions = torch.arange(query.shape[2])
    distances = positions[:, None] - positions
    is_visible = (distances >= 0) & (distances <= (window_size or len(positions)))
    return F.scaled_dot_product_attention(query, key, value, is_visible, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("window_size", [None, 2])
@pytest.mark.parametrize("capacity", [1, 16])
@pytest.mark.parametrize("prompt_length", [1, 4])
@pytest.mark.parametrize("beam_indices", [[0], [2, 0, 0]])
@torch.no_grad()
def test_kv_cache_matches_causal_attention_over_reordered_history(beam_indices, prompt_length, capacity, window_size):
    mask_spec = AttentionMaskSpec(is_causal=True, window_size=window_size)
    batch_size = len(beam_indices)
    all_qkv = create_batched_qkv(batch_size, 10, 2)
    cache = KVCache(capacity, batch_size)
    for length in range(prompt_length, 11):
        start = cache.length
        cache.extend(torch.zeros(batch_size * (length - start)))
        assert cache.position_ids.tolist() == list(range(start, length)) * batch_size
        actual = cache.attend(0, *(states[:, start:length].flatten(0, 1) for states in all_qkv), mask_spec, 0.0)
        expected = compute_causal_attention([states[:, :length] for states in all_qkv], window_size)
        torch.testing.assert_close(actual, expected[:, start:].flatten(0, 1))
        cache.reorder_cache(torch.tensor(beam_indices))
        for states in all_qkv:
            states[:, :length] = states[beam_indices, :length]
