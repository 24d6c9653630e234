"""Word and sentence boundary detection on token ids.

Prepared data stores only token ids, but whole-word masking needs words and sentence-pair objectives need sentences.
`BoundaryDetector` classifies the text of every vocabulary entry once, into boolean tables of shape [vocab_size].
Finding the boundaries of a sequence then takes a few vectorized table lookups.
"""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from lexkiln.data.prepared.shards import ShardedArray
from lexkiln.data.sampling import compute_evenly_spaced_indices
from lexkiln.data.tokenization.japanese import JapaneseBackendTokenizer, compute_offsets
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.text_utils import compute_unspaced_fraction

_CLOSING_PUNCTUATION = "\"'”’)」』）"
_TERMINATOR_PATTERN = re.compile(rf"(?:[。！？!?][{_CLOSING_PUNCTUATION}]*|\n)\s*$")  # Always ends a sentence.
_PERIOD_PATTERN = re.compile(rf"\.[{_CLOSING_PUNCTUATION}]*$")  # Ends a sentence only in some contexts.
# WordPiece does not record which side of a straight quote had the space. Such a quote decodes with a leading space,
# does not match here, and so starts the next sentence.
_TRAILING_PUNCTUATION_PATTERN = re.compile(r"\s*[”’)」』）.,!?！？]|[\"']")
_ABBREVIATION_PATTERN = re.compile(r"\s*(?:[a-z]|mrs?|ms|dr|prof|st|jr|sr|vs|no|fig|inc|co|al|ca|cf)", re.IGNORECASE)
_MIN_CAPITALIZED_FRACTION = 0.01  # A vocabulary with no more capitalized tokens than this is treated as uncased.
_MAX_UNSPACED_FRACTION = 0.02
_MAX_MEAN_WORD_LENGTH = 3  # Japanese words average under 2 characters, and clauses with their punctuation about 6.
_SAMPLE_WINDOW_COUNT = 64
_SAMPLE_WINDOW_SIZE = 128


def _is_word_character(character: str) -> bool:
    """Return True for a letter, a mark, a digit, or U+FFFD, to which a partial UTF-8 character decodes."""
    return bool(character) and (character == "\ufffd" or unicodedata.category(character)[0] in "LMN")


