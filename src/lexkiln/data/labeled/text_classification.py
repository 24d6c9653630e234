"""Reads texts or text pairs from a table, each labeled with a class or a number."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.io.numerals import is_number, normalize_numeric_column
from lexkiln.data.labeled.config import ExampleReadConfig, LabelRequirement
from lexkiln.data.labeled.glue import GlueTask
from lexkiln.data.labeled.labels import LabelEncoder, find_placeholders, normalize_label
from lexkiln.data.labeled.tables import DataTable, read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
_PAIR_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
]
_TEXT_COLUMNS = ("text", "sentence", "review", "message", "テキスト", "本文", "文")
_LABEL_COLUMNS = ("label", "gold_label", "labels", "ラベル")
# These names may also denote something else, so one of them is used only if it is the only candidate.
_FALLBACK_LABEL_COLUMNS = ("is_duplicate", "quality", "score", "class", "category", "target")
# `datasets` uses -1 for a missing label. SNLI and MNLI use `-` where the annotators did not agree.
_UNLABELED_MARKERS = frozenset({"-1", "-"})


@dataclass(frozen=True, slots=True)
class LabeledText:
    """One text or a pair of texts, with its label as the file spells it."""

    source_location: str
    texts: tuple[str, ...]
    label: str | None = None
    comma_is_decimal: bool = False  # part of the data fingerprint that runs store

    @property
    def content(self) -> str:
        return "\t".join(map(normalize_name, self.texts))

    @property
    def input_fields(self) -> dict[str, Any]:
        """The texts under the keys that a prediction result uses."""
        return dict(zip(("input", "pair"), self.texts, strict=False))


class _LabelColumn:
    """The labels in the column `name` of `table`, or no labels if `name` is None."""

    def __init__(
        self, table: DataTable, name: str | None, is_required: bool, has_pairs: bool, glue: GlueTask | None
    ) -> None:
        self._name = name
        class_names = table.class_names.get(name or "")
        self.values = [_parse_label_cell(row.get(name or ""), class_names) for _, row in table.rows]
        keys = {normalize_label(label) for label in self.values if label}
        self.has_labels = is_required or bool(keys - _UNLABELED_MARKERS - {"?"})
        unlabeled_keys = _find_unlabeled_keys(keys, class_names or (glue.labels if glue else None), has_pairs)
        self._placeholders = unlabeled_keys if class_names else find_placeholders(keys) | unlabeled_keys
        # If labels are required but no row has one, the rows are reported as errors instead of being dropped.
        self._unlabeled_keys = unlabeled_keys if keys - unlabeled_keys else set()
        self.is_numeric = (
            self.has_labels and not glue and not class_names and all(map(is_number, keys - self._placeholders))
        )
        self._glue_labels = glue.labels if glue else ()
        # A GLUE file has either the class names or the class indices.
        self._glue_encoder = LabelEncoder([*self._glue_labels, *map(str, range(len(self._glue_labels)))])

    def is_unlabeled(self, label: str | None) -> bool:
        """Return True if `label` means "no gold label" by a published convention, so that its row is dropped."""
        return self.has_labels and label is not None and normalize_label(label) in self._unlabeled_keys

    def resolve_label(self, label: str | None, location: str) -> str | None:
        """Return `label`, with a GLUE class index replaced by its name. Raise UserError if it is missing or invalid."""
        if not self.has_labels:
            return None
        if not label:
            raise UserError(f"{location}: the column {self._name!r} must contain exactly one label")
        if normalize_label(label) in self._placeholders:
            raise UserError(
                f"{location}: {label!r} in the column {self._name!r} marks a missing label; "
                "set bad_records=skip to drop such rows, or rename it if it is a class"
            )
        if self._glue_labels:
            return self._glue_labels[self._glue_encoder.get_index(label, location) % len(self._glue_labels)]
        return label


def read_labeled_texts(
    path: Path,
    config: ExampleReadConfig,
    drop_counts: Counter[str],
    label_requirement: LabelRequirement,
    glue: GlueTask | None = None,
) -> list[LabeledText]:
    """Return the examples in the table at `path`, and count dropped rows by reason in `drop_counts`.

    Numeric labels lose their thousands separators. The labels of a `glue` task are returned as class names, whether
    the file has names or indices.
    """
    default_columns = glue.default_columns if glue else ()
    table = read_table(
        path, config, drop_counts, lambda names: bool(_find_text_columns(names, config)), default_columns
    )
    if not table.column_names:
        return []
    text_columns = _require_text_columns(table, config, glue)
    label_name = _select_label_column(table, config, label_requirement)
    labels = _LabelColumn(table, label_name, label_requirement == "needed", len(text_columns) == 2, glue)
    used_columns = [*text_columns, label_name or ""] if labels.has_labels else text_columns
    if not glue and len(table.column_names) > len(used_columns):
        log.info(f"{path}: reading the columns {', '.join(used_columns)}")

    examples = []
    unlabeled_count = 0
    comma_is_decimal = table.delimiter == ";" or glue is not None
    bad_record_handler = BadRecordHandler(config.bad_records, drop_counts)
    for (location, row), label in zip(table.rows, labels.values, strict=True):
        if labels.is_unlabeled(label):
            unlabeled_count += 1
            continue
        with bad_record_handler:
            texts = _parse_texts(row, text_columns, location)
            examples.append(LabeledText(location, texts, labels.resolve_label(label, location), comma_is_decimal))
    if unlabeled_count:
        drop_counts["no_label"] += unlabeled_count
        log.warning(f"{path}: dropped {unlabeled_count:,} row(s) that have no gold label")

    if labels.is_numeric and not all(label.isdecimal() for label in labels.values if label):
        cells = [(example.source_location, example.label or "") for example in examples]
        normalized = normalize_numeric_column(cells, table.delimiter, config.decimal_mark)
        examples = [replace(example, label=label) for example, label in zip(examples, normalized, strict=True)]
    return examples


def _find_unlabeled_keys(keys: set[str], class_names: Collection[str] | None, has_pairs: bool) -> set[str]:
    """Return the label keys that mean "no gold label" by a published convention, given a column's distinct `keys`.

    The conventions apply to declared `class_names` and to natural language inference (NLI) data. Elsewhere -1 and `-`
    may be classes, as in sentiment data.
    """
    classes = keys - _UNLABELED_MARKERS
    is_nli = has_pairs and (classes == {"0", "1", "2"} or "entailment" in classes)
    if class_names is None and not is_nli:
        return set()
    return (keys & _UNLABELED_MARKERS) - set(class_names or ())


def _build_missing_column_error(table: DataTable, description: str) -> UserError:
    column_names = ", ".join(repr(name[:30]) for name in table.column_names[:12])
    location = table.path if table.rows else f"{table.path}, line 1"
    return UserError(
        f"{location}: among {column_names} there is no column {description}. "
        "If the file has no header, name its columns: columns=label,text"
    )


def _find_text_columns(names: Sequence[str], config: ExampleReadConfig) -> tuple[str, ...]:
    """Return the one or two text columns among `names`, or an empty tuple. Pairs take precedence."""
    candidates: list[tuple[str, ...]] = [*_PAIR_COLUMNS, *((name,) for name in _TEXT_COLUMNS)]
    if config.text_key:
        candidates = [(normalize_name(config.text_key),)]
    if config.pair_key:
        candidates = [(candidate[0], normalize_name(config.pair_key)) for candidate in candidates]
    return next((candidate for candidate in candidates if set(candidate) <= set(names)), ())


def _require_text_columns(table: DataTable, config: ExampleReadConfig, glue: GlueTask | None) -> tuple[str, ...]:
    columns = _find_text_columns(table.column_names, config)
    if not columns:
        expected = " and ".join(repr(key) for key in (config.text_key, config.pair_key) if key) or "of text"
        raise _build_missing_column_error(table, f"{expected}; set text_key (and pair_key)")
    if glue and len(columns) != (2 if glue.has_pairs else 1):
        expected = "pairs of texts" if glue.has_pairs else "single texts"
        raise _build_missing_column_error(table, f"of {glue.name}, which has {expected}")
    return columns


def _select_label_column(table: DataTable, config: ExampleReadConfig, requirement: LabelRequirement) -> str | None:
    """Return the name of the label column, or None if there is none or labels are ignored."""
    if requirement == "ignored":
        return None
    primary_names = [normalize_name(config.label_key)] if config.label_key else _LABEL_COLUMNS
    candidates = [name for name in primary_names if name in table.column_names][:1]
    if not candidates and not config.label_key:
        candidates = [name for name in _FALLBACK_LABEL_COLUMNS if name in table.column_names]
    if len(candidates) > 1:
        raise UserError(
            f"{table.path}: both {candidates[0]!r} and {candidates[1]!r} could be the labels; set label_key"
        )
    if not candidates and requirement == "needed":
        expected = repr(config.label_key) if config.label_key else "of labels"
        raise _build_missing_column_error(table, f"{expected}; set label_key")
    return candidates[0] if candidates else None


def _parse_texts(row: dict[str, Any], columns: Sequence[str], location: str) -> tuple[str, ...]:
    """Return the stripped values of `columns`. Raise UserError if one is not a scalar, or if all are empty."""
    texts = []
    for column in columns:
        value = row.get(column)
        if value is None or isinstance(value, (list, dict, bytes)):
            raise UserError(f"{location}: the column {column!r} contains no text")
        texts.append(str(value).strip())
    if not any(texts):
        raise UserError(f"{location}: the text is empty; set bad_records=skip to drop such rows")
    return tuple(texts)


def _parse_label_cell(value: Any, class_names: Sequence[str] | None) -> str | None:
    """Return `value` as a non-empty string, or as the one of `class_names` that it indexes, or None if it is absent."""
    if value is None or isinstance(value, (list, dict)) or (isinstance(value, float) and math.isnan(value)):
        return None
    if class_names and 0 <= value < len(class_names):
        return class_names[value] or None
    return str(value).strip() or None
