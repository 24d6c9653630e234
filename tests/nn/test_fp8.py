"""FP8 linear layers match an independent model of FP8 rounding, and call cuBLAS as it requires."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lexkiln.nn.fp8 import _Fp8Linear, compute_fp8_linear
from support.blocks import (
    build_block,
    build_block_inputs,
    compute_max_matrix_error,
    compute_output_and_gradients,
    compute_relative_error,
)

# (mantissa bits, exponent of the smallest normal number, largest number), from Micikevicius et al. (2022).
E4M3 = (3, -6, 448)
E5M2 = (2, -14, 57344)


class ScaledProductRecorder(TorchDispatchMode):
    """Records the positional arguments of every FP8 product."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._scaled_mm.default:
            self.calls.append(args)
        return func(*args, **kwargs or {})


def round_to_format(tensor, number_format):
    """Scale, round to nearest even and unscale `tensor` in fp64, without torch's FP8 dtypes."""
    mantissa_bits, min_exponent, max_value = number_format
    scale = 2.0 ** math.floor(math.log2(max_value / tensor.abs().max().item()))
    scaled = tensor.detach().double() * scale
    spacing = 2.0 ** (scaled.abs().log2().floor().clamp(min=min_exponent) - mantissa_bits)
    return (scaled / spacing).round() * spacing / scale


def sample_operands(token_count, dtype=torch.float32, magnitude=1.0):
    """Return inputs, a weight, a bias and an output gradient."""
    generator = torch.Generator().manual_seed(token_count)
    shapes = [(token_count, 48), (32, 48), (32,), (token_count, 32)]
    return [(magnitude * torch.randn(shape, generator=generator)).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("magnitude", [1e-9, 1.0, 1e6])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("token_count", [1, 17, 64])
def test_fp8_linear_matches_rounded_operands(token_count, dtype, tolerance, magnitude):
    inputs, weight, bias, grad_output = sample_operands(token_count, dtype, magnitude)
    output = compute_fp8_linear(inputs, weight, bias)
    gradients = torch.autograd.grad(output, (inputs, weight, bias), grad_output)
    rounded_inputs = round_to_format(inputs, E4M3)
    rounded_weight = round_to_format(weight, E4M3)
    rounded_gradient = round_to_format(grad_output, E5M2)
    expected_tensors = (
        rounded_inputs @ rounded_weight.T + bias,
        rounded_gradient @ rounded_weight,
        rounded_gradient.T @ rounded_inputs,
        grad_output.double().sum(0),
    )
    for actual, expected in zip((output, *gradients), expected_tensors, strict=True):
        assert actual.dtype == dtype
        assert compute_relative_error(actual, expected) < tolerance


def test_fp8_linear_rounds_shards_like_the_whole_tensor():
    inputs, weight, _, _ = sample_operands(64)
    shard_factors = torch.tensor([1.0, 0.07]).repeat_interleave(24)  # The two shards get different scales.
    inputs = inputs * shard_factors
    weight = weight / shard_factors
    shards = zip(inputs.chunk(2, 1), weight.chunk(2, 1), strict=True)
    sharded_output = sum(compute_fp8_linear(*operands) for operands in shards)
    output = compute_fp8_linear(inputs, weight)
    assert (
        compute_relative_error(sharded_output, output) < compute_relative_error(output, F.linear(inputs, weight)) / 50
    )


@pytest.mark.parametrize("token_count", [0, 5])
def test_fp8_linear_of_zero_or_empty_operands_is_zero(token_count):
    inputs, weight, _, grad_output = sample_operands(token_count, magnitude=0.0)
    output = compute_fp8_linear(inputs, weight)
    assert output.shape == grad_output.shape
    assert not any(tensor.any() for tensor in (output, *torch.autograd.grad(output, (inputs, weight), grad_output)))


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("operand_index", [0, 3], ids=["inputs", "grad_output"])
def test_fp8_linear_does_not_hide_non_finite_values(operand_index, value):
    operands = sample_operands(16)
    operands[operand_index].data[0, 0] = value
    inputs, weight, _, grad_output = operands
    (grad_weight,) = torch.autograd.grad(compute_fp8_linear(inputs, weight), weight, grad_output)
    assert not grad_weight.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("token_count", [1, 17, 64])
def test_fp8_linear_meets_cublas_requirements_on_fake_cuda_tensors(token_count, dtype):
    """torch's meta kernel checks layouts and sizes. The other rules are those of ATen's `_scaled_mm_out_cuda`."""
    # Autograd's engine needs a real device, so the two passes are called directly.
    context = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = (True, True)
    with FakeTensorMode(), ScaledProductRecorder() as recorder:
        inputs = torch.empty(token_count, 48, dtype=dtype, device="cuda")
        weight = torch.empty(32, 48, dtype=dtype, device="cuda")
        output = _Fp8Linear.forward(context, inputs, weight)
        context.saved_tensors = context.to_save
        gradients = _Fp8Linear.backward(context, output)
    assert [(tensor.shape, tensor.dtype) for tensor in gradients] == [(inputs.shape, dtype), (weight.shape, dtype)]
    assert len(recorder.calls) == 3
    for left, right, left_scale, right_scale, *_ in recorder.calls:
        assert left.stride() == (left.shape[1], 1)
        assert right.stride() == (1, right.shape[0])
        assert right.shape[0] % 16 == right.shape[1] % 16 == 0
        assert right.dtype == torch.float8_e4m3fn  # Two E5M2 operands are not supported.
        for scale in (left_scale, right_scale):
            assert (scale.numel(), scale.dtype, scale.device.type) == (1, torch.float32, "cuda")


@pytest.mark.parametrize(("family", "matrix_count"), [("qwen3", 7), ("bert", 6)])
def test_block_uses_fp8_for_every_product_in_training_only(family, matrix_count):
    block = build_block(family)
    expected = compute_output_and_gradients(block, [20, 13])
    block.set_fp8(True)
    with ScaledProductRecorder() as recorder:
        actual = compute_output_and_gradients(block, [20, 13])
    assert len(recorder.calls) == 3 * matrix_count
    assert 0.01 < compute_max_matrix_error(actual, expected) < 0.2
    assert torch.equal(compute_output_and_gradients(block.eval(), [20, 13])["output"], expected["output"])
    block.train().set_fp8(False)
    torch.testing.assert_close(compute_output_and_gradients(block, [20, 13]), expected, rtol=0, atol=0)


def test_compiled_block_saves_no_fp8_copies():
    """A saved copy of a weight would keep the whole model on every rank under ZeRO 3."""
    block = build_block("qwen3")
    block.set_fp8(True)
    # This backend decides what to save as Inductor does, without generating code.
    compiled_mlp = torch.compile(block.feed_forward, backend="aot_eager", fullgraph=True)
    saved_tensors = []
    hidden_states, *_ = build_block_inputs(block, [33])
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None):
        compiled_mlp(hidden_states)
    weight_addresses = {weight.data_ptr() for weight in block.feed_forward.parameters()}
    assert weight_addresses <= {tensor.data_ptr() for tensor in saved_tensors}
    assert {tensor.dtype for tensor in saved_tensors} == {torch.float32}
