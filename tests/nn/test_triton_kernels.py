"""The Triton kernels without a GPU: their results under Triton's interpreter, and their compilation for each GPU."""

import itertools

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lexkiln.nn import loss
from lexkiln.nn.kernels import KernelChoices, use_kernels
from lexkiln.nn.triton_loss import cross_entropy_kernel
from lexkiln.nn.triton_transpose import transpose_kernel
from support.gpu_emulation import ArgumentRecorder
from support.ranks import run_on_ranks
from support.sharded import check_triton_transpose, compute_triton_loss_errors

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_interpreted_kernel_matches_dense_loss(tp_size, subtests):
    # The shards are uneven, and the largest vocabulary spans several blocks on each rank.
    cases = list(itertools.product([5, 193, 17001], [7], [0.0, 0.2], TOLERANCES))
    for errors_by_case in run_on_ranks(tp_size, compute_triton_loss_errors, tp_size, cases):
        for case, errors in zip(cases, errors_by_case, strict=True):
            with subtests.test(case=str(case)):
                assert max(errors) < TOLERANCES[case[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(("computes_statistics", "writes_gradient"), [(True, True), (True, False), (False, True)])
def test_kernel_compiles_with_vector_memory_access(capability, computes_statistics, writes_gradient):
    constants = {
        "computes_statistics": computes_statistics,
        "writes_gradient": writes_gradient,
        "block_size": 8192,
    }
    types = ["*bf16", "*i64", "*fp32", "*fp32", "*fp32", "i32", "i32", "fp32", *["constexpr"] * len(constants)]
    names = cross_entropy_kernel.arg_names
    alignments = {(names.index(name),): [["tt.divisibility", 16]] for name in ("logits_pointer", "padded_column_count")}
    source = ASTSource(cross_entropy_kernel, dict(zip(names, types, strict=True)), constants, alignments)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 32})
    assert kernel.asm["cubin"]
    assert "ld.global.v4" in kernel.asm["ptx"]
    assert ("st.global.v4" in kernel.asm["ptx"]) is writes_gradient


@pytest.mark.slow
def test_interpreted_transpose_matches_torch():
    assert run_on_ranks(1, check_triton_transpose, [(1, 1), (16, 48), (300, 129)]) == [[True] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_transpose_compiles_with_vector_memory_access(capability):
    signature = dict(zip(transpose_kernel.arg_names, ["*u8", "*u8", "i32", "i32", "constexpr"], strict=True))
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    source = ASTSource(transpose_kernel, signature, {"tile_size": 128}, alignments)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
    assert kernel.asm["cubin"]
    assert "ld.global.v4" in kernel.asm["ptx"]
    assert "st.global.v4" in kernel.asm["ptx"]


def test_weight_gradient_is_accumulated_by_the_product_on_fake_gpu():
    with FakeTensorMode(), use_kernels(KernelChoices(loss="triton")), ArgumentRecorder("addmm") as recorder:
        total = torch.empty(64, 8, device="cuda")
        left, right = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in [(64, 5), (5, 8)])
        loss._accumulate_product_(total, left, right)
    assert recorder.arguments["self"] is recorder.arguments["out"] is total
    assert (recorder.arguments["out_dtype"], recorder.arguments["beta"]) == (torch.float32, 1)
