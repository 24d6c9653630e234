"""Builds the task object for a stored model, and evaluates the model on a dataset's held-out splits."""

import logging
from pathlib import Path
from typing import Any

from lexkiln.config import build_config
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.ner import OUTSIDE_TAG
from lexkiln.evaluation.task_dataset import TaskDataset, evaluate_dataset
from lexkiln.evaluation.task_registry import TASK_SPECS
from lexkiln.finetune.config import TaskInferenceConfig, TaskMetadata, get_default_seq_len
from lexkiln.finetune.tasks.base import FinetuningTask, Prediction
from lexkiln.finetune.tasks.chat import ChatTask
from lexkiln.finetune.tasks.multiple_choice import MultipleChoiceTask
from lexkiln.finetune.tasks.parsing.task import DependencyParsingTask
from lexkiln.finetune.tasks.question_answering import QuestionAnsweringTask
from lexkiln.finetune.tasks.sequence_classification import SequenceClassificationTask
from lexkiln.finetune.tasks.token_classification import TokenClassificationTask
from lexkiln.models.base import TransformerModel
from lexkiln.models.config import TextModelConfig
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

log = logging.getLogger(__name__)
TASK_CLASSES_BY_HEAD: dict[str, type[FinetuningTask]] = {
    "sequence": SequenceClassificationTask,
    "span": QuestionAnsweringTask,
    "tokens": TokenClassificationTask,
    "parse": DependencyParsingTask,
    "choice": MultipleChoiceTask,
    "none": ChatTask,
}
_HEAD_DESCRIPTIONS = {
    "sequence": "sequence classification",
    "span": "question answering",
    "tokens": "token classification",
    "parse": "dependency parsing",
    "choice": "multiple-choice",
}


def load_finetuning_task(
    source: PretrainedModelSource, task_name: str | None, config: TaskInferenceConfig
) -> FinetuningTask:
    """Return the task `task_name` for the model in `source`, or if it is None, the task that the model was trained on.

    Keys that are set in `config` take precedence over the stored task metadata.
    """
    if config.task.model_labels:
        source = source.copy_with_labels(config.task.model_labels)
    model_config = source.config
    head_type = getattr(model_config, "task_head", "none")
    if task_name == "sft":
        source.require_lm_head("gpt", "the task sft")
    if task_name and head_type != TASK_SPECS[task_name].head_type:
        raise UserError(
            f"{source.source} has no {_HEAD_DESCRIPTIONS[TASK_SPECS[task_name].head_type]} head; "
            f"run `lexkiln finetune {task_name}` on it first"
        )
    assert isinstance(model_config, TextModelConfig)
    defaults = {
        "name": _infer_task_name(model_config, config),
        "seq_len": get_default_seq_len(model_config, head_type),
    }
    overrides = config.task.model_dump(exclude_unset=True)
    overrides |= {"name": task_name, "seq_len": config.train.seq_len, "encoding": config.encoding}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    metadata = build_config(TaskMetadata, base=defaults | source.task_metadata | overrides)
    return TASK_CLASSES_BY_HEAD[head_type](model_config, source.tokenizer, metadata)


def _infer_task_name(model_config: TextModelConfig, config: TaskInferenceConfig) -> str:
    """Return the task to assume for a model that has no stored task metadata."""
    task_names_by_head = {
        "sequence": "classify",
        "span": "squad" if config.task.no_answer_threshold is None else "squad2",
        "tokens": "ner" if OUTSIDE_TAG in model_config.labels else "pos",
        "parse": "parse",
        "choice": "jcommonsenseqa",
        "none": "sft",
    }
    return task_names_by_head[model_config.task_head]


def evaluate_task_model(
    task: FinetuningTask, model: TransformerModel, dataset: TaskDataset, mesh: Mesh, predictions_directory: Path | None
) -> dict[str, Any]:
    """Return the scores of `model` on `dataset`. Call it on every rank; rank 0 writes to `predictions_directory`."""
    truncated_counts = {}

    def predict_split(split: str, examples: list[Any]) -> list[Prediction]:
        predictions, truncated_counts[split] = task.predict(model, examples, mesh)
        warn_if_truncated(truncated_counts[split], len(examples), split, task)
        return predictions

    output_directory = predictions_directory if mesh.world_group.rank == 0 else None
    result = evaluate_dataset(task.metadata.name, task, predict_split, dataset, output_directory)
    return result | {"truncated": truncated_counts}


def warn_if_truncated(truncated_count: int, example_count: int, split: str, task: FinetuningTask) -> None:
    if truncated_count:
        log.warning(
            f"{truncated_count:,} of {example_count:,} {split} examples are {task.truncation_effect} to fit "
            f"train.seq_len={task.metadata.seq_len}"
        )
