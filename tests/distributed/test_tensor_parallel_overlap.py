"""Matrix products run between the launch of a tensor-parallel collective and its wait, and no gradient changes.

A block's backward pass has two reduce-scatters: the MLP's, and then attention's.
"""

import pytest
import torch

from support.overlap import (
    compare_blocks_with_synchronous_collectives,
    count_overlapped_products_in_compiled_block,
    count_overlapped_products_in_pretraining,
)
from support.ranks import run_on_ranks
from support.runs import make_pretrain_kwargs

pytestmark = pytest.mark.slow


def test_weight_gradients_overlap_reduce_scatter_and_are_unchanged():
    # A key is a family, activation checkpointing, FP8, and the prefix of the frozen parameters' names.
    expected_counts = {
        **{("qwen3", mode, False, None): [2, 3] for mode in (False, "selective", True)},
        **{("bert", mode, False, None): [1, 3] for mode in (False, "selective", True)},
        ("gpt2", False, False, "attention.key.weight"): [1, 2],
        ("gpt2", "selective", False, "feed_forward"): [0, 3],
        ("llama", "selective", True, None): [0, 0],  # Eager FP8 layers compute both gradients in one node.
    }
    for counts in run_on_ranks(2, compare_blocks_with_synchronous_collectives, list(expected_counts)):
        assert dict(zip(expected_counts, counts, strict=True)) == expected_counts


def test_weight_gradients_overlap_reduce_scatter_under_zero3(data_for, tmp_path):
    overrides = ("parallel.tensor=2", "parallel.zero=3", "model.layers=2", "train.global_batch=2", "train.steps=1")
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path / "run", "model.kv_heads=2", *overrides)
    assert run_on_ranks(2, count_overlapped_products_in_pretraining, job) == [[2, 3, 2, 3]] * 2


def test_compiled_block_overlaps_reduce_scatter_and_repeated_all_gather():
    [counts] = run_on_ranks(1, count_overlapped_products_in_compiled_block, "llama", "selective")
    mlp_count, attention_count = counts["reduce_scatter_tensor"]
    assert mlp_count >= 2
    assert attention_count >= 3
    if torch.__version__ >= "2.16":  # torch 2.11 does not repeat the all-gather in compiled code.
        # Each branch also all-gathers the gradient of its output, which all of its products need.
        assert sum(count > 0 for count in counts["all_gather_into_tensor"]) >= 2
