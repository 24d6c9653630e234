"""The linear layer that splits a single token's product over the CPU threads."""

import pytest
import torch
import torch.nn.functional as F

from lexkiln.distributed.tensor_parallel_layers import compute_inference_linear


@pytest.mark.parametrize("thread_count", [1, 2, 7])
@pytest.mark.parametrize("weight_shape", [(1001, 300), (3, 100_000)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_single_token_matches_dense_product(thread_count, weight_shape, has_bias, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, weight_shape[1]), weight_shape, weight_shape[:1]]
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    expected = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    actual = compute_inference_linear(x, weight, bias if has_bias else None)
    torch.testing.assert_close(actual.double(), expected, atol=1e-2, rtol=1e-4)
