"""Benchmarks for word vectors: human similarity ratings and word analogies."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lexkiln.baselines.text.embeddings.vectors import WordVectors, normalize_vectors
from lexkiln.data.io.files import FileRange, get_compression_suffix
from lexkiln.data.io.line_reader import FileReadConfig, LineReader
from lexkiln.data.io.numerals import MISSING_VALUES, is_number, parse_decimal
from lexkiln.data.io.summary_rows import is_summary_keyword
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.classification import compute_regression_metrics

log = logging.getLogger(__name__)

_SEPARATORS = ("\t", ";", ",", None)  # None stands for any white space.
_SEPARATOR_SAMPLE_LINES = 100
_WORDS_PER_ANALOGY = 4


@dataclass(frozen=True)
class WordVectorBenchmark:
    """Word pairs with their `ratings`, or analogies of four words and no `ratings`.

    The field names are part of a run's data fingerprint.
    """

    name: str
    words: list[list[str]]
    ratings: list[float]

    @property
    def metric_name(self) -> str:
        return f"{self.name}_{'spearman' if self.ratings else 'accuracy'}"

    def score(self, vectors: WordVectors) -> tuple[float, int]:
        """Return the metric and the number of scored items. Items with a word that has no vector are skipped."""
        return self._score_similarities(vectors) if self.ratings else self._score_analogies(vectors)

    def _score_similarities(self, vectors: WordVectors) -> tuple[float, int]:
        ratings_and_cosines = []
        for rating, pair in zip(self.ratings, self.words, strict=True):
            first, second = map(vectors.get_vector, pair)
            if first is not None and second is not None:
                ratings_and_cosines.append((rating, normalize_vectors(first) @ normalize_vectors(second)))
        if not ratings_and_cosines:
            return 0.0, 0
        return compute_regression_metrics(*np.array(ratings_and_cosines).T)["spearman"], len(ratings_and_cosines)

    def _score_analogies(self, vectors: WordVectors) -> tuple[float, int]:
        all_word_ids = ([vectors.get_word_id(word) for word in analogy] for analogy in self.words)
        analogies = np.array([word_ids for word_ids in all_word_ids if None not in word_ids], np.int64)
        if len(analogies) == 0:
            return 0.0, 0
        is_correct = vectors.predict_analogies(analogies[:, :-1]) == analogies[:, -1]
        return float(is_correct.mean()), len(analogies)


class _Row(NamedTuple):
    location: str
    cells: list[str]


def read_word_vector_benchmark(path: Path, config: FileReadConfig) -> WordVectorBenchmark:
    """Read a file whose rows are two words and a rating, or four words.

    The majority of the rows determines the type. Rows above the first valid item are a title or a header.
    """
    rows = _read_rows(path, config)
    has_ratings = 2 * sum(bool(_parse_rated_pair(row.cells)) for row in rows) >= len(rows)
    parse_item = _parse_rated_pair if has_ratings else _parse_analogy
    parsed_rows = (_Row(row.location, parse_item(row.cells)) for row in rows)
    items = list(itertools.dropwhile(lambda row: not row.cells, parsed_rows))
    if not items:
        raise UserError(f"{path} contains neither word pairs with a rating nor analogies of four words")
    for item in items:
        if not item.cells:
            expected_format = "two words and a rating" if has_ratings else "four words"
            raise UserError(f"{item.location}: expected {expected_format}, as in the other rows")
    if len(items) < len(rows):
        if has_ratings:
            _require_header(rows[: -len(items)], column_count=len(rows[-1].cells))
        log.info(f"{items[0].location} is the first item; skipped the lines above it as a title or header")
    uncompressed_path = path.with_suffix("") if get_compression_suffix(path) else path
    name = re.sub(r"\W+", "_", uncompressed_path.stem.lower())
    if not has_ratings:
        return WordVectorBenchmark(name, [item.cells for item in items], [])
    ratings = [parse_decimal(item.location, item.cells[2], "rating") for item in items]
    return WordVectorBenchmark(name, [item.cells[:2] for item in items], ratings)


def _read_rows(path: Path, config: FileReadConfig) -> list[_Row]:
    """Return the rows of `path`, without empty rows, comments (`#`), section titles (`:`) and summary rows."""
    all_lines = LineReader(FileRange(path), config, Counter()).read_validated_lines()
    lines_by_number = {
        number: line
        for number, line in enumerate(all_lines, 1)
        if line.strip(' \t\n,;"') and not line.startswith(("#", ":"))
    }
    separator = _detect_separator(list(lines_by_number.values())[-_SEPARATOR_SAMPLE_LINES:])
    rows = [_Row(f"{path}, line {number}", _split_cells(line, separator)) for number, line in lines_by_number.items()]
    data_rows = [row for row in rows if not _is_summary_row(row.cells)]
    if len(data_rows) < len(rows):
        log.warning(f"{path}: dropped {len(rows) - len(data_rows):,} row(s) as summary_row")
    return data_rows


def _detect_separator(lines: Sequence[str]) -> str | None:
    """Return the separator with which the largest number of `lines` are rated pairs or analogies."""

    def count_valid_lines(separator: str | None) -> int:
        rows = (_split_cells(line, separator) for line in lines)
        return sum(bool(_parse_rated_pair(cells) or _parse_analogy(cells)) for cells in rows)

    return max(_SEPARATORS, key=count_valid_lines)


def _is_summary_row(cells: Sequence[str]) -> bool:
    """Return True for a summary keyword followed only by numbers. A rated pair has a second word."""
    return bool(cells) and is_summary_keyword(cells[0]) and all(map(is_number, cells[1:]))


def _require_header(rows: Sequence[_Row], column_count: int) -> None:
    """Raise if the last of the `rows` above the first rated pair is a pair with an invalid rating, not a header."""
    location, cells = rows[-1]
    follows_header = len(rows) > 1 and len(rows[-2].cells) == column_count
    has_missing_rating = len(cells) > 2 and cells[2].casefold() in MISSING_VALUES
    if len(cells) > 1 and (follows_header or has_missing_rating):
        raise UserError(f"{location}: expected two words and a numeric rating, got {cells[:4]}")


def _split_cells(line: str, separator: str | None) -> list[str]:
    """Return the nonempty cells of `line`, without surrounding white space and quotes."""
    if separator in (";", ","):
        cells = next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    stripped_cells = (cell.strip().strip('"') for cell in cells)
    return [cell for cell in stripped_cells if cell]


def _parse_rated_pair(cells: Sequence[str]) -> list[str]:
    """Return two words and their rating, or an empty list if `cells` has no rating.

    The rating is the first number after the words, or else the number before them.
    """
    has_leading_number = len(cells) > 2 and is_number(cells[0]) and not is_number(cells[2])
    start = 1 if has_leading_number else 0
    rating = next(filter(is_number, [*cells[start + 2 :], *cells[:start]]), None)
    return [*cells[start : start + 2], rating] if rating else []


def _parse_analogy(cells: Sequence[str]) -> list[str]:
    """Return the four words of an analogy, or an empty list if `cells` has another length."""
    return list(cells) if len(cells) == _WORDS_PER_ANALOGY else []
