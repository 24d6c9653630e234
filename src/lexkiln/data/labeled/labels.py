"""Normalizes labels: variant spellings of a class, numeric labels, and placeholders for a missing label."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from lexkiln.config import format_suggestion
from lexkiln.data.io.numerals import MISSING_VALUES, SPREADSHEET_ERRORS, is_number, parse_decimal
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

_SCIENTIFIC_NOTATION = re.compile(r"-?\d(\.\d+)?e\+\d\d")
_MAX_SUGGESTED_CLASS_COUNT = 30


@functools.lru_cache(1 << 16)
def normalize_label(label: str) -> str:
    """Return a key that is equal for `Spam` and `spam`, and for `1`, a spreadsheet's `1.0` and numpy's `1.0e+00`."""
    key = normalize_name(label)
    if _SCIENTIFIC_NOTATION.fullmatch(key) and float(key).is_integer():
        return str(int(float(key)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$|^(-?\d+)\.0+$", r"\1\2", key)


def infer_class_names(labels: Iterable[str]) -> list[str]:
    """Return the most frequent spelling of each class in `labels`, sorted numerically if all are integers."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        key = normalize_label(label)
        names.setdefault(key, key if is_number(label) else label)
    if all(re.fullmatch(r"-?\d+", key) for key in names):
        return sorted(names.values(), key=int)
    return [names[key] for key in sorted(names)]


def parse_numeric_labels(labels: Sequence[tuple[str, str]]) -> list[float]:
    """Return the values of (location, label) pairs. `read_labeled_texts` has removed their thousands separators."""
    return [parse_decimal(location, label, "label") for location, label in labels]


def find_placeholders(keys: Collection[str]) -> set[str]:
    """Return those of a column's distinct label keys that stand for a missing label.

    `-` is a class beside `+` or other punctuation, or as one of only two classes. `NA` and `none` are missing values
    only among numbers, because data sets use them as class names.
    """
    class_keys = [key for key in keys if key not in MISSING_VALUES]
    placeholders = set(SPREADSHEET_ERRORS)
    if len(class_keys) > 1 and all(map(is_number, class_keys)):
        placeholders |= MISSING_VALUES
    elif len(class_keys) > 1 and all(any(map(str.isalnum, key)) for key in class_keys):
        placeholders |= {"-", "?"}
    return placeholders.intersection(keys)


class LabelEncoder:
    """Maps any spelling of a class to its index in `names`. `hint` is appended to the error for an unknown label."""

    def __init__(self, names: Sequence[str], hint: str = "") -> None:
        self.names = list(names)
        self._hint = hint
        self._indices = {normalize_label(name): index for index, name in enumerate(names)}

    def get_index(self, label: str, location: str) -> int:
        """Return the class index of `label`, or raise a UserError that names `location`."""
        index = self._indices.get(normalize_label(label))
        if index is None:
            suggestion = format_suggestion(label, self.names[:_MAX_SUGGESTED_CLASS_COUNT])
            raise UserError(f"{location}: unknown label {label!r}; {suggestion}{self._hint}")
        return index
