"""Streams the rows of a CSV or TSV file, whatever its delimiter, quoting and title lines."""

import csv
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from lexkiln.data.io.files import get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.io.summary_rows import find_keyword_index, find_summary_rows
from lexkiln.data.io.table_header import NO_HEADER, detect_header, has_padding, read_leading_lines
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
_NO_DELIMITER = "\x1f"  # for a single-column file, whose commas and tabs are text
_MAX_HEADER_PADDING = 100  # characters; longer cells are not normalized for comparison with a column name
type _NumberedRows = Iterator[tuple[int, list[str]]]  # (number of the row's first line, cells)

csv.field_size_limit(2**31 - 1)  # max_document_mb limits the size instead.


class DelimitedReader:
    """Reads a delimited table. `reader` reports errors and drops, and each call of `iter_lines` restarts the file.

    `is_header` returns True for normalized column names that include those which the caller needs. A file without a
    header gets `explicit_columns` (the user's comma-separated `columns`) or else `default_columns`. Without any of
    these there are no rows, and `column_names` has the fields of the first line, for the caller's error message.
    """

    def __init__(
        self,
        reader: LineReader,
        iter_lines: Callable[[], Iterator[str]],
        is_header: Callable[[Sequence[str]], bool],
        explicit_columns: str | None,
        default_columns: Sequence[str] = (),
    ) -> None:
        self._reader = reader
        self._iter_lines = iter_lines
        path = reader.file_range.path
        explicit_names = list(map(normalize_name, explicit_columns.split(","))) if explicit_columns else []
        leading_lines = read_leading_lines(iter_lines())
        header = detect_header(leading_lines, is_header, explicit_names, default_columns)
        if header.line_index != NO_HEADER and header.line_index > leading_lines[0][0]:
            log.info(f"{path}: the header is on line {header.line_index + 1}; the lines above it are not data")
        self.column_names = header.column_names
        self.delimiter = header.delimiter
        if self.delimiter:
            self._check_unique_columns(header.line_index + 1)
            if len(self.column_names) == 1 and get_content_suffix(path) == ".csv":
                self.delimiter = _NO_DELIMITER
        self._body_start_index = header.line_index + 1
        self._is_padded = has_padding(leading_lines, header.line_index, self.delimiter)

    def iter_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield the rows of `iter_cells`, with their values by column name."""
        for line_number, cells in self.iter_cells():
            yield line_number, dict(zip(self.column_names, cells, strict=False))

    def iter_cells(self) -> _NumberedRows:
        """Yield each row's first line number and its cells. Repeated headers and summary rows count as dropped."""
        if self.delimiter is None:
            return
        columns = self.column_names
        iter_all_rows = self._iter_quoted_rows if self._uses_quoting() else self._iter_unquoted_rows

        @functools.cache
        def get_summary_line_numbers() -> set[int]:
            """Take a second pass over the file, which only a row with a summary keyword triggers."""
            rows = (
                (line_number, cells[: len(columns)])
                for line_number, cells in iter_all_rows()
                if self._has_expected_width(cells) and not self._is_repeated_header(cells)
            )
            return find_summary_rows(rows, len(columns))

        for line_number, cells in iter_all_rows():
            if not self._has_expected_width(cells):
                hint = "; quote any text that contains the delimiter" if len(cells) > len(columns) else ""
                message = f"{len(cells)} field(s) for the {len(columns)} columns {columns}{hint}"
                self._reader.handle_bad_record(line_number, message)
            elif self._is_repeated_header(cells):
                self._reader.record_drop(line_number, "repeated_header", "the row repeats the column names")
            elif (
                len(columns) > 1 and find_keyword_index(cells) is not None and line_number in get_summary_line_numbers()
            ):
                self._reader.record_drop(line_number, "summary_row", "the row is a total or an average of other rows")
            else:
                yield line_number, cells

    def _check_unique_columns(self, header_line_number: int) -> None:
        for name, count in Counter(self.column_names).items():
            if name and count > 1:
                raise self._reader.build_error(header_line_number, f"{count} columns are named {name!r}; rename one")

    def _has_expected_width(self, cells: list[str]) -> bool:
        """Return True if there is a cell for each column, and any further cells are blank."""
        column_count = len(self.column_names)
        if len(cells) <= column_count:
            return len(cells) == column_count
        return not any(map(str.strip, cells[column_count:]))

    def _is_repeated_header(self, cells: list[str]) -> bool:
        """Return True for the header of a concatenated file. In a single column, such a row may be an ordinary text."""
        if len(self.column_names) == 1:
            return False
        # The first cell decides for nearly every row, so it is compared before any iterator is created.
        names = self.column_names
        return _matches_name(cells[0], names[0]) and all(map(_matches_name, cells, names, strict=False))

    def _uses_quoting(self) -> bool:
        """Return True if double quotes delimit fields, and False if they are ordinary characters.

        Spreadsheets quote their TSV files. GLUE does not, and parsing its unbalanced quotes would merge rows. A TSV or
        single-column file is therefore parsed both ways, and the numbers of valid and invalid rows are compared.
        """
        if self.delimiter not in ("\t", _NO_DELIMITER):
            return True
        unquoted_counts = Counter[bool]()  # by whether the row has the expected width
        has_inner_quotes = False
        for _, cells in self._iter_unquoted_rows():
            unquoted_counts[self._has_expected_width(cells)] += 1
            if not has_inner_quotes and '"' in "".join(cells):
                has_inner_quotes = any('"' in cell and not cell.lstrip().startswith('"') for cell in cells)
        is_each_line_a_row = not unquoted_counts[False] and self.delimiter != _NO_DELIMITER
        if is_each_line_a_row and has_inner_quotes:
            return False
        try:
            quoted_counts = Counter(self._has_expected_width(cells) for _, cells in self._iter_quoted_rows())
        except UserError:
            return False
        if is_each_line_a_row:
            return quoted_counts == unquoted_counts
        return not quoted_counts[False] or quoted_counts[False] < unquoted_counts[False]

    def _iter_body_lines(self) -> Iterator[str]:
        """Yield the lines below the header."""
        return itertools.islice(self._iter_lines(), self._body_start_index, None)

    def _iter_unquoted_rows(self) -> _NumberedRows:
        for line_number, line in enumerate(self._iter_body_lines(), self._body_start_index + 1):
            if not line.isspace():
                yield line_number, line.rstrip("\n").split(self.delimiter)

    def _iter_quoted_rows(self) -> _NumberedRows:
        first_line_number = self._body_start_index + 1
        record_size = 0
        record_lines: list[str] = []

        def iter_checked_lines() -> Iterator[str]:
            """Feed csv.reader, and limit the size of a record, which an unclosed quote would extend without bound."""
            nonlocal record_size
            for line in self._iter_body_lines():
                record_size += len(line)
                if record_size > self._reader.max_document_size:
                    self._reader.check_document_size(first_line_number, record_size)
                record_lines.append(line)
                yield line

        delimiter = self.delimiter or ","
        rows = csv.reader(iter_checked_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                if any(map(str.strip, cells)):
                    record = "".join(record_lines)
                    yield first_line_number, _restore_indentation(cells, record, delimiter, self._is_padded)
                record_lines.clear()
                record_size = 0
                first_line_number = self._body_start_index + rows.line_num + 1
        except csv.Error as error:
            message = f'a quote is not closed, or not escaped as "" ({error})'
            raise self._reader.build_error(first_line_number, message) from None


def _matches_name(cell: str, column_name: str) -> bool:
    """Return True if `cell` is a spelling of the normalized `column_name`."""
    if cell.isascii() and cell.lstrip()[:1].lower() != column_name[:1]:  # This is much faster than normalizing.
        return False
    return len(cell) < len(column_name) + _MAX_HEADER_PADDING and normalize_name(cell) == column_name


def _restore_indentation(cells: list[str], record: str, delimiter: str, is_padded: bool) -> list[str]:
    """Return `cells` with the leading spaces that the unquoted ones have in `record`, less one space if `is_padded`.

    csv.reader needs skipinitialspace to recognize the quotes in `a, "b, c"`, but that also strips unquoted cells.
    """
    if record.count(" ") == "".join(cells).count(" "):
        return cells
    restored = []
    offset = 0
    for cell in cells:
        start = offset
        while record.startswith(" ", offset):
            offset += 1
        if record.startswith('"', offset):
            restored.append(cell)
            offset += cell.count('"') + 2
        else:
            padding = 1 if is_padded and start else 0
            restored.append(record[start + padding : offset] + cell)
        offset += len(cell) + 1
    return restored