class BoundaryDetector:
    """Finds where words and sentences start in sequences of `tokenizer`'s ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        japanese_options = tokenizer.japanese_options or {}
        self._has_mecab = (
            japanese_options.get("word_tokenizer_type") == "mecab" and japanese_options["do_word_tokenize"]
        )
        self._has_character_tokens = japanese_options.get("subword_tokenizer_type") == "character"

        def build_table(predicate: Callable[[str], object]) -> np.ndarray:
            return np.array([bool(predicate(text)) for text in tokenizer.token_texts])

        # Tables for word boundaries.
        self._starts_with_word_character = build_table(lambda text: _is_word_character(text[:1]))
        self._ends_with_word_character = build_table(lambda text: _is_word_character(text[-1:]))
        self._is_continuation_piece = build_table(lambda text: text and not text.startswith(" "))

        # Tables for sentence boundaries.
        self._ends_with_terminator = build_table(_TERMINATOR_PATTERN.search)
        self._ends_with_period = build_table(_PERIOD_PATTERN.search)
        self._is_abbreviation = build_table(_ABBREVIATION_PATTERN.fullmatch)
        self._is_number = build_table(lambda text: text.strip().isdigit())
        self._is_trailing = build_table(lambda text: text.isspace() or _TRAILING_PUNCTUATION_PATTERN.match(text))
        is_lowercase = build_table(lambda text: text.lstrip()[:1].islower())
        is_cased = build_table(lambda text: text.lstrip()[:1].isupper()).mean() > _MIN_CAPITALIZED_FRACTION
        self._continues_sentence = self._starts_with_word_character | (is_lowercase & is_cased)

    def compute_word_start_mask(self, token_ids: np.ndarray) -> np.ndarray:
        """Return a mask, of the same shape as `token_ids`, of the tokens that start a word or a punctuation mark."""
        if self._has_mecab and self._has_character_tokens:
            return self._compute_mecab_word_start_mask(token_ids)
        if self._tokenizer.japanese_options:
            continues_word = self._is_continuation_piece[token_ids[1:]]
        else:
            continues_word = (
                self._ends_with_word_character[token_ids[:-1]] & self._starts_with_word_character[token_ids[1:]]
            )
        return np.concatenate([[True], ~continues_word])[: len(token_ids)]

    def _compute_mecab_word_start_mask(self, token_ids: np.ndarray) -> np.ndarray:
        """Segment the decoded text again, because character tokens do not mark where a word continues."""
        backend_tokenizer = self._tokenizer.document_tokenizer
        assert isinstance(backend_tokenizer, JapaneseBackendTokenizer)
        characters = (self._tokenizer.token_texts[token_id].strip() for token_id in token_ids.tolist())
        # A special token becomes one space, so that character offsets equal token indices.
        text = "".join(character if len(character) == 1 else " " for character in characters)
        is_word_start = np.ones(len(token_ids), bool)
        for start, stop in compute_offsets(text, backend_tokenizer.split_words(text)):
            is_word_start[start + 1 : stop] = False
        return is_word_start

    def find_sentence_starts(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the sorted indices, other than 0, at which a sentence starts in `token_ids`.

        A period inside a number (`3.14`) or after an abbreviation (`Dr. No`) does not end a sentence.
        """
        if len(token_ids) < 2:
            return np.empty(0, np.int64)
        # Every token but the last is a candidate sentence end. These arrays have shape [len(token_ids) - 1].
        previous_ids = np.concatenate([token_ids[:1], token_ids[:-2]])
        current_ids = token_ids[:-1]
        next_ids = token_ids[1:]
        previous_is_suffix = np.concatenate([[False], ~self.compute_word_start_mask(token_ids)[:-2]])
        follows_abbreviation = self._is_abbreviation[previous_ids] & ~previous_is_suffix
        is_inside_number = self._is_number[previous_ids] & self._is_number[next_ids]
        is_mid_sentence = follows_abbreviation | is_inside_number | self._continues_sentence[next_ids]
        ends_sentence = self._ends_with_terminator[current_ids] | (
            self._ends_with_period[current_ids] & ~is_mid_sentence
        )
        # Closing quotes and brackets belong to the sentence that they close, so advance each start past them.
        candidate_starts = np.flatnonzero(~self._is_trailing[token_ids])
        candidate_indices = np.searchsorted(candidate_starts, np.flatnonzero(ends_sentence) + 1)
        return np.unique(candidate_starts[candidate_indices[candidate_indices < len(candidate_starts)]])

    def require_word_boundaries(self, stream: ShardedArray) -> None:
        """Raise UserError if `compute_word_start_mask` would be wrong for this tokenizer or the text in `stream`."""
        if self._has_mecab:
            return
        backend_tokenizer = self._tokenizer.backend_tokenizer
        marks_word_ends = getattr(backend_tokenizer.model, "end_of_word_suffix", None)
        if backend_tokenizer.decoder is None or marks_word_ends or self._has_character_tokens:
            raise UserError(
                "objective.whole_words=true needs a tokenizer that marks where words begin; "
                "set objective.whole_words=false"
            )
        sample_text = "".join(
            self._tokenizer.decode(stream.read_window(start, _SAMPLE_WINDOW_SIZE)[0].tolist())
            for start in compute_evenly_spaced_indices(stream.element_count, _SAMPLE_WINDOW_COUNT)
        )
        word_lengths = [len(word) for word in sample_text.split()]
        is_segmented = self._tokenizer.japanese_options and np.mean(word_lengths) < _MAX_MEAN_WORD_LENGTH
        if not is_segmented and compute_unspaced_fraction(sample_text) > _MAX_UNSPACED_FRACTION:
            raise UserError(
                "objective.whole_words=true cannot find words in text that is written without spaces, such as "
                "Japanese; set objective.whole_words=false, or use a BertJapaneseTokenizer with "
                "word_tokenizer_type=mecab"
            )
