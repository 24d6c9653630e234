"""The fused, vocabulary-parallel cross-entropy, compared with the dense loss and its gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.nn.loss import ShardedVocabulary, build_label_target, compute_linear_cross_entropy
from support.ranks import run_on_ranks
from support.sharded import compute_loss_errors, compute_sharded_loss_errors


@given(st.integers(2, 200), st.integers(0, 40), st.sampled_from([0.0, 0.1]), st.booleans())
def test_fused_loss_matches_dense_loss(vocab_size, token_count, smoothing, use_soft_targets):
    assert max(compute_loss_errors(vocab_size, token_count, smoothing, use_soft_targets)) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_fused_loss_accumulates_over_chunks(dtype, tolerance):
    assert max(compute_loss_errors(9001, 1300, 0.1, False, dtype=dtype)) < tolerance


@pytest.mark.slow
def test_parallel_loss_matches_dense_loss_on_uneven_shards(subtests):
    cases = [
        (vocab_size, token_count, smoothing, use_soft_targets)
        for vocab_size, token_count in [(5, 9), (193, 9), (30001, 700)]
        for smoothing, use_soft_targets in [(0.0, False), (0.2, False), (0.0, True)]
    ]
    for rank, errors_by_case in enumerate(run_on_ranks(3, compute_sharded_loss_errors, 3, cases)):
        for case, errors in zip(cases, errors_by_case, strict=True):
            with subtests.test(rank=rank, case=case):
                assert max(errors) < 1e-4


def test_fused_loss_never_materializes_all_logits():
    element_counts = []

    class OutputSizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            output = operator(*args, **(kwargs or {}))
            element_counts.append(output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    token_count = 4096
    vocabulary = ShardedVocabulary(10_000, SINGLE_RANK_GROUP)
    hidden_states = torch.randn(token_count, 4, requires_grad=True)
    weight = torch.randn(vocabulary.size, 4, requires_grad=True)
    with OutputSizeRecorder():
        target = build_label_target(torch.zeros(token_count, dtype=torch.long), vocabulary)
        compute_linear_cross_entropy(hidden_states, weight, None, target, vocabulary).backward()
    assert vocabulary.size < max(element_counts) < token_count * vocabulary.size / 4
