"""Detects the header, the delimiter and the column names of a CSV or TSV file from its first lines."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lexkiln.text_utils import normalize_name

NO_HEADER = -1  # as a line index, so that the rows start at line index 0
_DELIMITERS = "\t,;|"
_MAX_LEADING_LINE_COUNT = 30  # A title and comments may precede the header.

type IndexedLines = list[tuple[int, str]]  # (line index, line)


class TableHeader(NamedTuple):
    """The layout of a table. `delimiter` is None if its columns could not be identified."""

    line_index: int
    delimiter: str | None
    column_names: list[str]  # normalized by `normalize_name`


def read_leading_lines(lines: Iterable[str]) -> IndexedLines:
    """Return the first non-blank `lines`, which are searched for the header, with their indices."""
    non_blank_lines = ((index, line) for index, line in enumerate(lines) if line.strip())
    return list(itertools.islice(non_blank_lines, _MAX_LEADING_LINE_COUNT))


def detect_header(
    leading_lines: IndexedLines,
    is_header: Callable[[Sequence[str]], bool],
    explicit_columns: list[str],
    default_columns: Sequence[str],
) -> TableHeader:
    """Return the header among `leading_lines`: a line that equals `explicit_columns`, or else satisfies `is_header`.

    A file without a header gets `explicit_columns` or `default_columns`. If both are empty, the result has no delimiter
    and the fields of the first line as its names, so that the caller can report which column is missing.
    """
    if not leading_lines:
        return TableHeader(NO_HEADER, None, [])
    candidates = [
        TableHeader(index, delimiter, _parse_column_names(line, delimiter))
        for index, line in leading_lines
        for delimiter in _DELIMITERS
    ]
    first_line_index = leading_lines[0][0]
    if explicit_columns:
        headers = [candidate for candidate in candidates if candidate.column_names == explicit_columns]
    else:
        headers = [candidate for candidate in candidates if is_header(candidate.column_names)]
    if len(explicit_columns) == 1:  # Below the first line, a text that equals the column's name is data.
        headers = [header for header in headers if header.line_index == first_line_index]
    if headers:
        return max(headers, key=lambda header: _rank_header(header, leading_lines))
    if column_names := explicit_columns or list(default_columns):
        return TableHeader(NO_HEADER, _infer_delimiter(leading_lines, len(column_names)), column_names)
    first_line_names = (candidate.column_names for candidate in candidates if candidate.line_index == first_line_index)
    return TableHeader(NO_HEADER, None, max(first_line_names, key=len))


def has_padding(leading_lines: IndexedLines, header_index: int, delimiter: str | None) -> bool:
    """Return True if a space follows each delimiter, as in `a, b, c`, in the header or in all the first rows."""
    if delimiter is None:
        return False
    padded_line = re.compile(rf'("[^"]*"|[^"{delimiter}]*)[{delimiter}] [^ ]')
    header = [line for index, line in leading_lines if index == header_index]
    rows = [line for index, line in leading_lines if index > header_index]
    return any(map(padded_line.match, header)) or all(map(padded_line.match, rows))


def _rank_header(header: TableHeader, leading_lines: IndexedLines) -> tuple[bool, int, int]:
    """Return a sort key that is highest for the first candidate whose column count matches most rows below it.

    Matching a column name is not enough, because a title or a text may contain that name too.
    """
    column_count = len(header.column_names)
    lines_below = (line for index, line in leading_lines if index > header.line_index)
    rows = csv.reader(lines_below, delimiter=header.delimiter or ",", skipinitialspace=True)
    matches = [len(row) >= column_count and not "".join(row[column_count:]).strip() for row in rows]
    matches_most_rows = column_count > 1 and 2 * sum(matches) > len(matches)
    return matches_most_rows, -header.line_index, column_count


def _infer_delimiter(leading_lines: IndexedLines, column_count: int) -> str:
    """Return the delimiter that splits the most lines into `column_count` fields."""

    def count_matching_lines(delimiter: str) -> int:
        return sum(line.count(delimiter) + 1 == column_count for _, line in leading_lines)

    return max(_DELIMITERS, key=count_matching_lines)


def _parse_column_names(line: str, delimiter: str) -> list[str]:
    """Return the normalized fields of `line`, without trailing empty ones."""
    names = [normalize_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names
