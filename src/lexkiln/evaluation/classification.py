"""Text classification and regression for any model: infers and validates labels, and scores and formats predictions."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln.data.io.numerals import is_number
from lexkiln.data.labeled.glue import GLUE_TASKS
from lexkiln.data.labeled.labels import LabelEncoder, infer_class_names, normalize_label, parse_numeric_labels
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.classification import (
    compute_classification_metrics,
    compute_confusion_matrix,
    compute_per_class_f1,
    compute_regression_metrics,
    convert_confusion_matrix_to_dict,
)
from lexkiln.evaluation.task_dataset import format_abbreviated_list

log = logging.getLogger(__name__)
_MAX_CLASS_COUNT = 5000
_MAX_SINGLETON_CLASS_COUNT = 10
_MNLI_SUBMISSION_NAMES = {"test": "MNLI-m", "test_mismatched": "MNLI-mm", "test_diagnostic": "AX"}
_MAX_STSB_SCORE = 5


class ClassificationEvaluator:
    """Validates labels and scores predictions for `classify` or a GLUE task."""

    def __init__(
        self, task_name: str, labels: Sequence[str], has_text_pairs: bool | None, unknown_label_hint: str = ""
    ) -> None:
        """A single label in `labels` means regression. If `has_text_pairs` is None, the first example decides it."""
        self._task_name = task_name
        self._has_text_pairs = has_text_pairs
        self._label_encoder = LabelEncoder(labels, unknown_label_hint)
        self._glue_task = GLUE_TASKS.get(task_name)
        self._is_regression = len(labels) == 1

    def validate_labels(self, examples: Sequence[LabeledText]) -> bool:
        """Return whether all `examples` have labels. Raise UserError for an invalid label or number of texts."""
        text_count = len(examples[0].texts) if self._has_text_pairs is None else 1 + self._has_text_pairs
        for example in examples:
            if len(example.texts) != text_count:
                raise UserError(
                    f"{example.source_location}: the example has {len(example.texts)} text(s), but the model expects "
                    f"{text_count}; set text_key and pair_key"
                )
        return self.encode_labels(examples) is not None

    def encode_labels(self, examples: Sequence[LabeledText]) -> np.ndarray | None:
        """Return the class index or regression target of each example, or None if any example has no label."""
        labels = [(example.source_location, example.label) for example in examples if example.label is not None]
        if len(labels) < len(examples):
            return None
        if not self._is_regression:
            return np.array([self._label_encoder.get_index(label, location) for location, label in labels])
        targets = np.array(parse_numeric_labels(labels))
        is_out_of_range = (targets < 0) | (targets > _MAX_STSB_SCORE)
        if self._glue_task and is_out_of_range.any():
            location, label = labels[is_out_of_range.argmax()]
            raise UserError(f"{location}: the score {label} is not between 0 and {_MAX_STSB_SCORE}")
        return targets

    def score_predictions(
        self, examples: Sequence[LabeledText], predictions: Sequence[dict[str, Any]]
    ) -> dict[str, Any]:
        """Return `metrics`, and for classes the `confusion` matrix. A GLUE task gets only its official metrics."""
        targets = self.encode_labels(examples)
        assert targets is not None
        details = {}
        if self._is_regression:
            metrics = compute_regression_metrics(targets, np.array([row["value"] for row in predictions]))
        else:
            encoder = self._label_encoder
            predicted = np.array([encoder.get_index(row["label"], "") for row in predictions])
            confusion = compute_confusion_matrix(targets, predicted, len(encoder.names))
            details["confusion"] = convert_confusion_matrix_to_dict(confusion, encoder.names)
            metrics = compute_classification_metrics(confusion)
            if self._glue_task:
                positive_index = encoder.get_index(self._glue_task.labels[1], "")
                metrics["f1"] = float(compute_per_class_f1(confusion)[positive_index])
        if self._glue_task:
            metrics = {name: metrics[name] for name in self._glue_task.metrics}
        return {"metrics": metrics} | details

    def format_predictions(
        self, split: str, examples: Sequence[LabeledText], predictions: Sequence[dict[str, Any]]
    ) -> tuple[Path, str]:
        """Return the name and content of a predictions file: JSONL, or a submission TSV for a GLUE test split."""
        if self._glue_task and split.startswith("test"):
            name = _MNLI_SUBMISSION_NAMES[split] if self._task_name == "mnli" else self._glue_task.name
            lines = (f"{index}\t{self._format_glue_prediction(row)}\n" for index, row in enumerate(predictions))
            return Path(f"{name}.tsv"), "index\tprediction\n" + "".join(lines)
        rows = (
            {"texts": example.texts, "true": example.label} | prediction
            for example, prediction in zip(examples, predictions, strict=True)
        )
        return Path(f"{split}.jsonl"), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def _format_glue_prediction(self, prediction: dict[str, Any]) -> str:
        assert self._glue_task
        if self._is_regression:
            return f"{min(max(prediction['value'], 0), _MAX_STSB_SCORE):.3f}"
        label = prediction["label"]
        return label if self._glue_task.submits_label_names else str(self._glue_task.labels.index(label))


def infer_class_labels(task_name: str, label_splits: Mapping[str, list[LabeledText]], kind: str) -> list[str]:
    """Return the class names in `TaskDataset.label_splits`, or an empty list for a regression.

    `kind` is the value of task.kind.
    """
    if task_name in GLUE_TASKS:
        return list(GLUE_TASKS[task_name].labels)
    labels = [example.label or "" for examples in label_splits.values() for example in examples]
    if kind == "regression" or (kind == "auto" and _has_fractional_labels(labels)):
        log.info("The labels are numbers, so the task is a regression; set task.kind=classes to treat them as classes")
        return []
    class_names = infer_class_names(labels)
    source = f"the training data (starting at {label_splits['train'][0].source_location})"
    if not 2 <= len(class_names) <= _MAX_CLASS_COUNT:
        raise UserError(
            f"{source} has {len(class_names):,} different label(s), but a classifier requires 2 to "
            f"{_MAX_CLASS_COUNT:,}; set label_key, or task.kind=regression"
        )
    label_counts = Counter(map(normalize_label, labels))
    singletons = [name for name in class_names if label_counts[normalize_label(name)] == 1]
    if kind == "auto" and len(singletons) > max(len(labels) / 2, _MAX_SINGLETON_CLASS_COUNT):
        raise UserError(
            f"most labels in {source} occur once, such as {singletons[0][:40]!r}; set label_key, or task.kind"
        )
    if singletons:
        log.warning(f"These classes have one example each, and may be typos: {format_abbreviated_list(singletons, 10)}")
    log.info(f"{len(class_names)} classes: {format_abbreviated_list(class_names, 20)}")
    return class_names


def _has_fractional_labels(labels: Sequence[str]) -> bool:
    """Return True if more than half of `labels` are numbers, and not all of those are integers."""
    numbers = [normalize_label(label) for label in labels if is_number(label)]
    return 2 * len(numbers) > len(labels) and not all(re.fullmatch(r"[-+−]?\d+", number) for number in numbers)
