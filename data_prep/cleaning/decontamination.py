"""Drops documents that contain 13 consecutive words of an evaluation text, or all of a text of 8 to 12 words."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lexkiln.data.io import arrow
from lexkiln.data.io.files import JSON_SUFFIXES, FileRange, find_files, get_content_suffix
from lexkiln.data.io.line_reader import FileReadConfig, LineReader
from lexkiln.data.io.remote import DATASETS_PREFIX
from lexkiln.data.labeled.splits import filter_data_files, infer_split_name
from lexkiln.data.labeled.tables import parse_json
from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult
from lexkiln.data_prep.snapshots import InputSnapshot
from lexkiln.data_prep.word_hashing import HashedWords
from lexkiln.errors import UserError

_MIN_NGRAM_SIZE = 8
_MAX_NGRAM_SIZE = 13
_TEXTS_PER_BATCH = 4096
_BITMAP_ENTRIES_PER_HASH = 32
_MAX_BITMAP_BITS = 26


class Decontaminator:
    """The cleaning stage that drops documents which overlap the evaluation sets in `sources`."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._source_names = [Path(source).name for source in sources]
        self._ngram_hashes, prefix_hashes = zip(*map(_index_evaluation_set, sources), strict=True)
        # A bitmap of the prefix hashes' top bits rejects most positions much faster than a binary search.
        bitmap_bits = min((_BITMAP_ENTRIES_PER_HASH * sum(map(len, prefix_hashes))).bit_length(), _MAX_BITMAP_BITS)
        self._shift = np.uint64(64 - bitmap_bits)
        self._prefix_bitmap = np.zeros(1 << bitmap_bits, bool)
        self._prefix_bitmap[np.concatenate(prefix_hashes) >> self._shift] = True
        self.checksum = xxhash.xxh3_64_hexdigest(np.concatenate(self._ngram_hashes).data)

    def __call__(self, texts: list[str], edit_counts: Counter[str]) -> list[FilterResult]:
        results = list[FilterResult](texts)
        words = HashedWords(texts, "matching")
        starts, hashes = words.hash_ngrams(_MIN_NGRAM_SIZE)
        is_candidate = self._prefix_bitmap[hashes >> self._shift]
        starts = starts[is_candidate]
        hashes = hashes[is_candidate]
        for size in range(_MIN_NGRAM_SIZE, _MAX_NGRAM_SIZE + 1):
            for source_name, source_hashes in zip(self._source_names, self._ngram_hashes, strict=True):
                is_match = source_hashes.take(np.searchsorted(source_hashes, hashes), mode="clip") == hashes
                for text_index in np.unique(words.document_indices[starts[is_match]]).tolist():
                    results[text_index] = DropDecision("contamination", source_name)
            starts, hashes = words.extend_ngrams(starts, hashes, size + 1)
        return results


def _index_evaluation_set(source: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes of the n-grams that count as contamination, and the hashes of their 8-word prefixes."""
    paths = _find_evaluation_files(source)
    snapshot = InputSnapshot(paths)
    raw_texts = (text for path in paths for text in _read_strings(path))
    # SST-2 is pre-tokenized, and has `does n't` where its sources have `doesn't`.
    texts = dict.fromkeys(variant for text in raw_texts for variant in (text, text.replace(" n't", "n't")))
    snapshot.require_unchanged()
    ngram_hashes = [np.empty(0, np.uint64)]
    prefix_hashes = [np.empty(0, np.uint64)]
    for batch in itertools.batched(texts, _TEXTS_PER_BATCH, strict=False):
        words = HashedWords(batch, "matching")
        required_sizes = np.minimum(words.word_counts, _MAX_NGRAM_SIZE)
        starts, hashes = words.hash_ngrams(_MIN_NGRAM_SIZE)
        prefix_hashes.append(hashes)
        for size in range(_MIN_NGRAM_SIZE, _MAX_NGRAM_SIZE + 1):
            ngram_hashes.append(hashes[required_sizes[words.document_indices[starts]] == size])
            starts, hashes = words.extend_ngrams(starts, hashes, size + 1)
    if not any(map(len, ngram_hashes)):
        raise UserError(f"decontaminate={source} contains no dev or test text of {_MIN_NGRAM_SIZE} words or more")
    return np.unique(np.concatenate(ngram_hashes), sorted=True), np.concatenate(prefix_hashes)


def _find_evaluation_files(source: str) -> list[Path]:
    """Return the files of `source`. The train split of a directory or dataset is excluded, but a named file never."""
    if source.startswith(DATASETS_PREFIX):
        return [
            path
            for split, paths in arrow.download_dataset_files(source).items()
            if infer_split_name(split) != "train"
            for path in paths
        ]
    files = find_files([source])
    root = Path(source).expanduser().absolute()
    if not root.is_dir():
        return files
    return [path for path in filter_data_files(files) if _infer_path_split(path.relative_to(root)) != "train"]


def _infer_path_split(path: Path) -> str | None:
    """Return the split that the last component of `path` with a split name denotes, or None if there is none."""
    return next(filter(None, map(infer_split_name, reversed(path.parts))), None)


def _read_strings(path: Path) -> Iterator[str]:
    """Return every string in the file, so that the columns of a task need not be known."""
    suffix = get_content_suffix(path)
    if suffix in arrow.ARROW_SUFFIXES:
        file = arrow.ArrowFile(path)
        return _iter_nested_strings(list(file.iter_rows(file.column_names)))
    reader = LineReader(FileRange(path), FileReadConfig(), Counter())
    lines = [line for line in reader.read_validated_lines() if not line.isspace()]
    if suffix in JSON_SUFFIXES:
        is_jsonl = all(line.startswith("{") for line in lines)
        return _iter_nested_strings([parse_json(path, text) for text in (lines if is_jsonl else ["".join(lines)])])
    if suffix == ".csv" and lines:
        return _iter_nested_strings(list(csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))))
    return (cell for line in lines for cell in line.split("\t"))


def _iter_nested_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_nested_strings(item)
