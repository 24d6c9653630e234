"""The vectorized Kneser-Ney model, compared with Chen and Goodman's formulas implemented with dictionaries."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID
from lexkiln.baselines.text.language_modeling.kneser_ney import KneserNeyModel

WORD_ID_LISTS = st.lists(st.integers(2, 6), max_size=6)


def build_reference_model(sentences, vocab_size, order):
    """Return a function that gives the probability of a word after a context tuple."""
    raw_counts = Counter(
        tuple(sentence[start : start + length])
        for sentence in sentences
        for length in range(1, order + 1)
        for start in range(len(sentence) - length + 1)
    )
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts)
    counts = {
        ngram: count if len(ngram) == order or ngram[0] == BOS_ID else continuation_counts[ngram]
        for ngram, count in raw_counts.items()
    }
    del counts[BOS_ID,]

    def compute_discounts(length):
        n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
        y = n[1] / (n[1] + 2 * n[2])
        return [0, 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]

    discounts_by_length = {length: compute_discounts(length) for length in range(1, order + 1)}

    def compute_probability(context, word):
        lower_order_prob = compute_probability(context[1:], word) if context else 1 / (vocab_size - 1)
        next_word_counts = {ngram[-1]: count for ngram, count in counts.items() if ngram[:-1] == context}
        if not next_word_counts:
            return lower_order_prob
        discounts = discounts_by_length[len(context) + 1]
        word_count = next_word_counts.get(word, 0)
        discounted_count = word_count - discounts[min(word_count, 3)]
        discount_sum = sum(discounts[min(count, 3)] for count in next_word_counts.values())
        return (discounted_count + discount_sum * lower_order_prob) / sum(next_word_counts.values())

    return compute_probability


@pytest.mark.parametrize("order", [1, 2, 3])
def test_kneser_ney_probabilities_match_reference(order):
    rng = np.random.default_rng(0)
    vocab_size = 400
    sentences = [
        [BOS_ID, *(2 + rng.zipf(1.4, rng.integers(1, 12)) % (vocab_size - 2)).tolist(), EOS_ID] for _ in range(420)
    ]
    train_sentences = sentences[20:]
    dev_sentences = sentences[:20]
    compute_probability = build_reference_model(train_sentences, vocab_size, order)
    expected = [
        compute_probability(tuple(sentence[max(0, index - order + 1) : index]), sentence[index])
        for sentence in dev_sentences
        for index in range(1, len(sentence))
    ]
    model = KneserNeyModel.fit(np.concatenate(train_sentences), vocab_size, order)
    dev_ids = np.concatenate(dev_sentences)
    assert model.compute_token_probs(dev_ids)[dev_ids != BOS_ID] == pytest.approx(expected, rel=1e-5)


@given(st.lists(WORD_ID_LISTS, min_size=1, max_size=30), WORD_ID_LISTS, st.integers(1, 6))
def test_kneser_ney_next_token_probs_form_positive_distribution(sentences, context, order):
    token_ids = np.concatenate([[BOS_ID, *sentence, EOS_ID] for sentence in sentences])
    probs = KneserNeyModel.fit(token_ids, 8, order).compute_next_token_probs(np.array([BOS_ID, *context]))
    assert probs.sum() == pytest.approx(1)
    assert (probs[1:] > 0).all()
