"""Loading of the labeled texts of `classify` or of a GLUE task for a baseline."""

import re
from pathlib import Path

from lexkiln.baselines.text.config import LabeledTextConfig
from lexkiln.data.labeled.glue import BENCHMARK_SUITES
from lexkiln.errors import UserError
from lexkiln.evaluation.classification import ClassificationEvaluator, infer_class_labels
from lexkiln.evaluation.task_dataset import TaskDataset, load_training_dataset, remove_train_overlap
from lexkiln.evaluation.task_registry import TASK_SPECS, resolve_task_name
from lexkiln.training.run_directory import RunDirectory


def read_labeled_corpus(
    data: str | Path, config: LabeledTextConfig, run: RunDirectory
) -> tuple[str, TaskDataset, list[str], ClassificationEvaluator]:
    """Return the task name, the dataset, the label names and the evaluator. A regression has a single label name."""
    task_name = resolve_task_name(config.task.name, []) if config.task.name else _infer_task_name(data)
    if TASK_SPECS[task_name].head_type != "sequence":
        raise UserError(f"task.name={task_name} is not supported by {config.baseline}; use classify or a GLUE task")
    dataset = load_training_dataset(task_name, data, config, config.task.dev_fraction)
    dataset = remove_train_overlap(dataset, config, run)
    labels = infer_class_labels(task_name, dataset.label_splits, config.task.kind) or ["score"]
    has_text_pairs = len(dataset.splits["train"][0].texts) == 2
    evaluator = ClassificationEvaluator(task_name, labels, has_text_pairs)
    for examples in dataset.splits.values():
        evaluator.validate_labels(examples)
    return task_name, dataset, labels, evaluator


def _infer_task_name(data: str | Path) -> str:
    """Return the GLUE task that `data` names, as `glue/SST-2` and `datasets:nyu-mll/glue:sst2` do, or "classify"."""
    name = re.sub(".*:|[-_]", "", Path(data).expanduser().resolve().name.lower())
    return name if name in BENCHMARK_SUITES["glue"] else "classify"
