"""The CPU dropout implementation."""

import pytest
import torch

from lexkiln.nn.dropout import apply_dropout


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def inputs(request):
    """Return nonzero inputs with one column for each 16-bit part of a random 64-bit integer."""
    torch.manual_seed(0)
    return torch.rand(200_000, 4).add(1).to(request.param)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_dropout_zeroes_elements_independently_at_rate(rate, inputs):
    is_dropped = (apply_dropout(inputs, rate) == 0).double()
    standard_error = (rate * (1 - rate) / len(inputs)) ** 0.5
    assert (is_dropped.mean(0) - rate).abs().max() < 4 * standard_error
    assert (is_dropped.T.corrcoef() - torch.eye(4)).abs().max() < 0.01


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_dropout_rescales_remaining_elements(rate, inputs):
    outputs = apply_dropout(inputs, rate)
    assert outputs.dtype == inputs.dtype
    assert (outputs.double() / inputs)[outputs != 0].mean().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


@pytest.mark.parametrize("shape", [(0, 3), (3, 1), (7, 5)])
def test_dropout_backward_uses_forward_mask(shape):
    ones = torch.ones(shape).T.requires_grad_()
    outputs = apply_dropout(ones, 0.5)
    outputs.sum().backward()
    assert torch.equal(ones.grad, outputs)


def test_dropout_is_identity_outside_training():
    assert apply_dropout(torch.ones(100), 0.5, training=False).eq(1).all()
