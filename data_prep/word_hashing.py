"""Splits a batch of documents into hashed words with NumPy, so that no filter has to loop over words in Python."""

import functools
import re
import sys
import threading
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lexkiln.data.sampling import hash_uint64
from lexkiln.text_utils import UNSPACED_SCRIPT_RANGES

# The character classes. Their order matters: every class above SYMBOL is alphanumeric.
SPACE, SYMBOL, DIGIT, LETTER, HIRAGANA, KATAKANA, KANJI = range(7)
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_KANA_RANGES = {HIRAGANA: "\u3041-\u309f", KATAKANA: "\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"}
_BASIC_PLANE_SIZE = 0x10000
_SCRIPT_PLANE_COUNT = 4  # The higher planes of Unicode have no letters, digits or spaces.
_PADDING = "  "  # It surrounds every document, so that each character has two neighbors on both sides.
_thread_state = threading.local()


@functools.cache
def _build_class_table() -> np.ndarray:
    """Return the character class of every code point."""
    code_points = np.arange(_SCRIPT_PLANE_COUNT * _BASIC_PLANE_SIZE, dtype="<u4")
    characters = code_points.view("<U1")
    table = np.full(sys.maxunicode + 1, SYMBOL, np.uint8)
    table[code_points[np.strings.isspace(characters)]] = SPACE
    table[code_points[np.strings.isalnum(characters)]] = DIGIT
    table[code_points[np.strings.isalpha(characters)]] = LETTER
    table[[code for code in range(_BASIC_PLANE_SIZE) if unicodedata.category(chr(code))[0] == "M"]] = LETTER
    all_characters = code_points.tobytes().decode("utf-32-le", "surrogatepass")
    # Thai and Lao get the class KANJI, because they are also written without spaces.
    for character_class, ranges in {KANJI: UNSPACED_SCRIPT_RANGES, **_KANA_RANGES}.items():
        for match in re.finditer(f"[{ranges}]+", all_characters):
            table[match.start() : match.end()] = character_class
    table[ord("・")] = SYMBOL
    return table


@functools.cache
def _build_folding_table() -> np.ndarray:
    """Return the lowercase NFKC form of every code point. One whose form has several characters is unchanged."""
    table = np.arange(sys.maxunicode + 1, dtype="<u4")
    forms = (unicodedata.normalize("NFKC", chr(code)).lower() for code in range(_BASIC_PLANE_SIZE))
    table[:_BASIC_PLANE_SIZE] = [ord(form) if len(form) == 1 else code for code, form in enumerate(forms)]
    return table


