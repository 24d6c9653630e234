"""Loads and evaluates the splits of a task. This module does not import torch, so data errors are reported quickly."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from lexkiln import storage
from lexkiln.data.io.remote import DATASETS_PREFIX
from lexkiln.data.labeled.config import ExampleReadConfig, LabelRequirement
from lexkiln.data.labeled.conllu import ConlluSentence, read_conllu_sentences
from lexkiln.data.labeled.conversations import Conversation, read_conversations
from lexkiln.data.labeled.glue import BENCHMARK_SUITES, GLUE_TASKS
from lexkiln.data.labeled.multiple_choice import MultipleChoiceExample, read_multiple_choice_examples
from lexkiln.data.labeled.overlap import Overlap, add_overlap, remove_overlap
from lexkiln.data.labeled.splits import find_split_files, split_holdout, write_predictions
from lexkiln.data.labeled.squad import SquadExample, read_squad_examples
from lexkiln.data.labeled.text_classification import LabeledText, read_labeled_texts
from lexkiln.data.labeled.token_classification import TaggedSentence, read_tagged_sentences
from lexkiln.errors import UserError
from lexkiln.evaluation.fingerprint import compute_splits_fingerprint
from lexkiln.evaluation.metrics.ner import extract_entities
from lexkiln.evaluation.task_registry import TASK_SPECS
from lexkiln.text_utils import normalize_name
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)
THRESHOLD_SPLIT = "threshold"
_THRESHOLD_SPLIT_FRACTION = 0.1
_MAX_THRESHOLD_SPLIT_SIZE = 2000
_SQUAD_VERSION_PATTERNS = {"squad": r"v1\.", "squad2": r"v2\."}
_SQUAD_FILE_NAME = re.compile(r"(train|dev)-v(1\.1|2\.0)\b", re.IGNORECASE)
_SQUAD_DATASET_NAME = re.compile(r"(rajpurkar/)?squad(_v2)?([:@].*)?")


@dataclass(frozen=True)
class TaskDataset:
    """The examples of a task by split, with the files that they were read from."""

    splits: dict[str, list[Any]]
    drop_counts: Counter[str]
    files_by_split: dict[str, list[Path]]  # A split that was held out of train has no entry.
    evaluation_split: str  # the split for which the result's `metrics` are computed
    is_benchmark: bool = False  # whether these are a named benchmark's official splits
    overlap: Overlap = field(default_factory=dict)
    dropped_examples: tuple[Any, ...] = ()  # removed from train, because their inputs are in a scored split

    @property
    def label_splits(self) -> dict[str, list[Any]]:
        """The examples that define the label set, by split: all that were read from the training files.

        A held-out dev split, or the dropped examples, may contain the only example of a label. A separate dev file
        defines no labels, so an unknown label in it is an error.
        """
        is_dev_from_train = set(self.files_by_split.get("dev", ())) <= set(self.files_by_split["train"])
        return {
            "train": self.splits["train"],
            "dev": self.splits["dev"] if is_dev_from_train else [],
            "dropped": list(self.dropped_examples),
        }

    def compute_checksums(self, split: str) -> list[str]:
        """Return the checksum of each file of `split`."""
        return list(map(storage.compute_file_checksum, self.files_by_split[split]))

    @cached_property
    def fingerprint(self) -> str:
        return compute_splits_fingerprint(self.splits)


def read_task_examples(
    task_name: str, path: Path, config: ExampleReadConfig, drop_counts: Counter[str], labels: LabelRequirement
) -> list[Any]:
    """Read the examples in `path` with the reader for `task_name`, and count skipped records in `drop_counts`."""
    head_type = TASK_SPECS[task_name].head_type
    requires_labels = labels == "needed"
    if head_type == "sequence":
        return read_labeled_texts(path, config, drop_counts, labels, GLUE_TASKS.get(task_name))
    if head_type == "none":
        return read_conversations(path, config, drop_counts)
    if head_type == "choice":
        return read_multiple_choice_examples(path, config, drop_counts, labels)
    if head_type == "parse":
        parsed_sentences = read_conllu_sentences(path, config, drop_counts)
        if requires_labels:
            _require_heads(parsed_sentences)
        return parsed_sentences
    if head_type == "tokens":
        tagged_sentences = read_tagged_sentences(path, config, drop_counts, task_name)
        if requires_labels:
            _require_tags(task_name, path, tagged_sentences)
        return tagged_sentences
    questions = read_squad_examples(path, config, drop_counts, requires_labels)
    if requires_labels and task_name != "squad2":
        _require_answers(questions)
    return questions


def _require_heads(sentences: Sequence[ConlluSentence]) -> None:
    for sentence in sentences:
        if not sentence.words:
            raise UserError(f"{sentence.source_location}: this sentence has no heads; fill in the HEAD column")


def _require_tags(task_name: str, path: Path, sentences: Sequence[TaggedSentence]) -> None:
    for sentence in sentences:
        if sentence.tags is None:
            raise UserError(
                f"{sentence.source_locations[0]}: there is no column of tags; separate the columns with tabs or spaces"
            )
    if task_name == "ner" and sentences and not any(extract_entities(sentence.tags or ()) for sentence in sentences):
        raise UserError(f"{path} marks no entity; in a CoNLL-U file, entities are read from NE= in the MISC column")


def _require_answers(questions: Sequence[SquadExample]) -> None:
    for question in questions:
        if not question.answer_spans:
            raise UserError(
                f"{question.source_location}: the question has no answer; use the task squad2, which allows that"
            )


def load_training_dataset(
    task_name: str, data: str | Path, config: ExampleReadConfig, dev_fraction: float
) -> TaskDataset:
    """Read all splits in `data`, and hold out `dev_fraction` of train if there is no dev split.

    Pass the result to `remove_train_overlap` before training on it.
    """
    files_by_split = _find_task_files(task_name, data, config, "train")
    dataset = _read_dataset(task_name, files_by_split, config, "dev")
    splits = dataset.splits
    if "dev" not in splits:
        splits["train"], splits["dev"] = _split_examples(splits["train"], dev_fraction, data)
        log.info(f"There is no dev split, so {len(splits['dev']):,} training examples are held out as one")
    return replace(dataset, is_benchmark=_is_benchmark(task_name, data, files_by_split))


def load_evaluation_dataset(task_name: str, data: str | Path, config: ExampleReadConfig, split: str) -> TaskDataset:
    """Read only `split` from `data`, together with its mismatched counterpart for MNLI."""
    files_by_split = _find_task_files(task_name, data, config, split)
    selected_files = {name: paths for name, paths in files_by_split.items() if name in (split, f"{split}_mismatched")}
    return _read_dataset(task_name, selected_files, config, split)


def _find_task_files(
    task_name: str, data: str | Path, config: ExampleReadConfig, required_split: str
) -> dict[str, list[Path]]:
    files_by_split = find_split_files(data, config, required_split, task_name, _SQUAD_VERSION_PATTERNS.get(task_name))
    if required_split not in files_by_split:
        raise UserError(
            f"{data} has no file with `{required_split}` in its name; "
            f"pass the file as --data, or set {required_split}_file"
        )
    return files_by_split


def _read_dataset(
    task_name: str, files_by_split: dict[str, list[Path]], config: ExampleReadConfig, evaluation_split: str
) -> TaskDataset:
    splits = {}
    drop_counts = Counter[str]()
    for split in sorted(files_by_split, key=lambda name: (name != "train", name)):
        paths = files_by_split[split]
        labels: LabelRequirement = "needed" if split.startswith(("train", evaluation_split)) else "optional"
        examples = [
            example for path in paths for example in read_task_examples(task_name, path, config, drop_counts, labels)
        ]
        if not examples:
            raise UserError(f"{paths[0]} contains no examples, so the {split} split is empty")
        log.info(f"{split}: {len(examples):,} examples from {format_abbreviated_list(paths, 4)}")
        splits[split] = examples
    return TaskDataset(splits, drop_counts, files_by_split, evaluation_split)


def format_abbreviated_list(items: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` of `items` for a log message, with an ellipsis if there are more."""
    text = ", ".join(map(str, items[:max_count]))
    return f"{text}, ..." if len(items) > max_count else text


