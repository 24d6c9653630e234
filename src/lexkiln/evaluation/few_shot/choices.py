"""Finds the choices in a table's rows, and the choice that each row's answer names."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from lexkiln.data.labeled.labels import normalize_label
from lexkiln.errors import UserError
from lexkiln.evaluation.few_shot.config import AnswerFormat
from lexkiln.text_utils import normalize_name

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_LIST_COLUMNS = ("choices", "options", "endings", "candidates", "answers", "選択肢")
_LABEL_SEQUENCES = (
    tuple(map(str, range(100))),
    tuple(map(str, range(1, 100))),
    tuple(LETTERS.lower()),
    tuple("アイウエオ"),
)
_CHOICE_COLUMN = re.compile(
    r"(?P<stem>choices?|options?|opt|answer|ans|ending|sol|solution|candidate|alternative|選択肢|)"
    r"[ _.-]?\(?(?P<label>\d\d?|[a-pアイウエオ])[).]?"  # A column Q holds the questions.
)
_QUOTED_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMPY_ARRAY_WRAPPER = re.compile(r"(?<=: )array\((?=\[)|(?<=\]),\s+dtype=object\)")
_DECORATED_LABEL = re.compile(r"(?:(?:choice|option|選択肢)[ _]?)?\(?(\w\d?)[).:]?")
_MAX_EXCERPT_LENGTH = 40


class Choices(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # The file's own name for each choice, such as `a` or `1`, if it has names.


def find_choice_columns(column_names: Sequence[str]) -> list[str]:
    """Return the column that lists all choices, or the columns of one choice each, in order. It may be empty."""
    if list_column := next((name for name in _LIST_COLUMNS if name in column_names), None):
        return [list_column]
    columns_by_stem: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_CHOICE_COLUMN.fullmatch, column_names)):
        columns_by_stem.setdefault(match["stem"], {})[match["label"]] = match[0]
    candidates = [
        [columns[label] for label in labels[: len(columns)]]
        for columns in columns_by_stem.values()
        for labels in _LABEL_SEQUENCES
        if set(labels[: len(columns)]) == set(columns)  # With a gap, a choice could go unnoticed.
    ]
    longest = max(candidates, key=len, default=[])
    return longest if len(longest) > 1 else []


def read_choices(location: str, row: Mapping[str, Any], columns: Sequence[str]) -> Choices:
    """Return the choices of `row`. Trailing blank cells are omitted, because questions may differ in choice count."""
    if len(columns) == 1:
        choices = _parse_choice_list(location, row.get(columns[0]))
    else:
        texts = [format_cell(location, row.get(column)) for column in columns]
        while texts and not texts[-1].strip():
            texts.pop()
        matches = [_CHOICE_COLUMN.fullmatch(column) for column in columns]
        labels = [match["label"] if match else column for match, column in zip(matches, columns, strict=True)]
        choices = Choices(tuple(texts), tuple(labels[: len(texts)]))
    if len(choices.texts) < 2:
        raise UserError(
            f"{location}: expected at least 2 choices in {', '.join(columns)}, got {len(choices.texts)}; "
            "a cell with several choices holds a valid JSON list, or separates them with | or with line breaks"
        )
    return choices


def format_cell(location: str, value: Any) -> str:
    """Return a text, number or boolean as text, and a missing value as an empty string."""
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{location}: expected a text or a number, got {str(value)[:_MAX_EXCERPT_LENGTH]}")
    return "" if value is None else str(value)


def _parse_choice_list(location: str, value: Any) -> Choices:
    """Return the choices in a list of texts, a list of {text, label}, {text: [...], label: [...]} or {label: text}."""
    if isinstance(value, str):
        value = _parse_list_cell(value.strip())
    labels: Any = ()
    if isinstance(value, dict):
        labels, value = (value.get("label", ()), value["text"]) if "text" in value else (value, list(value.values()))
    elif isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        labels = [item["label"] for item in value if "label" in item]
        value = [item["text"] for item in value]
    texts = tuple(format_cell(location, item) for item in value) if isinstance(value, list) else ()
    has_labels = isinstance(labels, list | dict) and len(labels) == len(texts)
    return Choices(texts, tuple(normalize_label(str(label)) for label in labels) if has_labels else ())


def _parse_list_cell(text: str) -> Any:
    """Return the value of a cell in JSON, as pandas writes a list or a NumPy array, or with delimited choices."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
            warnings.catch_warnings(action="ignore"),  # A backslash may start an invalid escape sequence.
        ):
            # NumPy writes no commas, and Python would concatenate the adjacent strings.
            if not _QUOTED_STRING.sub("", text).strip("[] \r\n"):
                return list(map(ast.literal_eval, _QUOTED_STRING.findall(text)))
            return ast.literal_eval(_NUMPY_ARRAY_WRAPPER.sub("", text))
    if re.match(r"""[\[{]\s*['"{]""", text):  # The lines of a damaged list must not become the choices.
        return None
    delimiter = next((delimiter for delimiter in "\n|｜" if delimiter in text), "\n")
    return [item.strip() for item in text.split(delimiter) if item.strip()]


