"""Parses numbers with a decimal point or comma, and with or without thousands separators."""

import re
from collections.abc import Sequence
from typing import Literal

from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

DecimalMark = Literal["point", "comma"]
DECIMAL_MARKS: tuple[DecimalMark, ...] = ("point", "comma")
SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "-", "?", *SPREADSHEET_ERRORS}
_MAX_LENGTH = 100  # characters; longer texts are not matched against the patterns
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d\d?)?"
        rf"|[1-9]\d{{0,2}}(?P<thousands>[{thousands} '’])\d{{3}}(?:(?P=thousands)\d{{3}})*(?:[{decimal}]\d+)?)"
    )
    for mark, decimal, thousands in zip(DECIMAL_MARKS, ".,", ",.", strict=True)
}


def _match_number(text: str, decimal_mark: DecimalMark) -> re.Match[str] | None:
    if len(text) > _MAX_LENGTH:
        return None
    return _PATTERNS[decimal_mark].fullmatch(normalize_name(text).replace("\N{MINUS SIGN}", "-"))


def remove_thousands_separators(text: str, decimal_mark: DecimalMark) -> str:
    """Return the number `text` without thousands separators. Any other text is returned unchanged."""
    match = _match_number(text, decimal_mark)
    return match[0].replace(match["thousands"], "") if match and match["thousands"] else text


def parse_number(text: str, decimal_mark: DecimalMark) -> float | None:
    """Return the value of `text`, or None if it is not a number in the convention of `decimal_mark`."""
    if not (match := _match_number(text, decimal_mark)):
        return None
    digits = match[0].replace(match["thousands"], "") if match["thousands"] else match[0]
    return float(digits.replace(",", "."))


def is_number(text: str) -> bool:
    """Return True if `text` is a number with either decimal mark."""
    return any(_match_number(text, mark) for mark in DECIMAL_MARKS)


def parse_decimal(location: str, text: str, value_name: str) -> float:
    """Return the value of `text`, taking a single point or comma as the decimal mark.

    This is for values that `normalize_numeric_column` returned, or that are too small to have thousands separators.
    `location` and `value_name` are for the error message.
    """
    for mark in DECIMAL_MARKS:
        if remove_thousands_separators(text, mark) == text and (value := parse_number(text, mark)) is not None:
            return value
    for mark in DECIMAL_MARKS:
        if (value := parse_number(text, mark)) is not None:
            return value
    raise UserError(f"{location}: the {value_name} {text[:40]!r} is not a number")


def normalize_numeric_column(
    cells: Sequence[tuple[str, str]], delimiter: str | None, decimal_mark: DecimalMark | None
) -> list[str]:
    """Return the texts of the (location, text) `cells` without thousands separators.

    `1.250` and `1,250` have two readings, so one convention is chosen for the whole column: `decimal_mark` if it is
    set, and otherwise the one that the other values prove. `delimiter` is the field delimiter of the file.
    """
    marks: list[DecimalMark | None] = []  # per cell: the only convention in which it is a number
    ambiguous_cells = []
    for location, text in cells:
        with_point = parse_number(text, "point")
        with_comma = parse_number(text, "comma")
        if with_point is None:
            marks.append(None if with_comma is None else "comma")
        else:
            marks.append("point" if with_comma is None else None)
        if decimal_mark and marks[-1] not in (None, decimal_mark):
            raise UserError(f"{location}: {text!r} is not a number with decimal_mark={decimal_mark}")
        if None not in (with_point, with_comma) and with_point != with_comma:
            ambiguous_cells.append((location, text))
    if ambiguous_cells and not decimal_mark:
        proven_marks = {mark for mark in marks if mark}
        if len(proven_marks) == 1:
            decimal_mark = proven_marks.pop()
        elif not proven_marks:
            ambiguous_texts = [text for _, text in ambiguous_cells]
            decimal_mark = _infer_decimal_mark([text for _, text in cells], ambiguous_texts, delimiter)
        if not decimal_mark:
            location, text = ambiguous_cells[0]
            raise UserError(
                f"{location}: {text} may have a decimal mark or a thousands separator, and the other values in its "
                "column do not decide which; set decimal_mark=point or decimal_mark=comma"
            )
    return [
        remove_thousands_separators(text, mark or decimal_mark or "point")
        for (_, text), mark in zip(cells, marks, strict=True)
    ]


def _infer_decimal_mark(
    texts: Sequence[str], ambiguous_texts: Sequence[str], delimiter: str | None
) -> DecimalMark | None:
    """Return the decimal mark of a column of only integers and `ambiguous_texts`, or None if it is unclear.

    Spreadsheets delimit fields with semicolons where the decimal mark is a comma. That convention is accepted only
    if the values agree with it.
    """
    conventional_mark: DecimalMark = "comma" if delimiter == ";" else "point"
    used_marks: set[DecimalMark] = {"comma" if "," in normalize_name(text) else "point" for text in ambiguous_texts}
    if len(used_marks) > 1:
        return None
    integer_lengths = {len(digits) for text in texts if (digits := normalize_name(text).lstrip("+-")).isdecimal()}
    max_digit_count = max(integer_lengths, default=0)
    if max_digit_count > 3:  # 1250 shows that thousands are not separated.
        return used_marks.pop()
    # No format for fractions writes both 998 and 1.000: it would write 998.000, or 1.
    has_thousands = max_digit_count == 3 and any(normalize_name(text).endswith("0") for text in ambiguous_texts)
    return conventional_mark if has_thousands == (conventional_mark not in used_marks) else None