def _is_benchmark(task_name: str, data: str | Path, files_by_split: dict[str, list[Path]]) -> bool:
    """Return True for a named benchmark's official splits.

    `squad` and `squad2` are also the tasks for users' own questions, so the data must have SQuAD's name too.
    """
    if "dev" not in files_by_split:
        return False
    if task_name not in _SQUAD_VERSION_PATTERNS:
        return any(task_name in suite for suite in BENCHMARK_SUITES.values())
    if str(data).startswith(DATASETS_PREFIX):
        return bool(_SQUAD_DATASET_NAME.fullmatch(str(data).removeprefix(DATASETS_PREFIX)))
    return all(_SQUAD_FILE_NAME.match(path.name) for path in files_by_split["train"] + files_by_split["dev"])


def remove_train_overlap(dataset: TaskDataset, config: ExampleReadConfig, run: RunDirectory) -> TaskDataset:
    """Return the dataset that `run` trains on: without the training examples whose input is in a scored split.

    A benchmark's official splits are not changed, so that its scores are comparable with published ones.
    """
    splits = dict(dataset.splits)
    drop_counts = dataset.drop_counts.copy()
    overlap = remove_overlap(
        splits,
        config,
        drop_counts,
        _normalize_input,
        keep_overlap=dataset.is_benchmark or run.keeps_overlap,
        unscored_splits=[split for split, examples in splits.items() if not any(map(_has_label, examples))],
    )
    retained_ids = set(map(id, splits["train"]))
    dropped_examples = tuple(example for example in dataset.splits["train"] if id(example) not in retained_ids)
    return replace(dataset, splits=splits, drop_counts=drop_counts, overlap=overlap, dropped_examples=dropped_examples)


