"""Batched generation with CUDA graphs, compared with transformers and with the CPU."""

import pytest
import torch

from lexkiln.inference import generation
from support.generation import (
    FAMILIES,
    create_generator,
    create_prompts,
    generate_ids,
    generate_with_transformers,
    load_gpt,
    save_random_gpt,
)

pytestmark = pytest.mark.gpu
PROMPTS = create_prompts(3, 70, 1, 31, 9)


@pytest.fixture(scope="module", params=FAMILIES)
def saved_gpt(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    return directory, save_random_gpt(request.param, directory)


def generate_with_graph(model, prompts, **options):
    generator = create_generator(model, prompts, **options)
    completions = generator.generate_completions()
    assert generator.decoder.graph, "the step fell back to eager execution"
    return completions


@pytest.mark.parametrize("batch_size", [1, 3])
def test_graph_greedy_generation_matches_transformers(saved_gpt, batch_size):
    directory, hf_model = saved_gpt
    actual = generate_with_graph(load_gpt(directory, "cuda"), PROMPTS, temperature=0, batch_size=batch_size)
    assert actual == [generate_with_transformers(hf_model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("sampling", [{"top_k": 0}, {"top_k": 20}, {"top_k": 0, "top_p": 0.9}], ids=str)
def test_graph_sampling_beyond_context_matches_cpu(saved_gpt, sampling, batch_size):
    directory, _ = saved_gpt
    options = {"max_new_tokens": 40, "batch_size": batch_size, **sampling}
    actual = generate_with_graph(load_gpt(directory, "cuda"), PROMPTS, **options)
    expected = generate_ids(load_gpt(directory), PROMPTS, **options)
    # Rounding moves the boundaries between quantiles, which changes about one token in 10,000.
    assert sum(ids != expected_ids for ids, expected_ids in zip(actual, expected, strict=True)) <= 1


def test_graph_is_captured_again_after_cache_growth(saved_gpt, monkeypatch):
    directory, hf_model = saved_gpt
    monkeypatch.setattr(generation, "_INITIAL_NEW_TOKEN_CAPACITY", 1)
    prompts = create_prompts(40, 4)
    actual = generate_with_graph(load_gpt(directory, "cuda"), prompts, temperature=0, max_new_tokens=40)
    assert actual == [generate_with_transformers(hf_model, prompt, 40) for prompt in prompts]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_greedy_tokens_are_near_fp32_maximum(saved_gpt, dtype):
    directory, hf_model = saved_gpt
    completions = generate_with_graph(load_gpt(directory, "cuda", dtype), PROMPTS, temperature=0)
    for prompt, new_ids in zip(PROMPTS, completions, strict=True):
        logits = hf_model(torch.tensor([prompt + new_ids])).logits[0, len(prompt) - 1 : -1]
        deficits = logits.amax(1) - logits[range(len(new_ids)), new_ids]
        assert deficits.mean() < 0.1  # A random token has a deficit of about 4.
