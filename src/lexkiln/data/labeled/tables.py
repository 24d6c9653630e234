"""Reads rows with named columns from CSV, TSV, JSON, JSONL, Parquet and Arrow files into memory."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from lexkiln.data.io.arrow import ARROW_SUFFIXES, ArrowFile
from lexkiln.data.io.delimited import DelimitedReader
from lexkiln.data.io.files import JSON_SUFFIXES, FileRange, get_content_suffix
from lexkiln.data.io.json_parsing import describe_json_error, parse_jsonl_record
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.config import TableReadConfig
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
TABLE_SUFFIXES = {".csv", ".tsv", *JSON_SUFFIXES, *ARROW_SUFFIXES}
_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".zip"}

type LocatedRow = tuple[str, dict[str, Any]]  # (source location, values by column name)


@dataclass
class DataTable:
    """The contents of a table file. All column names are normalized by `normalize_name`."""

    path: Path
    column_names: list[str]
    rows: list[LocatedRow] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, for `ClassLabel` columns
    delimiter: str | None = None  # of a CSV or TSV file


def read_table(
    path: Path,
    config: TableReadConfig,
    drop_counts: Counter[str],
    is_header: Callable[[Sequence[str]], bool],
    default_columns: Sequence[str] = (),
) -> DataTable:
    """Read the table at `path` in the format of its suffix, and count dropped rows by reason in `drop_counts`.

    `is_header` and `default_columns` apply to delimited files; see `DelimitedReader`.
    """
    suffix = get_content_suffix(path)
    if suffix in ARROW_SUFFIXES:
        return _read_arrow_table(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path}: {path.suffix} files are not supported; save the table as CSV")
    reader = LineReader(FileRange(path), config, drop_counts)
    lines = reader.read_validated_lines()
    if suffix in JSON_SUFFIXES:
        is_array = next((line for line in lines if line.strip()), "").lstrip().startswith("[")
        rows = list(_iter_json_array_rows(path, lines) if is_array else _iter_jsonl_rows(reader, lines))
        return DataTable(path, list(dict.fromkeys(name for _, row in rows for name in row)), rows)
    delimited_reader = DelimitedReader(reader, lambda: iter(lines), is_header, config.columns, default_columns)
    previous_drop_counts = drop_counts.copy()
    location_prefix = f"{path}, line "
    rows = [(f"{location_prefix}{line_number}", row) for line_number, row in delimited_reader.iter_rows()]
    for reason, count in (drop_counts - previous_drop_counts).items():
        log.warning(f"{path}: dropped {count:,} row(s) as {reason}")
    return DataTable(path, delimited_reader.column_names, rows, delimiter=delimited_reader.delimiter)


def parse_json(path: Path, text: str) -> Any:
    """Return the value of `text`, the content of `path`. Excessive nesting is rejected before it uses much memory."""
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {describe_json_error(error)}") from None


def _normalize_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {normalize_name(name): value for name, value in row.items()}


def _read_arrow_table(path: Path) -> DataTable:
    file = ArrowFile(path)
    columns = file.column_names
    class_names = {normalize_name(column): names for column in columns if (names := file.get_class_names(column))}
    rows = [(f"{path}, row {number}", _normalize_keys(row)) for number, row in enumerate(file.iter_rows(columns), 1)]
    return DataTable(path, list(map(normalize_name, columns)), rows, class_names)


def _iter_json_array_rows(path: Path, lines: list[str]) -> Iterator[LocatedRow]:
    for item_number, row in enumerate(parse_json(path, "".join(lines)), 1):
        location = f"{path}, item {item_number}"
        if not isinstance(row, dict):
            raise UserError(f"{location}: not a JSON object")
        yield location, _normalize_keys(row)


def _iter_jsonl_rows(reader: LineReader, lines: list[str]) -> Iterator[LocatedRow]:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = parse_jsonl_record(line.encode())
        except ValueError as error:
            reader.handle_bad_record(line_number, str(error))
        else:
            yield f"{reader.file_range.path}, line {line_number}", _normalize_keys(row)
