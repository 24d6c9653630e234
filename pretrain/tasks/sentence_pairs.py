"""Segment pairs for next-sentence prediction (NSP, from BERT) and sentence-order prediction (SOP, from ALBERT).

A text is split at a sentence boundary into segments A and B. Half of the examples are negatives: NSP replaces B with
text from another document, and SOP swaps A and B.
"""

from typing import NamedTuple

import numpy as np

from lexkiln.data.prepared.shards import ShardedArray
from lexkiln.pretrain.tasks.boundaries import BoundaryDetector

_CONTEXT_TOKEN_COUNT = 3  # Read on each side of a text, to determine whether its ends are sentence boundaries.
_MAX_LOOKBACK_TOKEN_COUNT = 512  # How far before a random offset to search for the start of its sentence.


class SegmentPair(NamedTuple):
    """Two arrays of token ids. As in transformers, `label` is 0 if `second` follows `first`, and 1 otherwise."""

    first: np.ndarray
    second: np.ndarray
    label: int


class SentencePairSampler:
    """Samples SOP pairs if `swap_order`, and NSP pairs otherwise."""

    def __init__(self, boundaries: BoundaryDetector, swap_order: bool) -> None:
        self._boundaries = boundaries
        self._swap_order = swap_order

    def __call__(
        self, stream: ShardedArray, position: int, token_ids: np.ndarray, rng: np.random.Generator
    ) -> SegmentPair:
        """Return a pair made from `token_ids`, which start at `position` in `stream` and lie within one document."""
        token_ids, sentence_starts = self._trim_partial_sentences(stream, position, token_ids)
        # A text without a usable sentence boundary is split in the middle.
        split_index = rng.choice(sentence_starts) if len(sentence_starts) else (len(token_ids) + 1) // 2
        first = token_ids[:split_index]
        second = token_ids[split_index:]
        if rng.random() < 0.5 or not len(second):
            return SegmentPair(first, second, 0)
        if self._swap_order:
            return SegmentPair(second, first, 1)
        negative = self._sample_negative_segment(stream, stream.find_record_index(position), len(second), rng)
        return SegmentPair(first, negative, 1)

    def _trim_partial_sentences(
        self, stream: ShardedArray, position: int, token_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `token_ids` without the sentences that the window truncates, and the indices at which to split it.

        Only SOP trims the end: a segment that stops mid-sentence must be the later one, which would leak the label.
        A text with fewer than two complete sentences is not trimmed, and for SOP it gets no split indices.
        """
        length = len(token_ids)
        context_ids, _ = stream.read_window(position - _CONTEXT_TOKEN_COUNT, length + 2 * _CONTEXT_TOKEN_COUNT)
        all_starts = self._boundaries.find_sentence_starts(context_ids) - _CONTEXT_TOKEN_COUNT
        inner_starts = all_starts[(all_starts > 0) & (all_starts < length)]
        offsets = inner_starts.tolist()
        if 0 in all_starts or _is_document_start(stream, position):
            offsets.insert(0, 0)
        # If the text ends its document, then the EOD token follows it, and the next document starts after that.
        if not self._swap_order or length in all_starts or _is_document_start(stream, position + length + 1):
            offsets.append(length)
        sentence_count = len(offsets) - 1
        if sentence_count < 2:
            return token_ids, inner_starts[:0] if self._swap_order else inner_starts
        return token_ids[offsets[0] : offsets[-1]], np.array(offsets[1:-1], np.int64) - offsets[0]

    def _sample_negative_segment(
        self, stream: ShardedArray, document_index: int, max_length: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return up to `max_length` tokens from a random sentence start in a document other than `document_index`."""
        other_index = (document_index + int(rng.integers(1, max(stream.record_count, 2)))) % stream.record_count
        token_count = stream.get_record_length(other_index) - 1  # Excludes the EOD token.
        offset = int(rng.integers(max(token_count - max_length, 0) + 1))
        # Read only an excerpt around the offset, because the document may be an entire book.
        excerpt_start = max(offset - _MAX_LOOKBACK_TOKEN_COUNT, 0)
        excerpt = stream.read_record_slice(other_index, excerpt_start, min(offset + max_length, token_count))
        sentence_starts = self._boundaries.find_sentence_starts(excerpt[: offset + 1 - excerpt_start])
        start = sentence_starts[-1] if len(sentence_starts) else 0
        return excerpt[start : start + max_length].astype(np.int64)


def _is_document_start(stream: ShardedArray, position: int) -> bool:
    return bool(
        position % stream.element_count == 0
        or stream.find_record_index(position - 1) != stream.find_record_index(position)
    )
