"""On a GPU, FP8 products match their CPU emulation, and selective checkpointing saves the memory that is planned."""

import pytest
import torch

from lexkiln import api
from lexkiln.nn.fp8 import compute_fp8_linear
from support.blocks import (
    build_block,
    compute_max_matrix_error,
    compute_output_and_gradients,
    compute_relative_error,
    estimate_saved_bytes,
    measure_saved_bytes,
)
from support.gpu import pretrain_without_host_sync
from support.runs import assert_same_training, make_pretrain_kwargs

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
requires_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="the GPU has no FP8 tensor cores"
)

ALIGNED_SIZES = ("model.hidden=64", "model.mlp=96")
LENGTHS = [100, 37, 64]  # The sum is not a multiple of 16.


@requires_fp8
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("token_count", [1, 77, 512])
def test_fp8_linear_matches_cpu(token_count, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(token_count, 256), (144, 256), (144,), (token_count, 144)]
    operands = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def compute_results(device):
        *leaves, grad_output = (operand.to(device, copy=True).requires_grad_() for operand in operands)
        output = compute_fp8_linear(*leaves)
        return [tensor.cpu() for tensor in (output, *torch.autograd.grad(output, leaves, grad_output))]

    for actual, expected in zip(compute_results("cuda"), compute_results("cpu"), strict=True):
        assert compute_relative_error(actual, expected) < 0.01  # Rounding to FP8 itself gives 0.04 to 0.06.


@requires_fp8
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_fp8_block_is_close_to_bf16_block(is_compiled):
    block = build_block("qwen3", "cuda", torch.bfloat16)
    expected = compute_output_and_gradients(block, LENGTHS)
    block.set_fp8(True)
    if is_compiled:
        torch.compiler.reset()
        block.compile_stages()
    assert 0.03 < compute_max_matrix_error(compute_output_and_gradients(block, LENGTHS), expected) < 0.2


@pytest.mark.parametrize(
    ("family", "is_compiled"), [("qwen3", False), ("gpt2", False), ("bert", False), ("qwen3", True)], ids=str
)
def test_selective_checkpointing_keeps_gradients_and_matches_estimate(family, is_compiled):
    lengths = [256] * 4
    # The compiler draws other dropout masks than eager code.
    block = build_block(family, "cuda", torch.bfloat16, hidden=256, mlp=768, dropout=0 if is_compiled else 0.1)
    expected = compute_output_and_gradients(block, lengths)
    block.activation_checkpointing = "selective"
    if is_compiled:
        torch.compiler.reset()
        block.compile_stages()
    assert compute_max_matrix_error(compute_output_and_gradients(block, lengths), expected) < 0.03
    estimated_bytes = estimate_saved_bytes(block, lengths[0], is_compiled)
    assert measure_saved_bytes(block, lengths) == pytest.approx(estimated_bytes, rel=0.08)


@requires_fp8
@pytest.mark.parametrize(
    ("recipe", "zero_stage", "checkpointing"),
    [("gpt-tiny", 0, "false"), ("gpt-tiny", 3, "selective"), ("bert-tiny", 0, "false")],
)
def test_fp8_training_is_close_to_fp32_on_cpu(
    recipe, zero_stage, checkpointing, run_on_gpu, trained, data_for, tmp_path
):
    overrides = ("train.device=cuda", "train.precision=bf16", "train.compile=false", "train.fp8=true")
    layout = (f"parallel.zero={zero_stage}", f"parallel.activation_checkpointing={checkpointing}")
    job = make_pretrain_kwargs(recipe, data_for(recipe), tmp_path / "run", *ALIGNED_SIZES, *overrides, *layout)
    is_synchronized = zero_stage == 3  # ZeRO 3 reads the gradient norm on the host.
    run_on_gpu(api.pretrain if is_synchronized else pretrain_without_host_sync, **job)
    assert_same_training(job["out"], trained(recipe, *ALIGNED_SIZES), tolerance=0.1)
