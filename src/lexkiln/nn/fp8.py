"""A linear layer whose three matrix products run in 8-bit floating point (Micikevicius et al., 2022).

    output      = inputs        @ weight.T     E4M3 x E4M3
    grad_inputs = grad_output   @ weight       E5M2 x E4M3
    grad_weight = grad_output.T @ inputs       E5M2 x E4M3

E4M3 has 4 exponent bits and 3 mantissa bits. Gradients span more orders of magnitude, so they use E5M2. Each operand is
multiplied by one scale, computed from its current largest magnitude, and the product is divided by both scales. The
products are accumulated in higher precision, and nothing is kept between calls, so checkpoints have no FP8 state.

Every scale is a power of two, which changes only exponents. An element therefore rounds to the same value under any
such scale, unless it is small enough to become subnormal. Tensor-parallel ranks and micro-batches thus agree on the
rounding without exchanging their maxima, which would take a collective for every operand.

torchao has the same arithmetic, but offers it as a replacement for `nn.Linear`, which our layers are not, and leaves it
to the compiler whether FP8 copies of the weights are saved. On a CPU, `torch._scaled_mm` converts its operands to fp32
or bf16 itself, so the same code runs there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FORWARD_DTYPE = torch.float8_e4m3fn
_GRADIENT_DTYPE = torch.float8_e5m2
_INNER_SIZE_MULTIPLE = 16  # cuBLAS requires this of the dimension that a product sums over.
_MIN_MAGNITUDE = 1e-30  # Keeps the scale of an all-zero tensor finite.


def compute_fp8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(inputs, weight, bias)`, with FP8 operands in the forward pass and in the backward pass.

    `inputs` has shape [token_count, in_features] and `weight` [out_features, in_features], both in bf16 or both in
    fp32. On a GPU, both feature counts must be multiples of 16. `bias` is added in the dtype of `inputs`.
    """
    if inputs.shape[0] == 0:  # An empty tensor has no maximum.
        return F.linear(inputs, weight, bias)
    output = _Fp8Linear.apply(inputs, weight)
    return output if bias is None else output + bias


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        input_scale = _compute_scale(inputs, _FORWARD_DTYPE)
        weight_scale = _compute_scale(weight, _FORWARD_DTYPE)
        # ZeRO 3 and selective checkpointing can free these originals and restore them later, but not FP8 copies.
        ctx.save_for_backward(inputs, weight, input_scale, weight_scale)
        inputs_fp8 = _quantize(inputs, input_scale, _FORWARD_DTYPE)
        weight_fp8 = _quantize(weight, weight_scale, _FORWARD_DTYPE)
        # Fast accumulation loses low bits of long sums, so the backward pass, which sums over tokens, does without it.
        return _compute_product(inputs_fp8, weight_fp8, input_scale, weight_scale, inputs.dtype, use_fast_accum=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight, input_scale, weight_scale = ctx.saved_tensors
        grad_scale = _compute_scale(grad_output, _GRADIENT_DTYPE)
        # Scales are positive, so this changes no value. It makes the quantization below depend on the gradient, without
        # which torch.compile would move it to the forward pass and save the FP8 copies.
        input_scale = input_scale.copysign(grad_scale)
        weight_scale = weight_scale.copysign(grad_scale)
        grad_fp8 = _quantize(grad_output, grad_scale, _GRADIENT_DTYPE)
        grad_inputs = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            weight_fp8 = _quantize(weight, weight_scale, _FORWARD_DTYPE)
            grad_inputs = _compute_product(grad_fp8, _transpose(weight_fp8), grad_scale, weight_scale, inputs.dtype)
        if ctx.needs_input_grad[1]:
            if padding_count := -inputs.shape[0] % _INNER_SIZE_MULTIPLE:  # Zero rows add nothing to the sum.
                inputs = F.pad(inputs, (0, 0, 0, padding_count))
                grad_fp8 = _quantize(F.pad(grad_output, (0, 0, 0, padding_count)), grad_scale, _GRADIENT_DTYPE)
            inputs_fp8 = _quantize(inputs, input_scale, _FORWARD_DTYPE)
            grad_weight = _compute_product(
                _transpose(grad_fp8), _transpose(inputs_fp8), grad_scale, input_scale, weight.dtype
            )
        return grad_inputs, grad_weight


def _compute_scale(tensor: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    """Return, as an fp32 scalar, the largest power of two by which `tensor` can be multiplied within `fp8_dtype`.

    If `tensor` is not finite, neither is the scale's reciprocal, so the product is NaN and the step is skipped.
    """
    max_magnitude = tensor.abs().amax().float().clamp(min=_MIN_MAGNITUDE)
    return (torch.finfo(fp8_dtype).max / max_magnitude).log2().floor().exp2()


def _quantize(tensor: Tensor, scale: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    """Return `tensor * scale` in `fp8_dtype`. The multiplication is exact in bf16 too, as `scale` is a power of two."""
    return (tensor * scale).to(fp8_dtype)


@torch.library.custom_op("lexkiln::transpose_fp8", mutates_args=())
def _transpose(matrix: Tensor) -> Tensor:
    """Return a contiguous transpose.

    It is an operator of its own, which torch.compile cannot fuse into a norm's backward kernel. That kernel works on
    rows, so it would write the transpose a byte at a time, which on an H100 cost more than FP8 saves.
    """
    if matrix.is_cpu:
        return matrix.t().clone(memory_format=torch.contiguous_format)
    from lexkiln.nn.triton_transpose import transpose_bytes  # Only torch's GPU builds install Triton.

    return transpose_bytes(matrix)


_transpose.register_fake(lambda matrix: matrix.new_empty(matrix.shape[1], matrix.shape[0]))


def _compute_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype,
    use_fast_accum: bool = False,
) -> Tensor:
    """Return (`left` / `left_scale`) @ (`right` / `right_scale`).T in `dtype`, for FP8 matrices [m, k] and [n, k].

    FP8 tensor cores need both operands to be contiguous along k, which `_transpose` provides.
    """
    return torch._scaled_mm(
        left.contiguous(),
        right.contiguous().t(),
        left_scale.reciprocal(),
        right_scale.reciprocal(),
        out_dtype=dtype,
        use_fast_accum=use_fast_accum,
    )
