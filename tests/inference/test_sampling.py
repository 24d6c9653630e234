"""Token sampling, compared with transformers' logits processors."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.inference.config import GenerationConfig
from lexkiln.inference.sampling import INVALID_TOKEN_ID, sample_next_tokens

QUANTILE_COUNT = 2000
EXTREME_UNIFORMS = torch.tensor([0, 1 - 2**-24])


@given(st.integers(0, 99), st.sampled_from([0.3, 1.0, 4.0]), st.integers(0, 12), st.sampled_from([0.01, 0.5, 0.9, 1.0]))
def test_sampled_distribution_matches_transformers(seed, temperature, top_k, top_p):
    logits = torch.randn(1, 10, generator=torch.Generator().manual_seed(seed))
    filtered_logits = transformers.TopKLogitsWarper(top_k or 10)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, filtered_logits).softmax(1)[0]
    config = GenerationConfig(temperature=temperature, top_k=top_k, top_p=top_p)
    uniforms = torch.arange(QUANTILE_COUNT) / QUANTILE_COUNT
    token_ids = sample_next_tokens(logits.expand(QUANTILE_COUNT, -1), uniforms, config)
    frequencies = token_ids.bincount(minlength=10) / QUANTILE_COUNT
    torch.testing.assert_close(frequencies, expected, atol=2 / QUANTILE_COUNT, rtol=0)


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"temperature": 1e-3, "top_k": 0}, {"top_p": 1e-300}])
def test_extreme_settings_select_most_probable_token(settings):
    logits = torch.tensor([[1.0, 3.0, 2.0]]).expand(2, -1)
    assert sample_next_tokens(logits, EXTREME_UNIFORMS, GenerationConfig(**settings)).tolist() == [1, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 0}, {"top_p": 0.5}])
def test_non_finite_row_gives_invalid_id(settings, value):
    logits = torch.tensor([[0.0, value], [-50.0, 50.0]])
    token_ids = sample_next_tokens(logits, EXTREME_UNIFORMS, GenerationConfig(**settings))
    assert token_ids.tolist() == [INVALID_TOKEN_ID, 1]