class HashedWords:
    """The words of `texts`, as arrays. In Japanese, a word is a run of one script.

    For `counting`, each punctuation mark is a word too, as in the tokenizers that Gopher's limits were set with. For
    `matching`, punctuation and letter case are ignored, and each kanji is a word, so that Chinese also has words.
    """

    def __init__(self, texts: Sequence[str], purpose: Literal["counting", "matching"]) -> None:
        code_points = np.frombuffer(_PADDING.join(["", *texts, ""]).encode("utf-32-le"), "<u4")
        if purpose == "matching":
            code_points = _build_folding_table().take(code_points)
        classes = _build_class_table().take(code_points)
        is_word_start, is_in_word = (
            _mark_counting_words(code_points, classes) if purpose == "counting" else _mark_matching_words(classes)
        )
        starts = np.flatnonzero(is_word_start)
        stops = np.flatnonzero(is_in_word[:-1] & (is_word_start[1:] | ~is_in_word[1:])) + 1
        self.character_counts = np.fromiter(map(len, texts), np.int64, len(texts))  # [document_count]
        character_offsets = np.cumsum([0, *self.character_counts + len(_PADDING)])
        self.document_offsets = np.searchsorted(starts, character_offsets)  # [document_count + 1], in words
        self.word_counts = np.diff(self.document_offsets)  # [document_count]
        self.document_indices = np.repeat(np.arange(len(texts)), self.word_counts)  # [word_count]
        self.lengths = stops - starts  # [word_count], in characters
        self.hashes = _hash_words(code_points, starts, stops)  # [word_count]
        self._classes = classes
        self._starts = starts

    @functools.cached_property
    def character_classes(self) -> np.ndarray:
        """The highest class among each word's characters, so a word with any letter is not a number."""
        return np.maximum.reduceat(self._classes, self._starts) if len(self._starts) else self._classes[:0]

    def sum_per_document(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values`, of shape [word_count], over each document."""
        sums = np.zeros(len(self.word_counts), np.int64)
        has_words = self.word_counts > 0  # `reduceat` does not return 0 for an empty range.
        sums[has_words] = np.add.reduceat(values, self.document_offsets[:-1][has_words], dtype=np.int64)
        return sums

    def hash_ngrams(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first word's index and the hash of each n-gram of `size` words that lies within one document."""
        count = max(len(self.hashes) - size + 1, 0)
        hashes = np.zeros(count, np.uint64)
        for offset in range(size):
            hashes = combine_hashes(hashes, self.hashes[offset : offset + count])
        starts = np.flatnonzero(self.document_indices[:count] == self.document_indices[size - 1 :])
        return starts, hashes[starts]

    def extend_ngrams(self, starts: np.ndarray, hashes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Extend n-grams of `size` - 1 words by one word, and return them as `hash_ngrams(size)` would.

        N-grams that are at the end of their document are omitted.
        """
        can_extend = starts + size <= self.document_offsets[self.document_indices[starts] + 1]
        starts = starts[can_extend]
        return starts, combine_hashes(hashes[can_extend], self.hashes[starts + size - 1])


def split_counting_words(texts: Sequence[str]) -> HashedWords:
    """Return `HashedWords(texts, "counting")`, which must not be modified.

    Each thread keeps its last result, because consecutive stages receive the same texts unless one has been dropped.
    """
    if getattr(_thread_state, "texts", None) != tuple(texts):
        _thread_state.words = HashedWords(texts, "counting")
        _thread_state.texts = tuple(texts)
    words: HashedWords = _thread_state.words
    return words


def combine_hashes(prefix_hashes: np.ndarray, next_hashes: np.ndarray) -> np.ndarray:
    """Return the hashes of sequences after appending one element to each."""
    return (prefix_hashes ^ (prefix_hashes >> np.uint64(29)) ^ next_hashes) * np.uint64(HASH_MULTIPLIER)


def _match_characters(code_points: np.ndarray, characters: str) -> np.ndarray:
    """Return a mask of the `code_points` that are among `characters`. For so few, this is faster than `np.isin`."""
    return functools.reduce(np.logical_or, (code_points == ord(character) for character in characters))


def _mark_script_changes(classes: np.ndarray) -> np.ndarray:
    scripts = classes + (classes == DIGIT)  # DIGIT + 1 is LETTER, so digits and letters form one word.
    return np.concatenate([[False], scripts[1:] != scripts[:-1]])


def _mark_matching_words(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the characters that start a word and of those in a word, for the purpose `matching`."""
    is_in_word = classes > SYMBOL
    return (_mark_script_changes(classes) & is_in_word) | (classes == KANJI), is_in_word


def _mark_counting_words(code_points: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the characters that start a word and of those in a word, for the purpose `counting`."""
    is_in_word = classes != SPACE
    is_word_start = _mark_script_changes(classes) & is_in_word
    positions = np.flatnonzero(classes == SYMBOL)
    symbols = code_points[positions]
    left_class = classes[positions - 1]
    right_class = classes[positions + 1]
    left_code_point = code_points[positions - 1]
    second_left_code_point = code_points[positions - 2]

    def is_any_of(characters: str) -> np.ndarray:
        return _match_characters(symbols, characters)

    is_infix = (left_class > SYMBOL) & (left_class <= LETTER) & (right_class > SYMBOL) & (right_class <= LETTER)
    is_in_number = (left_class == DIGIT) & (right_class == DIGIT)
    # 3.14, 1,000, AT&T and and/or are one word each, but well-known is three words and John's is two.
    is_joiner = is_infix & (~is_any_of("-–—,'’") | (is_in_number & ~is_any_of("-")))
    # -5, F-16 and https:// are one word each.
    is_joiner |= is_any_of("-−") & (left_class != DIGIT) & (left_class != SYMBOL) & (right_class == DIGIT)
    is_joiner |= is_any_of(":/") & ((code_points[positions + 1] == ord("/")) | (left_code_point == ord("/")))
    # The periods of e.g. and of Dr. belong to the word before them.
    follows_initial = (
        (classes[positions - 2] <= SYMBOL) & (second_left_code_point != ord("'")) & (second_left_code_point != ord("’"))
    )
    follows_title = (classes[positions - 3] == SPACE) & _match_characters(second_left_code_point, "DJMS")
    is_abbreviation = is_any_of(".") & (left_class == LETTER) & (follows_initial | follows_title)
    is_repeated = is_any_of(".-") & (left_code_point == symbols)
    is_word_start[positions] = (left_class == SPACE) | ~(is_joiner | is_abbreviation | is_repeated)
    is_word_start[positions[(is_joiner & (right_class > SYMBOL)) | (is_infix & is_any_of("'’"))] + 1] = False
    return is_word_start, is_in_word


def _hash_words(code_points: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return a polynomial hash of each `code_points[start:stop]`, computed from differences of one prefix sum."""
    powers = np.full(len(code_points) + 1, HASH_MULTIPLIER, np.uint64)
    np.cumprod(powers, out=powers)
    prefix_sums = powers[:-1] * code_points
    np.cumsum(prefix_sums, out=prefix_sums)
    # Shifting each word to the end of the batch and back to the start makes its hash independent of its position.
    inverse_shift = np.uint64(pow(HASH_MULTIPLIER, -len(code_points), 1 << 64))
    word_sums = prefix_sums[stops - 1] - prefix_sums[starts - 1]
    return hash_uint64(word_sums * powers[len(code_points) - starts] * inverse_shift)
