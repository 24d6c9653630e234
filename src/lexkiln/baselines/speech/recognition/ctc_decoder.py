"""Decodes CTC output to words: greedily, or by prefix beam search with an n-gram language model.

An alignment maps to a label sequence by merging repeated units and then removing blanks. In a label sequence, the word
delimiter follows every word, including the last.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lexkiln.baselines.speech.config import CtcDecoderConfig
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, WordVocabulary
from lexkiln.baselines.text.language_modeling.kneser_ney import KneserNeyModel

BLANK_ID = 0
WORD_DELIMITER_ID = 1
# Pruning thresholds: a unit extends a prefix only if its log probability is higher.
_MIN_LOG_PROB_IN_KNOWN_WORD = -20.0
_MIN_LOG_PROB = -5.0
_LM_CACHE_SIZE = 1 << 16

UnitIds = tuple[int, ...]
_Words = tuple[str, ...]
_Prefix = tuple[_Words, UnitIds]  # The complete words, and the units of the current word.
# For each prefix, the scores of its alignments that end in a blank, and of those that end in a unit.
_Beam = dict[_Prefix, list[float]]


class CtcDecoder:
    """Prefix beam search (Hannun et al., 2014), which sums the probabilities of all alignments of each prefix.

    `spellings` has the unit sequences of each known word. `format_unknown_word` converts any other sequence to text.
    """

    def __init__(
        self,
        spellings: Mapping[str, Sequence[UnitIds]],
        format_unknown_word: Callable[[UnitIds], str],
        vocabulary: WordVocabulary,
        language_model: KneserNeyModel,
        config: CtcDecoderConfig,
    ) -> None:
        self._format_unknown_word = format_unknown_word
        self._vocabulary = vocabulary
        self._language_model = language_model
        self._config = config
        self._words_by_spelling: dict[UnitIds, list[str]] = {}
        self._next_units: dict[UnitIds, set[int]] = {}  # A trie: the units that continue a prefix of a known word.
        for word, word_spellings in spellings.items():
            for spelling in word_spellings:
                self._words_by_spelling.setdefault(spelling, []).append(word)
                for index, unit in enumerate((*spelling, WORD_DELIMITER_ID)):
                    self._next_units.setdefault(spelling[:index], set()).add(unit)
        self._get_lm_score = functools.lru_cache(_LM_CACHE_SIZE)(self._compute_lm_score)

    def __call__(self, log_probs: np.ndarray) -> Sequence[str]:
        """Return the best words for `log_probs` of shape [step_count, unit_count]."""
        return self._run_beam_search(log_probs) if self._config.width else self._decode_greedily(log_probs)

    def _decode_greedily(self, log_probs: np.ndarray) -> list[str]:
        labels = (unit for unit, _ in itertools.groupby(log_probs.argmax(1).tolist()) if unit != BLANK_ID)
        return [
            self._lookup_words(tuple(units))[0]
            for is_delimiter, units in itertools.groupby(labels, lambda unit: unit == WORD_DELIMITER_ID)
            if not is_delimiter
        ]

    def _lookup_words(self, spelling: UnitIds) -> list[str]:
        """Return the known words that have `spelling`, which are several for homophones, or else one unknown word."""
        return self._words_by_spelling.get(spelling) or [self._format_unknown_word(spelling)]

    def _compute_lm_score(self, words: _Words, is_sentence_end: bool = False) -> float:
        """Return the score of the last of `words` or, if `is_sentence_end`, of ending the sentence after them."""
        word_ids = [BOS_ID, *self._vocabulary.convert_words_to_ids(words)]
        if is_sentence_end:
            word_ids.append(EOS_ID)
        probability = self._language_model.compute_token_probs(np.array(word_ids[-self._language_model.order :]))[-1]
        bonus = 0.0 if is_sentence_end else self._config.word_bonus
        return self._config.lm_weight * math.log(probability) + bonus

    def _run_beam_search(self, log_probs: np.ndarray) -> _Words:
        beam: _Beam = {((), ()): [0.0, -math.inf]}
        for step_log_probs in log_probs.tolist():
            beam = self._advance_beam(beam, step_log_probs)
        hypotheses = []
        for (words, units), scores in beam.items():
            score = _add_log_probs(*scores)
            completions: list[tuple[_Prefix, float]] = [((words, units), 0.0)]
            if units:  # A last word without its delimiter is penalized like an unknown word.
                score -= self._config.unknown_penalty
                completions = self._extend_prefix(words, units, WORD_DELIMITER_ID)
            for (sentence, _), score_change in completions:
                hypotheses.append((score + score_change + self._get_lm_score(sentence, True), sentence))
        return max(hypotheses)[1]

    def _advance_beam(self, beam: _Beam, log_probs: list[float]) -> _Beam:
        """Prune `beam` to the configured width, and extend it by one step whose `log_probs` are indexed by unit."""
        best_entries = heapq.nlargest(self._config.width, beam.items(), key=lambda entry: _add_log_probs(*entry[1]))
        likely_units = {unit for unit in range(WORD_DELIMITER_ID, len(log_probs)) if log_probs[unit] > _MIN_LOG_PROB}
        next_beam: _Beam = defaultdict(lambda: [-math.inf, -math.inf])
        for (words, units), (blank_score, unit_score) in best_entries:
            total_score = _add_log_probs(blank_score, unit_score)
            last_unit = units[-1] if units else WORD_DELIMITER_ID
            # A blank, or a repeat of the last unit, leaves the prefix unchanged.
            scores = next_beam[words, units]
            scores[0] = total_score + log_probs[BLANK_ID]
            scores[1] = _add_log_probs(scores[1], unit_score + log_probs[last_unit])
            known_units = {
                unit for unit in self._next_units.get(units, ()) if log_probs[unit] > _MIN_LOG_PROB_IN_KNOWN_WORD
            }
            for unit in likely_units | known_units:
                # The same unit is a new label only after a blank.
                score = (blank_score if unit == last_unit else total_score) + log_probs[unit]
                for prefix, score_change in self._extend_prefix(words, units, unit):
                    next_beam[prefix][1] = _add_log_probs(next_beam[prefix][1], score + score_change)
        return next_beam

    def _extend_prefix(self, words: _Words, units: UnitIds, unit: int) -> list[tuple[_Prefix, float]]:
        """Return each prefix that results from appending `unit`, with the change in its score.

        The unknown-word penalty applies once per word, at the unit that leaves the trie of known words.
        """
        leaves_trie = units in self._next_units and unit not in self._next_units[units]
        penalty = self._config.unknown_penalty if leaves_trie else 0.0
        if unit != WORD_DELIMITER_ID:
            return [((words, (*units, unit)), -penalty)]
        if not units:
            return []
        sentences = [(*words, word) for word in self._lookup_words(units)]
        return [((sentence, ()), self._get_lm_score(sentence) - penalty) for sentence in sentences]


def _add_log_probs(first: float, second: float) -> float:
    """Return log(exp(`first`) + exp(`second`))."""
    low, high = (first, second) if first < second else (second, first)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