def _strip_label(answer: str) -> str:
    """Return `b` for `B`, `(B)`, `B.` or `Option B`, and `2` for `2.0` or `②`."""
    label = normalize_label(answer)
    match = _DECORATED_LABEL.fullmatch(label)
    return match[1] if match else label


def _find_index(names: Sequence[str], name: str) -> int | None:
    return names.index(name) if name in names else None


def _find_text_index(answer: str, choices: Choices) -> int | None:
    """Return the choice that is spelled exactly as `answer`, or else the only one that is equal after normalization."""
    if (index := _find_index([text.strip() for text in choices.texts], answer.strip())) is not None:
        return index
    names = list(map(normalize_label, choices.texts))
    return _find_index(names, normalize_label(answer)) if names.count(normalize_label(answer)) == 1 else None


def _find_letter_index(answer: str, choices: Choices) -> int | None:
    """Return the choice for a letter, which may be followed by that choice's text, as in `B. Paris`."""
    letters = LETTERS.lower()[: len(choices.texts)]
    if match := re.fullmatch(r"\(?([a-z])[).:] ?(.+)", normalize_name(answer)):
        index = _find_index(tuple(letters), match[1])
        return index if index is not None and normalize_name(choices.texts[index]) == match[2] else None
    return _find_index(tuple(letters), _strip_label(answer))


_INDEX_FINDERS: dict[AnswerFormat, Callable[[str, Choices], int | None]] = {
    "index0": lambda answer, choices: _find_index(list(map(str, range(len(choices.texts)))), _strip_label(answer)),
    "index1": lambda answer, choices: _find_index(
        list(map(str, range(1, len(choices.texts) + 1))), _strip_label(answer)
    ),
    "letter": _find_letter_index,
    "label": lambda answer, choices: _find_index(choices.labels, _strip_label(answer)),
    "text": _find_text_index,
}


def get_answer_index(location: str, answer: str, choices: Choices, answer_format: AnswerFormat) -> int:
    """Return the index of the choice that `answer` names, or raise a UserError that names `location`."""
    index = _INDEX_FINDERS[answer_format](answer, choices)
    if index is None:
        raise UserError(
            f"{location}: the answer {answer[:_MAX_EXCERPT_LENGTH]!r} names none of the {len(choices.texts)} choices "
            f"in the format of this file's answers ({answer_format})"
        )
    return index


def infer_answer_format(rows: Sequence[tuple[str, str, Choices]], skips_mismatches: bool) -> AnswerFormat:
    """Return the format that fits the most of the (location, answer, choices) `rows`.

    Raise UserError if another format fits as many rows, and selects another choice in one of them. Unless
    `skips_mismatches`, a row that does not fit is the likelier cause, and is left for `get_answer_index` to report.
    """
    formats: tuple[AnswerFormat, ...] = get_args(AnswerFormat)
    indices = {name: [_INDEX_FINDERS[name](answer, choices) for _, answer, choices in rows] for name in formats}
    min_mismatch_count = min(values.count(None) for values in indices.values())
    best_formats = [name for name in formats if indices[name].count(None) == min_mismatch_count]
    if "label" in best_formats:  # The file's own names for its choices decide between indices from 0 and from 1.
        best_formats = [name for name in best_formats if name in ("label", "text")]
    first_format, *other_formats = best_formats
    if min_mismatch_count and not skips_mismatches:
        return first_format
    for other_format in other_formats:
        for (location, answer, _), *pair in zip(rows, indices[first_format], indices[other_format], strict=True):
            if pair[0] != pair[1]:
                raise UserError(
                    f"{location}: the answer {answer[:_MAX_EXCERPT_LENGTH]!r} is ambiguous, and the other answers do "
                    f"not decide; set answer_format={first_format} or answer_format={other_format}"
                )
    return first_format
