"""Muon's orthogonalization, weight decay and the learning rate schedules."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.training.optim.config import OptimizerConfig
from lexkiln.training.optim.muon import orthogonalize_matrices
from support.runs import read_checkpoint_tensors


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)])
def test_orthogonalize_matches_torch_muon(shape):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = gradient.clone()
    torch.optim.Muon([weight], lr=1.0, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    expected = -weight.detach()
    actual = orthogonalize_matrices(gradient[None])[0] * 0.2 * max(shape) ** 0.5
    assert (actual - expected).norm() / actual.norm() < 0.05  # torch iterates in bf16.


def test_orthogonalize_preserves_zero_matrix():
    assert not orthogonalize_matrices(torch.zeros(2, 4, 6)).any()


@pytest.mark.slow
def test_weight_decay_skips_norms_and_biases(trained):
    overrides = ("train.steps=1", "optimizer.lr=0.001", "optimizer.warmup_fraction=0")
    undecayed = read_checkpoint_tensors(trained("gpt2-tiny", *overrides, "optimizer.weight_decay=0"))
    decayed = read_checkpoint_tensors(trained("gpt2-tiny", *overrides, "optimizer.weight_decay=100"))
    unchanged_names = {name for name, tensor in undecayed.items() if torch.equal(tensor, decayed[name])}
    assert unchanged_names == {name for name, tensor in undecayed.items() if tensor.ndim == 1}


@given(st.integers(1, 300), st.sampled_from(["cosine", "linear", "constant"]), st.floats(0, 0.5), st.floats(0, 0.5))
def test_lr_schedule_is_positive_and_unimodal(step_count, schedule, warmup_fraction, hold_fraction):
    config = OptimizerConfig(
        lr=2, schedule=schedule, warmup_fraction=warmup_fraction, hold_fraction=hold_fraction, final_lr_scale=0
    )
    learning_rates = [config.compute_lr(step, step_count) for step in range(1, step_count + 1)]
    peak_index = learning_rates.index(2)
    assert learning_rates[: peak_index + 1] == sorted(learning_rates[: peak_index + 1])
    assert learning_rates[peak_index:] == sorted(learning_rates[peak_index:], reverse=True)
    assert 0 < min(learning_rates) <= max(learning_rates) == 2


def test_cosine_schedule_matches_torch():
    config = OptimizerConfig(lr=1, warmup_fraction=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90, eta_min=0.1)
    for step in range(11, 101):
        assert config.compute_lr(step, 100) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
