"""The adaptive softmax is an exact distribution over all of its clusters."""

import pytest
import torch

from lexkiln.baselines.layers.adaptive_softmax import AdaptiveSoftmax
from support.toys import init_random_weights

# These ids are at the boundaries of the four clusters.
TOKEN_IDS = torch.tensor([0, 1499, 1500, 5999, 6000, 18_000, 18_009])


@pytest.fixture
def softmax():
    return init_random_weights(AdaptiveSoftmax(vocab_size=18_010, hidden_size=16))


def test_adaptive_softmax_probabilities_sum_to_one(softmax):
    torch.testing.assert_close(softmax.compute_log_probs(torch.randn(7, 16)).exp().sum(1), torch.ones(7))


def test_adaptive_softmax_losses_match_log_probs(softmax):
    hidden_states = torch.randn(len(TOKEN_IDS), 16)
    expected = -softmax.compute_log_probs(hidden_states)[range(len(TOKEN_IDS)), TOKEN_IDS]
    torch.testing.assert_close(softmax.compute_token_losses(hidden_states, TOKEN_IDS), expected)


def test_adaptive_softmax_embeddings_are_distinct(softmax):
    assert len(softmax.embed_tokens(TOKEN_IDS).unique(dim=0)) == len(TOKEN_IDS)
