"""The formatting of numbers and tables for the CLI, the HTML report and the model card."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

_MIN_ROUNDED_TO_INTEGER = 1000
_MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")
_DATASET_SIZE_COLUMNS = ("share", "documents", "tokens", "examples")


def format_number(value: float, significant_digits: int = 4) -> str:
    """Return an integer or a value of 1,000 or more with thousands separators, and round any other value."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if abs(value) >= _MIN_ROUNDED_TO_INTEGER else f"{value:.{significant_digits}g}"


def format_abbreviated_number(value: float) -> str:
    """Return `value` with a suffix for its magnitude: 2500 is `2.5k`."""
    for magnitude, suffix in _MAGNITUDE_SUFFIXES:
        if abs(value) >= magnitude:
            return f"{value / magnitude:.5g}{suffix}"
    return f"{value:.5g}"


def format_cell(value: Any) -> str:
    """Return the unescaped text of a table cell. None is an empty cell."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return format_number(value)
    return "" if value is None else str(value)


def select_dataset_size_columns(datasets: Collection[Mapping[str, Any]]) -> list[str]:
    """Return the size columns that at least one of `datasets`, the entries of a run's provenance, has."""
    return [column for column in _DATASET_SIZE_COLUMNS if any(column in dataset for dataset in datasets)]


def format_text_table(rows: Sequence[Sequence[str]], right_aligned_columns: Collection[int] = ()) -> list[str]:
    """Return one line for each of `rows`, with the columns aligned for a terminal."""
    widths = [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column_index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _measure_width(cell))
            cells.append(padding + cell if column_index in right_aligned_columns else cell + padding)
        lines.append("  ".join(cells).rstrip())
    return lines


def _measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies. A Japanese character occupies two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table. The cells must already be escaped."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with every character escaped that Markdown would interpret."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