def _normalize_input(example: Any) -> Hashable:
    """Return the model's input in `example`, normalized for letter case, character width and spacing."""
    match example:
        case LabeledText():
            return tuple(map(normalize_name, example.texts))
        case SquadExample():
            return normalize_name(example.question), normalize_name(example.context)
        case _:
            return normalize_name(example.content)


def _has_label(example: Any) -> bool:
    match example:
        case LabeledText():
            return example.label is not None
        case SquadExample():
            return example.answer_spans is not None
        case TaggedSentence():
            return example.tags is not None
        case MultipleChoiceExample():
            return example.answer_index is not None
        case Conversation():
            return True
        case _:
            return bool(example.words)


def hold_out_threshold_split(dataset: TaskDataset) -> TaskDataset:
    """Return `dataset` with some training questions moved to the split that tunes the no-answer threshold."""
    questions = dataset.splits["train"]
    if all(question.answer_spans for question in questions):
        log.warning("Every training question has an answer, so the model will not learn to predict no answer")
    fraction = min(_THRESHOLD_SPLIT_FRACTION, _MAX_THRESHOLD_SPLIT_SIZE / len(questions))
    train, held_out = _split_examples(questions, fraction, dataset.files_by_split["train"][0])
    log.info(f"{len(held_out):,} training questions are held out to tune the no-answer threshold")
    return replace(dataset, splits=dataset.splits | {"train": train, THRESHOLD_SPLIT: held_out})


def _split_examples(examples: list[Any], holdout_fraction: float, data: str | Path) -> tuple[list[Any], list[Any]]:
    """Return the remaining and the held-out examples. Examples with equal content stay in the same part."""
    remaining, held_out = split_holdout(examples, holdout_fraction, lambda example: example.content)
    if not held_out:
        raise UserError(f"{data} must contain two or more different examples, so that some can be held out")
    return remaining, held_out


class Evaluator(Protocol):
    """Scores and formats the predictions of one task, for a fine-tuned model or a baseline."""

    def validate_labels(self, examples: Sequence[Any]) -> bool: ...

    def score_predictions(self, examples: Sequence[Any], predictions: Sequence[Any]) -> dict[str, Any]: ...

    def format_predictions(
        self, split: str, examples: Sequence[Any], predictions: Sequence[Any]
    ) -> tuple[Path, str]: ...


def evaluate_dataset(
    task_name: str,
    evaluator: Evaluator,
    predict_split: Callable[[str, list[Any]], list[dict[str, Any]]],
    dataset: TaskDataset,
    predictions_directory: Path | None,
) -> dict[str, Any]:
    """Predict and score the evaluation split and the test splits of `dataset`, and return the command's result.

    `metrics` are those of the evaluation split; a labeled test split is reported under its name. The predictions of
    each split are written to `predictions_directory`, unless it is None.
    """
    result: dict[str, Any] = {"task": task_name, "examples": 0, "metrics": {}}
    for split, examples in sorted(dataset.splits.items()):
        if not split.startswith((dataset.evaluation_split, "test")):
            continue
        has_labels = evaluator.validate_labels(examples)
        predictions = predict_split(split, examples)
        scores = evaluator.score_predictions(examples, predictions) if has_labels else {}
        if split == dataset.evaluation_split:
            result |= {"examples": len(examples)} | scores
        elif split == f"{dataset.evaluation_split}_mismatched":
            result["examples"] += len(examples)
            result["metrics"] |= {f"{name}_mismatched": value for name, value in scores["metrics"].items()}
        elif has_labels:
            result[split] = {"examples": len(examples), "metrics": scores["metrics"]}
        if predictions_directory:
            file_name, content = evaluator.format_predictions(split, examples, predictions)
            write_predictions(predictions_directory / file_name, content)
    return add_overlap(result | {"dropped": dict(dataset.drop_counts)}, dataset.overlap)
