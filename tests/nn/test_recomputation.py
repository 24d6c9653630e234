"""Selective activation checkpointing changes no gradient, repeats no product, and saves the memory that is planned."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lexkiln.nn.recomputation import call_with_recomputed_input
from support.blocks import (
    build_block,
    compute_max_matrix_error,
    compute_output_and_gradients,
    estimate_saved_bytes,
    measure_saved_bytes,
)

FAMILIES = ["qwen3", "llama", "gpt2", "bert", "gpt_neox", "olmo2", "gemma3_text"]
SEQ_LEN = 128
EQUAL_LENGTHS = [SEQ_LEN] * 4


def test_call_with_recomputed_input_recomputes_once_and_restores_views():
    inputs = torch.randn(4, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64, requires_grad=True)
    calls = []

    def produce():
        calls.append(None)
        return inputs.tanh()[1:], inputs.exp()

    def consume(tensors):
        first, second = tensors
        return (first.t() @ second[1:]).sin().sum() + (first[:, 2:] * second[:3, :4]).sum()

    actual = torch.autograd.grad(call_with_recomputed_input(consume, produce), inputs)
    assert len(calls) == 2
    torch.testing.assert_close(actual, torch.autograd.grad(consume(produce()), inputs), rtol=0, atol=0)


@pytest.mark.parametrize("fp8", [False, True], ids=["fp32", "fp8"])
@pytest.mark.parametrize("lengths", [[80, 80], [20, 45, 7]], ids=["equal", "unequal"])
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_gives_identical_gradients_with_dropout(family, lengths, fp8):
    block = build_block(family, dropout=0.2, attention_dropout=0.1 if len(set(lengths)) > 1 else 0)
    block.set_fp8(fp8)
    expected = compute_output_and_gradients(block, lengths)
    for block.activation_checkpointing in ("selective", True):
        torch.testing.assert_close(compute_output_and_gradients(block, lengths), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_selective_checkpointing_repeats_no_matrix_product(family):
    block = build_block(family)
    flops = {}
    for block.activation_checkpointing in (False, "selective", True):
        with FlopCounterMode(display=False) as counter:
            compute_output_and_gradients(block, [32, 32])  # At this length, attention is two products that it counts.
        flops[block.activation_checkpointing] = counter.get_total_flops()
    assert flops[False] == flops["selective"] < flops[True] / 1.2


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_bytes_match_estimate(family):
    block = build_block(family, hidden=128, mlp=384)
    saved_bytes = {}
    for mode in (False, "selective"):
        block.activation_checkpointing = mode
        saved_bytes[mode] = measure_saved_bytes(block, EQUAL_LENGTHS)
        assert saved_bytes[mode] == pytest.approx(estimate_saved_bytes(block, SEQ_LEN), rel=0.04)
    assert saved_bytes["selective"] < 0.82 * saved_bytes[False]


@pytest.mark.slow
def test_compiled_selective_checkpointing_matches_eager_gradients_and_estimate(monkeypatch):
    block = build_block("qwen3", hidden=128, mlp=384)
    expected = compute_output_and_gradients(block, EQUAL_LENGTHS)
    # This backend decides what to save as Inductor does, without generating code.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()
    block.activation_checkpointing = "selective"
    block.compile_stages()
    assert compute_max_matrix_error(compute_output_and_gradients(block, EQUAL_LENGTHS), expected) < 1e-5
    estimated_bytes = estimate_saved_bytes(block, SEQ_LEN, is_compiled=True)
    assert measure_saved_bytes(block, EQUAL_LENGTHS) == pytest.approx(estimated_bytes, rel=0.04)
