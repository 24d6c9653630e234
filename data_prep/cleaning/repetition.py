"""Gopher's rules against repetition within a document (Rae et al., 2021, table A1)."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lexkiln.data.sampling import hash_uint64
from lexkiln.data_prep.cleaning.stage import FilterResult, find_first_violation
from lexkiln.data_prep.word_hashing import HashedWords, combine_hashes, split_counting_words

# By n, the maximum fraction of a document's characters in its most frequent n-gram, and in duplicate n-grams.
_MAX_TOP_NGRAM_FRACTIONS = {2: 0.20, 3: 0.18, 4: 0.16}
_MAX_DUPLICATE_NGRAM_FRACTIONS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}
# A segment is a line or a paragraph.
_MAX_DUPLICATE_SEGMENT_FRACTION = 0.3
_MAX_DUPLICATE_SEGMENT_CHARACTER_FRACTION = 0.2
_PARAGRAPH_BREAK = re.compile(r"\n\n+")


def filter_repetition(texts: list[str], edit_counts: Counter[str]) -> list[FilterResult]:
    """Drop each of `texts` that has too many repeated paragraphs, lines or n-grams."""
    repeats_paragraphs = [_is_repetitive(_PARAGRAPH_BREAK.split(text.strip()), len(text)) for text in texts]
    repeats_lines = [_is_repetitive([line for line in text.split("\n") if line], len(text)) for text in texts]
    violations = {"repetition_paragraphs": np.array(repeats_paragraphs), "repetition_lines": np.array(repeats_lines)}
    return find_first_violation(texts, violations | dict(_evaluate_ngram_rules(split_counting_words(texts))))


def _is_repetitive(segments: list[str], character_count: int) -> bool:
    distinct_segments = set(segments)
    duplicate_count = len(segments) - len(distinct_segments)
    duplicate_characters = sum(map(len, segments)) - sum(map(len, distinct_segments))
    return (
        duplicate_count > _MAX_DUPLICATE_SEGMENT_FRACTION * len(segments)
        or duplicate_characters > _MAX_DUPLICATE_SEGMENT_CHARACTER_FRACTION * character_count
    )


def _evaluate_ngram_rules(words: HashedWords) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the drop reason for each n-gram size, and a mask of the documents that exceed its limit.

    An n-gram can repeat only if its prefix does, so each size examines fewer positions than the previous one.
    """
    character_offsets = np.concatenate([[0], words.lengths.cumsum()])  # [word_count + 1]
    starts = np.arange(len(words.hashes))
    # Each hash includes the document index, so that n-grams of different documents never match.
    hashes = combine_hashes(hash_uint64(words.document_indices.astype(np.uint64)), words.hashes)
    for size, max_fraction in (_MAX_TOP_NGRAM_FRACTIONS | _MAX_DUPLICATE_NGRAM_FRACTIONS).items():
        starts, hashes = words.extend_ngrams(starts, hashes, size)
        counts, is_first = _count_occurrences(hashes)
        is_repeated = counts > 1
        if size in _MAX_TOP_NGRAM_FRACTIONS:
            is_selected = is_first & is_repeated
            character_counts = _count_top_ngram_characters(
                words, starts[is_selected], counts[is_selected], size, character_offsets
            )
        else:
            character_counts = _count_duplicate_ngram_characters(words, starts[~is_first], size, character_offsets)
        yield f"repetition_{size}_grams", character_counts > max_fraction * words.character_counts
        starts = starts[is_repeated]
        hashes = hashes[is_repeated]


def _count_occurrences(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each element of `hashes`, how often its value occurs and whether it is the first occurrence."""
    # With each index in the low bits of its hash, an ordinary sort replaces a stable argsort and is ten times faster.
    index_bits = np.uint64(len(hashes).bit_length())
    packed = np.sort(hashes >> index_bits << index_bits | np.arange(len(hashes), dtype=np.uint64))
    sorted_hashes = packed >> index_bits
    order = (packed - (sorted_hashes << index_bits)).view(np.int64)
    is_run_start = np.ones(len(hashes), bool)
    is_run_start[1:] = sorted_hashes[1:] != sorted_hashes[:-1]
    run_lengths = np.diff(np.flatnonzero(is_run_start), append=len(hashes))
    counts = np.empty(len(hashes), np.int64)
    counts[order] = np.repeat(run_lengths, run_lengths)
    is_first = np.empty_like(is_run_start)
    is_first[order] = is_run_start
    return counts, is_first


def _count_top_ngram_characters(
    words: HashedWords, starts: np.ndarray, counts: np.ndarray, size: int, character_offsets: np.ndarray
) -> np.ndarray:
    """Return the characters, with spaces, in all occurrences of each document's most frequent n-gram.

    `starts` are the first occurrences of the repeated n-grams, and `counts` their frequencies. The earliest wins a tie.
    """
    document_indices = words.document_indices[starts]
    max_counts = np.zeros(len(words.word_counts), np.int64)
    np.maximum.at(max_counts, document_indices, counts)
    tied_starts = starts[counts == max_counts[document_indices]]
    repeating_documents, first_indices = np.unique(words.document_indices[tied_starts], return_index=True)
    top_starts = tied_starts[first_indices]
    ngram_lengths = np.zeros_like(max_counts)
    ngram_lengths[repeating_documents] = character_offsets[top_starts + size] - character_offsets[top_starts] + size - 1
    return max_counts * ngram_lengths


def _count_duplicate_ngram_characters(
    words: HashedWords, starts: np.ndarray, size: int, character_offsets: np.ndarray
) -> np.ndarray:
    """Return each document's characters in the duplicate n-grams at `starts`.

    Consecutive `starts` form a passage, which counts for as many non-overlapping n-grams as it contains.
    """
    first_indices = np.flatnonzero(np.diff(starts, prepend=-2) > 1)
    passage_starts = starts[first_indices]
    passage_lengths = (np.diff(first_indices, append=len(starts)) + size - 1) // size * size
    character_counts = character_offsets[passage_starts + passage_lengths] - character_offsets[passage_starts]
    return np.bincount(words.document_indices[passage_starts], character_counts, len(words.word_counts))
