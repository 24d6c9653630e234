"""Packed and flash attention, compared with a dense reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, varlen

from lexkiln.distributed.mesh import Mesh
from lexkiln.nn.attention import AttentionMaskSpec, PackedSequences, round_up_to_bucket
from lexkiln.nn.kernels import KernelChoices, use_kernels
from lexkiln.nn.varlen_attention import compute_varlen_attention
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.data_loader import move_to_device
from support.gpu_emulation import ArgumentRecorder, emulate_gpu

BIDIRECTIONAL = AttentionMaskSpec()
CAUSAL = AttentionMaskSpec(is_causal=True)
SLIDING_WINDOW = AttentionMaskSpec(window_size=2)
CAUSAL_WINDOW = AttentionMaskSpec(is_causal=True, window_size=3)
MASK_SPECS = [BIDIRECTIONAL, CAUSAL, SLIDING_WINDOW]


def compute_reference_attention(query, key, value, lengths, mask_spec):
    """Attend over packed sequences of `lengths` with an explicit [token_count, token_count] mask."""
    sequence_indices = torch.repeat_interleave(torch.tensor(lengths))
    distances = torch.arange(len(query))[:, None] - torch.arange(len(query))
    is_visible = sequence_indices[:, None] == sequence_indices
    if mask_spec.is_causal:
        is_visible &= distances >= 0
    if mask_spec.window_size:
        is_visible &= distances.abs() <= mask_spec.window_size
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_visible, -torch.inf).softmax(2), value)


def create_random_qkv(token_count, num_kv_heads):
    generator = torch.Generator().manual_seed(token_count)
    return [
        torch.randn(token_count, head_count, 16, generator=generator, requires_grad=True)
        for head_count in (4, num_kv_heads, num_kv_heads)
    ]


def compute_output_and_gradients(output, qkv):
    return [output, *torch.autograd.grad(output.sin().sum(), qkv)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
@given(
    lengths=st.lists(st.integers(1, 7) | st.integers(30, 100), min_size=1, max_size=6),
    mask_spec=st.sampled_from(MASK_SPECS),
    num_kv_heads=st.sampled_from([1, 2, 4]),
    multiple=st.integers(1, 4),
)
def test_packed_attention_matches_reference(dtype, tolerance, lengths, mask_spec, num_kv_heads, multiple):
    packing = PackedSequences.from_lengths(lengths, multiple)
    assert len(packing.position_ids) % multiple == 0
    qkv = create_random_qkv(sum(lengths), num_kv_heads)
    padded_qkv = [packing.pad_tokens(states).to(dtype) for states in qkv]
    output = packing.attend(0, *padded_qkv, mask_spec, 0.0)[: sum(lengths)].float()
    actual = compute_output_and_gradients(output, qkv)
    expected = compute_output_and_gradients(compute_reference_attention(*qkv, lengths, mask_spec), qkv)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt-tiny", "gpt2-tiny", "bert-tiny", "modernbert-tiny"])
def test_packed_logits_are_independent_of_other_sequences(recipe, trained):
    model = PretrainedModelSource(trained(recipe)).load_model(Mesh())
    packing = PackedSequences.from_lengths([5, 9, 9, 4])
    input_ids = torch.arange(10, 37)
    edited_ids = input_ids.clone()
    edited_ids[5:14] += 100
    logits = model.compute_logits(input_ids, packing)
    edited_logits = model.compute_logits(edited_ids, packing)
    assert (logits != edited_logits).any(1).tolist() == [False] * 5 + [True] * 9 + [False] * 13
    torch.testing.assert_close(logits[14:23], model.compute_logits(input_ids[14:23], PackedSequences.from_lengths([9])))


@pytest.mark.parametrize("kernel", ["flash2", "cudnn"])
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=20),
    mask_spec=st.sampled_from([*MASK_SPECS, CAUSAL_WINDOW]),
    num_kv_heads=st.sampled_from([1, 4]),
)
@settings(max_examples=15)
def test_varlen_call_matches_reference_with_emulated_kernel(kernel, lengths, mask_spec, num_kv_heads):
    packing = PackedSequences.from_lengths_bucketed(lengths).drop_host_lengths()
    qkv = create_random_qkv(sum(lengths), num_kv_heads)
    with emulate_gpu(), use_kernels(KernelChoices(kernel, kernel)):
        output = packing.attend(0, *(packing.pad_tokens(states).half() for states in qkv), mask_spec, 0.0)
        actual = compute_output_and_gradients(output[: sum(lengths)].float(), qkv)
    expected = compute_output_and_gradients(compute_reference_attention(*qkv, lengths, mask_spec), qkv)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("kernel", "mask_spec", "dropout", "expected_arguments"),
    [
        ("cudnn", CAUSAL, 0.0, {"backend": SDPBackend.CUDNN_ATTENTION.value, "is_causal": True, "enable_gqa": True}),
        ("cudnn", BIDIRECTIONAL, 0.0, {"backend": SDPBackend.CUDNN_ATTENTION.value, "is_causal": False}),
        ("cudnn", SLIDING_WINDOW, 0.0, {"backend": SDPBackend.FLASH_ATTENTION.value, "window_size": [2, 2]}),
        ("flash3", CAUSAL, 0.0, {"backend": SDPBackend.FLASH_ATTENTION.value, "window_size": [-1, 0]}),
        ("flash2", CAUSAL_WINDOW, 0.1, {"dropout_p": 0.1, "window_size_left": 3, "window_size_right": 0}),
    ],
)
def test_varlen_call_selects_backend_on_fake_h100(kernel, mask_spec, dropout, expected_arguments, monkeypatch):
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    monkeypatch.setattr(varlen, "_cudnn_version", lambda _: 92800)
    with FakeTensorMode(), ArgumentRecorder("_varlen_attn", "_flash_attention_forward") as recorder:
        cu_seqlens = torch.empty(17, dtype=torch.int32, device="cuda")
        qkv = [torch.empty(12, head_count, 16, dtype=torch.bfloat16, device="cuda") for head_count in (4, 2, 2)]
        mask = (mask_spec.is_causal, mask_spec.window_size)
        output = compute_varlen_attention(kernel, qkv, cu_seqlens, 128, *mask, dropout)
    assert output.shape == (12, 4, 16)
    assert {name: recorder.arguments[name] for name in expected_arguments} == expected_arguments


def test_web_batches_need_few_kernel_builds_and_graphs():
    rng = np.random.default_rng(0)
    packings = [PackedSequences.from_lengths_bucketed(rng.integers(3, 40, rng.integers(90, 110))) for _ in range(300)]
    assert len({(len(packing.cu_seqlens), packing.max_seqlen) for packing in packings}) <= 3
    assert len({len(packing.position_ids) for packing in packings}) <= 4


@given(st.integers(1, 10**6))
def test_bucket_wastes_at_most_a_quarter(count):
    rounded_count = round_up_to_bucket(count, 64, buckets_per_doubling=4)
    assert rounded_count % 64 == 0
    assert count <= rounded_count < count + max(64, count / 4)


@pytest.mark.gpu
@pytest.mark.parametrize("num_kv_heads", [1, 2, 4])
@pytest.mark.parametrize("mask_spec", MASK_SPECS)
def test_flash_attention_matches_reference(mask_spec, num_kv_heads):
    lengths = [5, 130, 1, 64]
    qkv = create_random_qkv(sum(lengths), num_kv_heads)
    packing = move_to_device(PackedSequences.from_lengths(lengths), torch.device("cuda"))
    output = packing.attend(0, *(states.cuda().bfloat16() for states in qkv), mask_spec, 0.0).float().cpu()
    actual_tensors = compute_output_and_gradients(output, qkv)
    expected_tensors = compute_output_and_gradients(compute_reference_attention(*qkv, lengths, mask_spec), qkv)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() / expected.norm() < 0.02


@pytest.fixture
def flash_dropout_weights():
    """Return flash attention's probabilities after dropout at rate 0.25, and the value tensor that exposes them."""
    packing = move_to_device(PackedSequences.from_lengths([64] * 8), torch.device("cuda"))
    query = torch.zeros(512, 4, 64, dtype=torch.bfloat16, device="cuda")
    # With an identity matrix as each sequence's values, the output equals the attention probabilities.
    value = torch.eye(64).repeat(8, 1)[:, None].repeat(1, 4, 1).to(query).requires_grad_()
    return packing.attend(0, query, query, value, BIDIRECTIONAL, 0.25), value


@pytest.mark.gpu
def test_flash_attention_dropout_matches_rate(flash_dropout_weights):
    weights, _ = flash_dropout_weights
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert weights.float().sum(2).mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.gpu
def test_flash_attention_backward_reuses_dropout_mask(flash_dropout_weights):
    weights, value = flash_dropout_weights
    (gradient,) = torch.autograd.grad(weights.sum(), value)
    weight_sum_per_key = weights.float().unflatten(0, (8, 64)).sum(1).mT.flatten(0, 1)
    torch.testing.assert_close(gradient[:, :, 0].float(), weight_sum_per_key, atol=0.01, rtol=0)
