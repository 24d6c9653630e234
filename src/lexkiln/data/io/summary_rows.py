"""Finds the total and average rows that spreadsheets add to a table."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lexkiln.data.io.numerals import DECIMAL_MARKS, DecimalMark, is_number, parse_number
from lexkiln.text_utils import normalize_name

_SUM_KEYWORDS = {"total", "totals", "grand total", "subtotal", "sum", "合計", "総計", "総合計", "小計", "計"}
_MEAN_KEYWORDS = {"average", "mean", "平均"}
_KEYWORDS = _SUM_KEYWORDS | _MEAN_KEYWORDS
_MAX_KEYWORD_LENGTH = 30  # characters, padding included
_MAX_CLASS_COUNT = 20
_RELATIVE_TOLERANCE = 1e-3  # Spreadsheets add up the values before rounding them for display.
_ROUNDING_TOLERANCE = 0.51  # of a displayed mean, in units of its last digit


@functools.lru_cache(maxsize=1024)  # Most short cells are class labels, which repeat.
def _normalize_keyword(cell: str) -> str:
    return normalize_name(cell).rstrip(": ")


def is_summary_keyword(cell: str) -> bool:
    """Return True if `cell` is an English or Japanese word for a total or an average."""
    return len(cell) <= _MAX_KEYWORD_LENGTH and not cell.isdecimal() and _normalize_keyword(cell) in _KEYWORDS


def find_keyword_index(cells: Sequence[str]) -> int | None:
    """Return the index of the summary keyword, if the row has one and otherwise only numbers and empty cells."""
    for keyword_index, cell in enumerate(cells):
        if is_summary_keyword(cell):
            others = [*cells[:keyword_index], *cells[keyword_index + 1 :]]
            return keyword_index if all(is_number(other) for other in others if other.strip()) else None
    return None


@dataclass
class _ColumnStatistics:
    """Aggregates of one column, with numbers read in one convention."""

    filled_count: int = 0
    number_count: int = 0
    total: float = 0.0
    subtotal: float = 0.0  # since the last row with a keyword
    last_value: float | None = None
    distinct_values: set[float] = field(default_factory=set)  # at most _MAX_CLASS_COUNT + 1

    def add_cell(self, cell: str, decimal_mark: DecimalMark) -> None:
        self.filled_count += bool(cell.strip())
        self.last_value = parse_number(cell, decimal_mark)
        if self.last_value is not None:
            self.number_count += 1
            self.total += self.last_value
            self.subtotal += self.last_value
            if len(self.distinct_values) <= _MAX_CLASS_COUNT:
                self.distinct_values.add(self.last_value)

    def is_aggregate(self, value: float, subtotal: float, is_mean: bool) -> bool:
        """Return True if `value` is the mean (if `is_mean`), the sum, `subtotal`, or the count of a text column."""
        if not self.number_count:
            return value == self.filled_count
        is_class_label = len(self.distinct_values) <= _MAX_CLASS_COUNT and value in self.distinct_values
        if is_class_label or self.number_count < 2:
            return False
        if is_mean:
            decimal_count = len(str(value).partition(".")[2])
            return math.isclose(value, self.total / self.number_count, abs_tol=_ROUNDING_TOLERANCE * 10**-decimal_count)
        return any(math.isclose(value, total, rel_tol=_RELATIVE_TOLERANCE) for total in (self.total, subtotal))


@dataclass
class _Candidate:
    """A row with a summary keyword, with its numbers read in one convention."""

    line_number: int
    cells: Sequence[str]
    keyword_index: int
    columns: list[_ColumnStatistics]  # shared between candidates, and complete only after the last row
    values: dict[int, tuple[float, float]]  # from column index to (value, subtotal of the rows above)

    def is_summary(self, row_count: int) -> bool:
        """Return True if this row summarizes the table's `row_count` rows that have no keyword."""
        is_mean = _normalize_keyword(self.cells[self.keyword_index]) in _MEAN_KEYWORDS
        has_aggregates = bool(self.values) and all(
            self.columns[index].is_aggregate(value, subtotal, is_mean)
            for index, (value, subtotal) in self.values.items()
        )
        is_in_number_column = self.columns[self.keyword_index].number_count == row_count
        is_keyword_only = sum(bool(cell.strip()) for cell in self.cells) == 1
        filled_column_count = sum(column.filled_count == row_count for column in self.columns)
        return has_aggregates or is_in_number_column or (is_keyword_only and filled_column_count > 1)


def find_summary_rows(rows: Iterable[tuple[int, Sequence[str]]], column_count: int) -> set[int]:
    """Return the line numbers of the summary rows among the (line number, cells) `rows`.

    A keyword is not enough, because an example's text may be "Total". The row's numbers must be the sums or means of
    their columns, or the row must be unlike every other: its keyword is in a column of numbers, or its other cells
    are empty where no other row's are.
    """
    columns_by_mark = {mark: [_ColumnStatistics() for _ in range(column_count)] for mark in DECIMAL_MARKS}
    candidates = []
    row_count = 0
    for line_number, cells in rows:
        keyword_index = find_keyword_index(cells)
        if keyword_index is None:
            row_count += 1
        for mark, columns in columns_by_mark.items():
            if keyword_index is None:
                for column, cell in zip(columns, cells, strict=True):
                    column.add_cell(cell, mark)
            else:
                values = _collect_subtotals(cells, keyword_index, columns, mark)
                candidates.append(_Candidate(line_number, cells, keyword_index, columns, values))
    if not row_count or column_count <= 1:
        return set()
    return {candidate.line_number for candidate in candidates if candidate.is_summary(row_count)}


def _collect_subtotals(
    cells: Sequence[str], keyword_index: int, columns: list[_ColumnStatistics], decimal_mark: DecimalMark
) -> dict[int, tuple[float, float]]:
    """Return (value, subtotal) by column index for the numbers of a row with a keyword, and reset the subtotals."""
    values = {}
    for index, (column, cell) in enumerate(zip(columns, cells, strict=True)):
        value = parse_number(cell, decimal_mark)
        if value is not None:
            is_row_id = index < keyword_index and column.last_value == value - 1
            if not is_row_id:
                values[index] = (value, column.subtotal)
        column.subtotal = 0.0
        column.last_value = value
    return values
