"""Selects the text that a tokenizer is trained on, so that the trainer's memory is bounded.

The trainers of `tokenizers` index every distinct word. Few words of English are new after the first megabytes, but in
text without spaces a word is a whole clause, and nearly all are distinct. The sample is therefore limited by the size
of its distinct words as well as by `sample_mb`.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import xxhash

from lexkiln.data.io.files import FileRange
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents
from lexkiln.data_prep.work_units import estimate_text_bytes
from lexkiln.errors import UserError

log = logging.getLogger(__name__)

MAX_TRAINER_BYTES = 5e9
# A trainer's memory for each distinct word, and for each of its UTF-8 bytes. BPE takes 95 bytes per byte of Japanese,
# and at most 172 on random text with 200,000 ids, for which MAX_TRAINER_BYTES leaves a margin below 8 GB.
TRAINER_BYTES_PER_WORD = 256
TRAINER_BYTES_PER_BYTE = 128
_MAX_SAMPLE_OVERSHOOT = 1.1  # The size of compressed text is only an estimate.
_MAX_CHUNK_CHARACTERS = 1 << 14
_BUCKET_COUNT = 1 << 12
_MIN_EXTRAPOLATION_BUCKETS = 64
_SEPARATOR = b"\xff"  # It never occurs in UTF-8.


class TextSample:
    """A uniform sample of a corpus, as short chunks that the trainer's threads can share evenly.

    `file_groups` holds the files of each input. With `weights`, each input's share of the sample is proportional to its
    weight, and a small input is repeated. `split_words` must return the trainer's words, or longer strings that contain
    them.
    """

    def __init__(
        self,
        file_groups: Sequence[Sequence[Path]],
        config: CorpusReadConfig,
        sample_mb: float,
        split_words: Callable[[str], list[str]],
        weights: Sequence[float] = (),
    ) -> None:
        # Each bucket is a uniform sample itself, so dropping the last ones keeps the proportions of the sources.
        self._buckets = [bytearray() for _ in range(_BUCKET_COUNT)]
        max_sample_bytes = _MAX_SAMPLE_OVERSHOOT * sample_mb * 1e6
        sample_bytes = 0
        rates = _compute_sampling_rates(file_groups, config, sample_mb * 1e6, weights)
        for files, rate in zip(file_groups, rates, strict=True):
            whole_count, fraction = divmod(rate, 1)
            for content in _iter_chunks(files, config):
                for seed in range(math.ceil(rate)):  # Each copy goes to a bucket of its own.
                    digest = xxhash.xxh32_intdigest(content, seed)
                    index = digest % _BUCKET_COUNT
                    if (seed < whole_count or digest < fraction * (1 << 32)) and index < len(self._buckets):
                        self._buckets[index] += content + _SEPARATOR
                        sample_bytes += len(content) + len(_SEPARATOR)
                while sample_bytes > max_sample_bytes and len(self._buckets[-1]) < sample_bytes:
                    sample_bytes -= len(self._buckets.pop())
        self._buckets = [bucket for bucket in self._buckets if bucket]
        if not self._buckets:
            raise UserError("the input holds no text to train a tokenizer on")
        self._limit_distinct_words(split_words)

    def __iter__(self) -> Iterator[str]:
        return (chunk for bucket in self._buckets for chunk in _decode_chunks(bucket))

    def _limit_distinct_words(self, split_words: Callable[[str], list[str]]) -> None:
        """Keep as many buckets as the trainer can index in MAX_TRAINER_BYTES."""
        seen_words: set[str] = set()
        trainer_bytes = 0
        for index, bucket in enumerate(self._buckets):
            new_words = {word for chunk in _decode_chunks(bucket) for word in split_words(chunk)} - seen_words
            seen_words |= new_words
            trainer_bytes += TRAINER_BYTES_PER_WORD * len(new_words)
            trainer_bytes += TRAINER_BYTES_PER_BYTE * len("".join(new_words).encode())
            if trainer_bytes > MAX_TRAINER_BYTES and index:
                del self._buckets[index:]
                kept_mb = sum(map(len, self._buckets)) / 1e6
                log.info(f"Training on a uniform sample of {kept_mb:.1f} MB, to bound the memory for distinct words")
                return
            # Later buckets add fewer new words, so this is an overestimate. The factor of 2 covers the sampling error.
            extrapolated_bytes = trainer_bytes * len(self._buckets) / (index + 1)
            if index >= _MIN_EXTRAPOLATION_BUCKETS and 2 * extrapolated_bytes < MAX_TRAINER_BYTES:
                return


def _compute_sampling_rates(
    file_groups: Sequence[Sequence[Path]], config: CorpusReadConfig, sample_bytes: float, weights: Sequence[float]
) -> list[float]:
    """Return the expected number of copies in the sample of each group's chunks."""
    if not weights:
        estimated_bytes = sum(estimate_text_bytes(FileRange(path)) for files in file_groups for path in files)
        return [min(1.0, sample_bytes / max(1, estimated_bytes))] * len(file_groups)
    # The text is measured, because an estimate's error depends on the format and would distort the weights.
    sizes = [sum(map(len, _iter_chunks(files, config))) for files in file_groups]
    if not all(sizes):
        raise UserError(f"input {sizes.index(0) + 1} has a weight, but holds no text")
    bytes_per_weight = min(sample_bytes, sum(sizes)) / sum(weights)
    return [weight * bytes_per_weight / size for weight, size in zip(weights, sizes, strict=True)]


def _iter_chunks(files: Sequence[Path], config: CorpusReadConfig) -> Iterator[bytes]:
    for path in files:
        for document in read_documents(FileRange(path), config, Counter()):
            yield from map(str.encode, _split_into_chunks(document.decode()))


def _decode_chunks(bucket: bytearray) -> list[str]:
    return [chunk.decode() for chunk in bucket.split(_SEPARATOR)[:-1]]


def _split_into_chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = start + _MAX_CHUNK_CHARACTERS
        if stop < len(text):  # End before a newline or a space if there is one, so that no word is split.
            stop = next((index for separator in "\n " if (index := text.rfind(separator, start + 1, stop)) > 0), stop)
        yield text[start:stop]
        start = stop
