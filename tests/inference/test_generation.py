"""Batched generation, with the CPU's decoder and with the GPU's decoder on an emulated CUDA graph."""

import contextlib
import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operation_trace import OperationTrace
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lexkiln.errors import UserError
from lexkiln.inference import decoding, generation
from lexkiln.inference.config import GenerationConfig
from lexkiln.inference.decoding import Decoder, GraphDecoder
from lexkiln.models.registry import build_meta_model
from lexkiln.nn.static_kv_cache import RowSpan
from support.generation import (
    FAMILIES,
    VOCAB_SIZE,
    create_generator,
    create_prompts,
    generate_ids,
    generate_with_transformers,
    load_gpt,
    save_random_gpt,
)
from support.graph_emulation import EmulatedGraph

SAMPLING_SETTINGS = [{"temperature": 0}, {"top_k": 0}, {"top_k": 20, "top_p": 0.9}]
for_each_decoder = pytest.mark.parametrize("decoder_class", [Decoder, GraphDecoder])


class DecompositionMode(TorchDispatchMode):
    """Decomposes operators such as `to` and `reshape`, which look like views in inference mode even if they copy."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with self:
            result = operator.decompose(*args, **(kwargs or {})) if operator.is_view else NotImplemented
        return operator(*args, **(kwargs or {})) if result is NotImplemented else result


class InferenceGraph(EmulatedGraph):
    def __init__(self, function, device):
        def run_decomposed():
            with DecompositionMode():
                return function()

        super().__init__(run_decomposed, device)


@pytest.fixture(scope="module", autouse=True)
def emulated_cuda_graphs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CapturedGraph", InferenceGraph)
        patch.setattr(decoding, "use_capture_stream", contextlib.nullcontext)
        yield


@pytest.fixture(scope="module", params=FAMILIES)
def model_pair(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    hf_model = save_random_gpt(request.param, directory)
    return load_gpt(directory), hf_model


@pytest.fixture(scope="module")
def short_context_pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    hf_model = save_random_gpt("gpt2", directory, context_length=12)
    return load_gpt(directory), hf_model


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_random_gpt("llama", directory)
    return directory


@pytest.fixture
def model(model_directory):
    return load_gpt(model_directory)


@pytest.fixture
def decoding_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lexkiln"), "propagate", True)
    return caplog


@for_each_decoder
def test_greedy_batch_matches_transformers(model_pair, decoder_class):
    model, hf_model = model_pair
    prompts = create_prompts(3, 70, 1, 31, 9)
    generator = create_generator(model, prompts, decoder_class, temperature=0, batch_size=3)
    assert generator.generate_completions() == [generate_with_transformers(hf_model, prompt) for prompt in prompts]
    assert decoder_class is Decoder or generator.decoder.graph


@pytest.mark.slow
@for_each_decoder
@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(1, 15), min_size=2, max_size=5),
    batch_size=st.integers(2, 4),
    sampling=st.sampled_from(SAMPLING_SETTINGS),
)
def test_completion_is_independent_of_batch(short_context_pair, decoder_class, lengths, batch_size, sampling):
    model, _ = short_context_pair
    prompts = create_prompts(*lengths)
    options = {"eos_token_ids": range(5), **sampling}
    expected = [generate_ids(model, [prompt], **options)[0] for prompt in prompts]
    assert generate_ids(model, prompts, decoder_class, batch_size=batch_size, **options) == expected


@for_each_decoder
def test_generation_continues_from_second_half_of_full_context(short_context_pair, decoder_class):
    model, hf_model = short_context_pair
    prompts = create_prompts(2, 11, 12, 17)
    for prompt, actual in zip(prompts, generate_ids(model, prompts, decoder_class, temperature=0), strict=True):
        window = prompt[-12:]
        expected = []
        for _ in range(20):
            expected.append(int(hf_model(torch.tensor([window])).logits[0, -1].argmax()))
            window = [*window, expected[-1]][-6 if len(window) == 12 else 0 :]
        assert actual == expected


@for_each_decoder
def test_cache_growth_preserves_completions(model, decoder_class, monkeypatch):
    prompts = create_prompts(50, 4)
    expected = generate_ids(model, prompts, max_new_tokens=30)
    monkeypatch.setattr(generation, "_INITIAL_NEW_TOKEN_CAPACITY", 1)
    generator = create_generator(model, prompts, decoder_class, max_new_tokens=30)
    assert generator.decoder.cache.capacity == 64
    assert generator.generate_completions() == expected


@for_each_decoder
def test_eos_token_stops_only_its_sequence(model, decoder_class):
    prompts = create_prompts(5, 6, 7)
    unstopped = generate_ids(model, prompts, temperature=0)
    eos_token_id = unstopped[0][4]
    expected = [ids[: [*ids, eos_token_id].index(eos_token_id)] for ids in unstopped]
    assert len(set(map(len, expected))) > 1
    assert generate_ids(model, prompts, decoder_class, [eos_token_id], temperature=0) == expected


@pytest.mark.parametrize("sampling", SAMPLING_SETTINGS)
def test_padding_ids_are_never_sampled(model, sampling):
    assert np.max(generate_ids(model, create_prompts(2, 5), vocab_size=10, **sampling)) < 10


def test_sampling_is_uniform_across_prompts_and_steps(model):
    token_ids = np.array(generate_ids(model, create_prompts(*[4] * 100), vocab_size=4, temperature=1e6))
    for first_ids, second_ids in [(token_ids[:-1], token_ids[1:]), (token_ids[:, :-1], token_ids[:, 1:])]:
        pair_frequencies = np.bincount((4 * first_ids + second_ids).ravel()) / first_ids.size
        assert pair_frequencies == pytest.approx([1 / 16] * 16, abs=0.02)


@for_each_decoder
def test_non_finite_logits_are_rejected(model, decoder_class):
    prompts = create_prompts(3)
    model.tokens.weight[generate_ids(model, prompts)[0][4]] = torch.nan
    with pytest.raises(UserError, match="logits for prompt 1 are not finite"):
        generate_ids(model, prompts, decoder_class)


def test_cache_rows_are_bounded_by_batch_size_and_memory(model, monkeypatch):
    prompts = create_prompts(*[12] * 50)
    assert create_generator(model, prompts, batch_size=8).decoder.cache.row_count == 8
    row_bytes = 2 * 2 * 2 * 16 * (12 + 20) * 4
    monkeypatch.setattr(generation, "get_memory_per_rank", lambda *_: 4 * model.count_parameters() + 6 * row_bytes)
    assert create_generator(model, prompts, batch_size=8).decoder.cache.row_count == 3


@pytest.mark.parametrize(("decoder_class", "expected"), [(Decoder, [1] * 20), (GraphDecoder, [1, 16, 3])])
def test_tokens_are_streamed_at_each_host_read(model, decoder_class, expected):
    chunks = create_generator(model, create_prompts(4), decoder_class).iter_chunks()
    assert [len(chunk.token_ids) for chunk in chunks] == expected


@pytest.mark.parametrize("sampling", SAMPLING_SETTINGS)
def test_static_steps_issue_identical_operations_without_host_reads(model_pair, sampling):
    decoder = GraphDecoder(model_pair[0], GenerationConfig(**sampling), VOCAB_SIZE, row_count=3, capacity=64)
    decoder._has_graph_failed = True  # A replay would repeat its operations by construction.
    traces = []
    for rows, position in [([0, 1, 2], 0), ([0, 1, 2], 1), ([1], 17)]:
        positions = np.full((1, len(rows)), position)
        decoder.decode_rows(rows, positions[0] + 7, positions, np.full(positions.shape, position / 20, np.float32))
        with OperationTrace() as trace:
            decoder._run_static_step()
        traces.append(trace)
    assert traces[0].operations == traces[1].operations == traces[2].operations
    assert traces[0].launch_count > 20
    assert traces[0].host_reads == []


def test_cpu_step_does_not_read_unused_cache_slots(model):
    byte_counts = []
    for max_new_tokens in (3, 90):
        chunks = create_generator(model, create_prompts(4), max_new_tokens=max_new_tokens).iter_chunks()
        next(chunks)
        with OperationTrace() as trace:
            next(chunks)
        byte_counts.append([step.byte_count for step in trace.operations if "attention" in step.name])
    assert byte_counts[0] == byte_counts[1] != []


@pytest.mark.parametrize("sampling", SAMPLING_SETTINGS)
def test_static_step_runs_on_fake_cuda_tensors(model_pair, sampling):
    model = build_meta_model(model_pair[0].config, dtype=torch.bfloat16).eval()
    with FakeTensorMode(), torch.no_grad():
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                module._parameters[name] = torch.empty(parameter.shape, dtype=torch.bfloat16, device="cuda")
        decoder = Decoder(model, GenerationConfig(**sampling), VOCAB_SIZE - 1, 3, 64)
        indices = torch.empty(3, dtype=torch.int64, device="cuda")
        uniforms = torch.empty(3, device="cuda")
        token_ids, _ = decoder.run_step([RowSpan(0, 3, 64)], indices, indices, indices, uniforms)
    assert (token_ids.shape, token_ids.dtype, token_ids.device.type) == ((3,), torch.int64, "cuda")


class UncapturableGraph:
    def __init__(self, function, device):
        raise RuntimeError("operation not permitted when stream is capturing")


class WrongLogitsGraph(InferenceGraph):
    def replay(self):
        token_ids, logits = super().replay()
        return token_ids, logits * torch.tensor([[1], [1.1]])


class StaleInputsGraph:
    def __init__(self, function, device):
        output = function()
        self.replay = lambda: output


class WrongIdsGraph(InferenceGraph):
    def replay(self):
        token_ids, logits = super().replay()
        return (token_ids + 1) % VOCAB_SIZE, logits


@pytest.mark.parametrize(
    ("graph_class", "reason"),
    [
        (UncapturableGraph, "not permitted"),
        (WrongLogitsGraph, "by 10.0%"),
        (StaleInputsGraph, "logits differ"),
        (WrongIdsGraph, "token ids differ"),
    ],
)
def test_faulty_graph_falls_back_to_eager_steps(model, graph_class, reason, monkeypatch, decoding_log):
    monkeypatch.setattr(decoding, "CapturedGraph", graph_class)
    prompts = create_prompts(3, 8)
    assert generate_ids(model, prompts, GraphDecoder) == generate_ids(model, prompts)
    (message,) = decoding_log.messages
    assert "without a CUDA graph" in message
    assert reason in message
