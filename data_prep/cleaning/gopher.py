"""Gopher's quality rules (Rae et al., 2021, appendix A.1.1)."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from lexkiln.data_prep.cleaning.language import detect_language
from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult, find_first_violation
from lexkiln.data_prep.config import CleanConfig
from lexkiln.data_prep.word_hashing import HIRAGANA, KATAKANA, LETTER, SYMBOL, HashedWords, split_counting_words
from lexkiln.text_utils import is_unspaced

_STOP_WORDS = "the be to of and that have with"
_BULLETS = ("•", "-", "・", "●", "■")
_ELLIPSES = ("...", "…")
_MIN_STOP_WORDS = 2
_MIN_MEAN_WORD_LENGTH = 3
_MAX_MEAN_WORD_LENGTH = 10
_MAX_SYMBOLS_PER_WORD = 0.1
_MAX_BULLET_LINE_FRACTION = 0.9
_MAX_ELLIPSIS_LINE_FRACTION = 0.3
_MIN_ALPHABETIC_WORD_FRACTION = 0.8
# These replace the rules that count words, for text without spaces.
_CHARACTERS_PER_UNSPACED_WORD = 2
_MIN_UNSPACED_LETTER_FRACTION = 0.6
_MIN_HIRAGANA_FRACTION = 0.1
_JAPANESE_KATAKANA_FRACTION = 0.05


def filter_gopher_quality(config: CleanConfig, texts: list[str], edit_counts: Counter[str]) -> Iterator[FilterResult]:
    """Yield each of `texts`, or the first quality rule that it violates. The stop word rule applies only to English."""
    words = split_counting_words(texts)
    is_spaced = ~np.array(list(map(is_unspaced, texts)))
    stop_word_hashes = HashedWords([_STOP_WORDS], "counting").hashes
    stop_word_counts = sum(words.sum_per_document(words.hashes == word_hash) > 0 for word_hash in stop_word_hashes)
    results = find_first_violation(texts, _evaluate_rules(config, texts, words, is_spaced))
    for result, lacks_stop_words in zip(results, is_spaced & (stop_word_counts < _MIN_STOP_WORDS), strict=True):
        if isinstance(result, str) and lacks_stop_words and detect_language(result) == "en":
            yield DropDecision("gopher_stop_words")
        else:
            yield result


def _evaluate_rules(
    config: CleanConfig, texts: list[str], words: HashedWords, is_spaced: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a mask of shape [len(texts)] for each drop reason, which is True where the rule is violated."""

    def count_characters(is_selected_word: np.ndarray) -> np.ndarray:
        return words.sum_per_document(words.lengths * is_selected_word)

    is_alphanumeric = words.character_classes > SYMBOL
    is_alphabetic = words.character_classes >= LETTER
    # Unlike `words.word_counts`, these two exclude punctuation.
    word_counts = words.sum_per_document(is_alphanumeric)
    character_counts = count_characters(is_alphanumeric)
    hash_signs, ellipses, lines, bullet_lines, ellipsis_lines = np.array(list(map(_count_symbols_and_lines, texts))).T
    effective_word_counts = np.where(is_spaced, word_counts, character_counts / _CHARACTERS_PER_UNSPACED_WORD)
    has_short_words = character_counts < _MIN_MEAN_WORD_LENGTH * word_counts
    has_long_words = character_counts > _MAX_MEAN_WORD_LENGTH * word_counts
    # Hiragana carry Japanese grammar, so lists of names and products have few. Chinese has no kana at all.
    is_japanese = count_characters(words.character_classes == KATAKANA) > _JAPANESE_KATAKANA_FRACTION * character_counts
    has_few_hiragana = count_characters(words.character_classes == HIRAGANA) < _MIN_HIRAGANA_FRACTION * character_counts
    return {
        "gopher_short": effective_word_counts < config.min_words,
        "gopher_long": is_spaced & (word_counts > config.max_words),
        "gopher_word_length": is_spaced & (has_short_words | has_long_words),
        "gopher_symbols": np.maximum(hash_signs, ellipses) > _MAX_SYMBOLS_PER_WORD * words.word_counts,
        "gopher_bullets": bullet_lines > _MAX_BULLET_LINE_FRACTION * lines,
        "gopher_ellipses": ellipsis_lines > _MAX_ELLIPSIS_LINE_FRACTION * lines,
        "gopher_few_letters": np.where(
            is_spaced,
            words.sum_per_document(is_alphabetic) < _MIN_ALPHABETIC_WORD_FRACTION * words.word_counts,
            count_characters(is_alphabetic) < _MIN_UNSPACED_LETTER_FRACTION * words.sum_per_document(words.lengths),
        ),
        "gopher_few_hiragana": ~is_spaced & is_japanese & has_few_hiragana,
    }


def _count_symbols_and_lines(text: str) -> tuple[int, int, int, int, int]:
    """Return the numbers of hash signs, ellipses, lines, lines with a bullet, and lines that end in an ellipsis."""
    lines = [line.strip() for line in text.splitlines()]
    bullet_line_count = sum(line.startswith(_BULLETS) for line in lines)
    ellipsis_line_count = sum(line.endswith(_ELLIPSES) for line in lines)
    return text.count("#"), sum(map(text.count, _ELLIPSES)), len(lines), bullet_line_count, ellipsis_line_count
