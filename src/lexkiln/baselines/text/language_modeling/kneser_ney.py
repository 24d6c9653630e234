"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), vectorized with NumPy.

An n-gram's key is `context_id * vocab_size + last_token_id`. Its id is the index of that key among the sorted keys of
its order, and serves as the `context_id` of the next order. The empty context has the id 0.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from lexkiln.baselines.text.corpus import BOS_ID

_NO_NGRAM = -1  # The id at a position whose n-gram is unseen or would cross a sentence boundary.
_MAX_DISCOUNT_INDEX = 3  # There are discounts for the counts 0, 1, 2, and 3 or more.
_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])  # These apply if there is too little text to estimate discounts.


class _NgramTable(NamedTuple):
    """The n-grams of one order. The field names are part of the stored array names."""

    grams: np.ndarray  # The sorted keys.
    share: np.ndarray  # The discounted probability of each n-gram, given its context.
    rest: np.ndarray  # The backoff weight of each context: the probability mass that the next lower order distributes.


class KneserNeyModel:
    """An n-gram language model with one table per order, starting with unigrams."""

    def __init__(self, tables: list[_NgramTable], vocab_size: int) -> None:
        self._tables = tables
        self._vocab_size = vocab_size
        self.order = len(tables)

    @classmethod
    def fit(cls, token_ids: np.ndarray, vocab_size: int, order: int) -> Self:
        """Estimate a model from `token_ids`: concatenated sentences, each between `BOS_ID` and `EOS_ID`."""
        keys_by_order, counts_by_order = _count_ngrams(token_ids, vocab_size, order)
        context_counts = [1, *map(len, keys_by_order[:-1])]
        tables = [
            _build_table(keys, counts, context_count, vocab_size)
            for keys, counts, context_count in zip(keys_by_order, counts_by_order, context_counts, strict=True)
        ]
        return cls(tables, vocab_size)

    def compute_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return each token's probability, given the preceding tokens of its sentence. It is undefined at `BOS_ID`."""
        probs = np.full(len(token_ids), 1 / (self._vocab_size - 1))
        context_ids = np.zeros_like(token_ids)
        for sorted_keys, discounted_probs, backoff_weights in self._tables:
            if len(sorted_keys) == 0:  # No training sentence was long enough for this order.
                break
            keys = context_ids * self._vocab_size + token_ids
            ngram_ids = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
            is_seen = sorted_keys[ngram_ids] == keys
            interpolated_probs = discounted_probs[ngram_ids] * is_seen + backoff_weights[context_ids] * probs
            probs = np.where(context_ids != _NO_NGRAM, interpolated_probs, probs)
            context_ids = _shift_to_context_ids(np.where(is_seen, ngram_ids, _NO_NGRAM), token_ids)
        return probs

    def compute_next_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the distribution [vocab_size] of the token after `token_ids`, which start with `BOS_ID`."""
        context = token_ids[-max(self.order - 1, 1) :]
        continuations = np.column_stack([np.tile(context, (self._vocab_size, 1)), np.arange(self._vocab_size)])
        probs = self.compute_token_probs(continuations.ravel()).reshape(continuations.shape)[:, -1]
        return np.where(continuations[:, -1] == BOS_ID, 0, probs)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the tables as arrays named `<order>.<field>`, for storage."""
        return {
            f"{order}.{name}": array
            for order, table in enumerate(self._tables, 1)
            for name, array in table._asdict().items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], vocab_size: int) -> Self:
        """Restore a model from the result of `to_arrays`."""
        orders = range(1, len(arrays) // len(_NgramTable._fields) + 1)
        tables = [_NgramTable(*(arrays[f"{order}.{name}"] for name in _NgramTable._fields)) for order in orders]
        return cls(tables, vocab_size)


def _count_ngrams(token_ids: np.ndarray, vocab_size: int, order: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the sorted keys and the counts of the n-grams of each order up to `order`.

    Below the highest order, a count is the continuation count: the number of distinct tokens that precede the n-gram.
    An n-gram that starts with `BOS_ID` has no preceding token, and keeps its raw count.
    """
    keys_by_order: list[np.ndarray] = []
    counts_by_order: list[np.ndarray] = []
    context_ids = np.zeros_like(token_ids)
    ngram_ids = np.full_like(token_ids, _NO_NGRAM)  # The id of the previous order's n-gram that ends at each position.
    for _ in range(order):
        positions = np.flatnonzero(context_ids != _NO_NGRAM)
        keys, first_indices, key_indices, counts = np.unique(
            context_ids[positions] * vocab_size + token_ids[positions],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        if counts_by_order:
            suffix_ids = ngram_ids[positions[first_indices]]
            continuation_counts = np.bincount(suffix_ids, minlength=len(counts_by_order[-1]))
            counts_by_order[-1] = np.where(continuation_counts > 0, continuation_counts, counts_by_order[-1])
        keys_by_order.append(keys)
        counts_by_order.append(counts)
        ngram_ids.fill(_NO_NGRAM)
        ngram_ids[positions] = key_indices
        context_ids = _shift_to_context_ids(ngram_ids, token_ids)
    counts_by_order[0][keys_by_order[0] == BOS_ID] = 0  # BOS is never predicted.
    return keys_by_order, counts_by_order


def _shift_to_context_ids(ngram_ids: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return each position's context, which is the n-gram that ends at the previous position of its sentence."""
    return np.where(token_ids == BOS_ID, _NO_NGRAM, np.concatenate([[_NO_NGRAM], ngram_ids[:-1]]))


def _build_table(keys: np.ndarray, counts: np.ndarray, context_count: int, vocab_size: int) -> _NgramTable:
    discounts = _estimate_discounts(counts)[np.minimum(counts, _MAX_DISCOUNT_INDEX)]
    context_ids = keys // vocab_size
    count_sums = np.bincount(context_ids, weights=counts, minlength=context_count)
    discount_sums = np.bincount(context_ids, weights=discounts, minlength=context_count)
    backoff_weights = np.divide(discount_sums, count_sums, out=np.ones(context_count), where=count_sums > 0)
    discounted_probs = (counts - discounts) / count_sums[context_ids]
    return _NgramTable(keys, discounted_probs.astype(np.float32), backoff_weights.astype(np.float32))


def _estimate_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for the counts 0, 1, 2, and 3 or more.

    With n[k] n-grams of count k, the discount for k is k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k].
    """
    n = np.bincount(np.minimum(counts, 5), minlength=5)
    if not n[1:5].all():
        return _FALLBACK_DISCOUNTS
    k = np.arange(1, _MAX_DISCOUNT_INDEX + 1)
    discounts = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]
    return np.array([0, *discounts]) if (discounts > 0).all() else _FALLBACK_DISCOUNTS
