"""Dynamic masking for masked language modeling: each visit to a text selects new tokens to predict, as in RoBERTa."""

import numpy as np

from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.pretrain.tasks.boundaries import BoundaryDetector

# BERT's 80/10/10 rule. Of the selected tokens, 80% become [MASK], 10% become a random token and 10% are unchanged.
# [MASK] never occurs after pre-training, so the model must learn to represent, and to distrust, ordinary tokens too.
_MASK_TOKEN_PROBABILITY = 0.8
_RANDOM_TOKEN_PROBABILITY = 0.1


class TokenMasker:
    """Selects the fraction `mask_rate` of a sequence's non-special tokens, in whole words if given `boundaries`."""

    def __init__(self, tokenizer: Tokenizer, mask_rate: float, boundaries: BoundaryDetector | None) -> None:
        self._mask_token_id = tokenizer.backend_tokenizer.get_vocab()[tokenizer.special_tokens_map["mask"]]
        self._mask_rate = mask_rate
        self._boundaries = boundaries
        self._is_maskable = np.ones(tokenizer.vocab_size, bool)
        self._is_maskable[list(tokenizer.special_ids)] = False
        self._maskable_ids = np.flatnonzero(self._is_maskable)

    def __call__(self, token_ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a corrupted copy of `token_ids`, [length], and the sorted positions to predict, [masked_count]."""
        masked_positions = self._select_positions(token_ids, rng)
        uniform_samples = rng.random(len(masked_positions))
        random_ids = self._maskable_ids[rng.integers(len(self._maskable_ids), size=len(masked_positions))]
        is_replaced = uniform_samples < _MASK_TOKEN_PROBABILITY + _RANDOM_TOKEN_PROBABILITY
        replacement_ids = np.where(uniform_samples < _MASK_TOKEN_PROBABILITY, self._mask_token_id, random_ids)
        input_ids = token_ids.copy()
        input_ids[masked_positions[is_replaced]] = replacement_ids[is_replaced]
        return input_ids, masked_positions

    def _select_positions(self, token_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the sorted positions to predict: at least one, unless `token_ids` has only special tokens."""
        candidates = np.flatnonzero(self._is_maskable[token_ids])
        if not len(candidates):
            return candidates
        target_count = max(1, round(self._mask_rate * len(candidates)))
        if self._boundaries is None:
            return np.sort(rng.choice(candidates, target_count, replace=False))

        word_numbers = self._boundaries.compute_word_start_mask(token_ids).cumsum()[candidates]
        _, word_indices, word_lengths = np.unique(word_numbers, return_inverse=True, return_counts=True)
        word_order = rng.permutation(len(word_lengths))
        # Take words in random order while the word's midpoint is within the budget. Requiring the entire word to fit
        # would lower the mask rate and favor short words.
        midpoints = word_lengths[word_order].cumsum() - word_lengths[word_order] / 2
        word_count = max(1, int((midpoints < target_count).sum()))
        return candidates[np.isin(word_indices, word_order[:word_count])]
