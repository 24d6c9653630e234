"""Log-likelihoods over a prefix tree, compared with transformers on each request alone."""

import numpy as np
import pytest
import torch

from lexkiln.distributed.mesh import Mesh
from lexkiln.evaluation.few_shot.requests import EncodedRequest
from lexkiln.inference.loglikelihood import compute_loglikelihoods
from support.few_shot import create_requests, score_with_transformers
from support.generation import FAMILIES, create_prompts, generate_with_transformers, load_gpt, save_random_gpt


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    hf_model = save_random_gpt("gpt2", directory)
    return load_gpt(directory), hf_model


@pytest.mark.parametrize("family", FAMILIES)
def test_loglikelihoods_match_transformers_at_any_pass_size(family, tmp_path):
    hf_model = save_random_gpt(family, tmp_path)
    prompt = create_prompts(90)[0]
    greedy_request = EncodedRequest(np.array(prompt + generate_with_transformers(hf_model, prompt, 3)), 3)
    requests = [*create_requests(24, max_length=110), greedy_request]
    expected_values, expected_is_greedy = zip(
        *(score_with_transformers(hf_model, item) for item in requests), strict=True
    )
    model = load_gpt(tmp_path)
    for max_pass_tokens in (64, 200, None):
        result = compute_loglikelihoods(model, requests, Mesh(), max_pass_tokens=max_pass_tokens)
        assert result.values.tolist() == pytest.approx(expected_values, abs=2e-4)
        assert result.is_greedy.tolist() == list(expected_is_greedy)
        assert result.is_truncated.tolist() == [len(request.token_ids) > 97 for request in requests]
    assert result.is_greedy[-1]


def test_loglikelihoods_compute_shared_tokens_once_and_project_only_scored_rows(gpt2):
    model, _ = gpt2
    prefix = create_prompts(90)[0]
    requests = [EncodedRequest(np.array([*prefix, first, last]), 2) for first in range(38) for last in range(3)]
    row_counts = {model.stack: [], model.head: []}
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: row_counts[module].append(len(inputs[0])))
        for module in row_counts
    ]
    compute_loglikelihoods(model, requests, Mesh(), max_pass_tokens=64)
    for hook in hooks:
        hook.remove()
    assert row_counts[model.stack] == [64, 64]  # 90 + 38 tokens
    assert row_counts[model.head] == [0, 1 + 38]


def test_loglikelihoods_score_continuation_longer_than_context_in_parts(gpt2):
    model, hf_model = gpt2
    token_ids = np.array(create_prompts(125)[0])
    parts = [EncodedRequest(token_ids[:stop], length) for stop, length in ((53, 48), (101, 48), (125, 24))]
    expected = sum(score_with_transformers(hf_model, part)[0] for part in parts)
    result = compute_loglikelihoods(model, [EncodedRequest(token_ids, 120)], Mesh())
    assert result.values.tolist() == pytest.approx([expected], abs=1e-3)


def test_loglikelihoods_treat_only_first_of_tied_tokens_as_greedy(tmp_path):
    save_random_gpt("llama", tmp_path)
    model = load_gpt(tmp_path)
    torch.nn.init.zeros_(model.head.weight)
    result = compute_loglikelihoods(model, [EncodedRequest(np.array([5, label]), 1) for label in (0, 1)], Mesh())
    assert result.is_greedy.tolist() == [True, False]
    assert result.values.tolist() == pytest.approx([-np.log(97)] * 2)
