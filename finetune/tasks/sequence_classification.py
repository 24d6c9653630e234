"""Classification and regression of texts and text pairs: the GLUE tasks, JNLI, JSTS and `classify`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lexkiln.data.labeled.glue import GLUE_TASKS
from lexkiln.data.labeled.labels import normalize_label, parse_numeric_labels
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.evaluation.classification import ClassificationEvaluator, infer_class_labels
from lexkiln.evaluation.sequence_outputs import TargetScaler, decode_sequence_logits
from lexkiln.finetune.config import TaskMetadata, TaskTrainingOptions
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask, Prediction
from lexkiln.models.config import TextModelConfig
from lexkiln.models.task_heads import TaskHeadModel

log = logging.getLogger(__name__)
_UNKNOWN_LABEL_HINT = (
    ". If the data has other names for the model's classes, list them in the model's order: task.model_labels=a,b"
)


class SequenceClassificationTask(ClassificationEvaluator, FinetuningTask):
    """Predicts one class, or one number, for each text or text pair."""

    def __init__(self, config: TextModelConfig, tokenizer: Tokenizer, metadata: TaskMetadata) -> None:
        FinetuningTask.__init__(self, config, tokenizer, metadata)
        labels = _map_model_labels(metadata.name, config.labels, is_user_named=bool(metadata.model_labels))
        ClassificationEvaluator.__init__(self, metadata.name, labels, metadata.pairs, _UNKNOWN_LABEL_HINT)
        self._target_scaler = TargetScaler(metadata.target_mean, metadata.target_scale)
        if self._glue_task:
            expected_count = max(len(self._glue_task.labels), 1)
            if len(config.labels) != expected_count:
                raise UserError(
                    f"the model has {len(config.labels)} output(s), but {self._glue_task.name} requires "
                    f"{expected_count}; run `lexkiln finetune {metadata.name}` on it first"
                )

    @staticmethod
    def infer_head_config(
        task_name: str, splits: Mapping[str, list[Any]], model_config: TextModelConfig, options: TaskTrainingOptions
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        train = splits["train"]
        labels = infer_class_labels(task_name, splits, options.kind)
        metadata: dict[str, Any] = {"pairs": len(train[0].texts) == 2}
        has_same_labels = set(map(normalize_label, model_config.labels)) == set(map(normalize_label, labels))
        if labels and model_config.task_head == "sequence" and has_same_labels:
            labels = list(model_config.labels)  # The existing head is reused, so its class order must be kept.
        if not labels and task_name not in GLUE_TASKS:
            targets = np.array(parse_numeric_labels([(example.source_location, example.label) for example in train]))
            # An export folds the mean into the head's bias, and a GPT's head has no bias.
            scaler = TargetScaler.from_targets(targets, center=model_config.architecture.model_class != "gpt")
            metadata |= {"target_mean": scaler.mean, "target_scale": scaler.scale}
        return {"labels": labels or ["score"]}, metadata

    def encode_examples(self, examples: Sequence[LabeledText]) -> list[EncodedExample]:
        encoded_examples = super().encode_examples(examples)
        targets = self.encode_labels(examples) if examples else None
        if targets is not None:
            if self._is_regression:
                targets = self._target_scaler.standardize(targets).astype(np.float32)
            for encoded, target in zip(encoded_examples, targets[:, None], strict=True):
                encoded.targets["labels"] = target
        return encoded_examples

    def _iter_encoded_examples(self, examples: Sequence[LabeledText]) -> Iterator[EncodedExample]:
        tokenized_texts = iter(self.tokenize_texts([text for example in examples for text in example.texts]))
        for example in examples:
            texts = [next(tokenized_texts) for _ in example.texts]
            truncated_texts = truncate_longest_first(texts, self.get_max_text_length(len(texts)))
            input_ids, token_type_ids = self.input_templates[len(texts)](*truncated_texts)
            if not len(input_ids):
                raise UserError(f"{example.source_location}: the text is empty")
            pooled_indices = get_pooled_indices(self.config, len(input_ids))
            is_truncated = sum(map(len, truncated_texts)) < sum(map(len, texts))
            yield EncodedExample(
                [(input_ids, token_type_ids)], pooled_indices, len(pooled_indices), is_truncated=is_truncated
            )

    def _decode_predictions(
        self, model: TaskHeadModel, hidden_states: Tensor, batch: Sequence[EncodedExample], examples: Sequence[Any]
    ) -> list[Prediction]:
        logits = model.compute_logits(hidden_states, [encoded.output_size for encoded in batch])
        return decode_sequence_logits(logits, self._label_encoder.names, self._target_scaler)


def get_pooled_indices(config: TextModelConfig, sequence_length: int) -> np.ndarray:
    """Return the indices of the tokens whose hidden states the head averages."""
    if config.architecture.model_class == "gpt":
        return np.array([sequence_length - 1])  # With causal attention, only the last token attends to all tokens.
    return np.arange(sequence_length if getattr(config, "pooling", None) == "mean" else 1)


def truncate_longest_first(texts: list[np.ndarray], max_length: int) -> list[np.ndarray]:
    """Truncate one or two token arrays to `max_length` tokens in total, removing tokens from the longer one first."""
    if len(texts) == 1:
        return [texts[0][:max_length]]
    first, second = texts
    shorter_length = min(len(first), len(second), max_length // 2)
    longer_length = max_length - shorter_length
    if len(first) > len(second):
        return [first[:longer_length], second[:shorter_length]]
    return [first[:shorter_length], second[:longer_length]]


def _map_model_labels(task_name: str, model_labels: Sequence[str], is_user_named: bool) -> list[str]:
    """Return the task's name for each of `model_labels`. `is_user_named` is True if task.model_labels was set."""
    names = [re.sub(r"^LABEL_(?=\d+$)", "", label) for label in model_labels]
    if task_name not in GLUE_TASKS or len(GLUE_TASKS[task_name].labels) != len(names):
        return names
    glue_labels = GLUE_TASKS[task_name].labels
    labels_by_number = {str(index): label for index, label in enumerate(glue_labels)}
    if not is_user_named and names == list(labels_by_number):
        log.info(f"The model's classes have no names; GLUE's order is {', '.join(glue_labels)}")
        if task_name in ("mnli", "jnli"):
            # Published models agree on the order of two classes, but use three different orders for three.
            labels_by_number = {}
    names = [labels_by_number.get(name, name) for name in map(normalize_label, names)]
    if sorted(names) != sorted(glue_labels):
        raise UserError(
            f"the model's class names ({', '.join(model_labels)}) do not match those of {GLUE_TASKS[task_name].name}; "
            f"list these in the model's order: task.model_labels={','.join(glue_labels)}"
        )
    return names
