"""Builds pre-training rows as transformers' users do, and evaluates its models on lexkiln's validation examples.

The rows are built before the run, so Trainer's time excludes reading, masking and augmentation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from lexkiln.data.sampling import compute_evenly_spaced_indices
from lexkiln.pretrain.job import PretrainingJob
from lexkiln.pretrain.worker import build_pretraining_task
from lexkiln.training.task import Batch

Row = dict[str, torch.Tensor]
VALIDATION_BATCH_SIZE = 16


def iter_validation_batches(job: PretrainingJob) -> Iterator[Batch]:
    """Return the batches of the examples that lexkiln validates `job` on."""
    task = build_pretraining_task(job, job.recipe)
    indices = compute_evenly_spaced_indices(task.validation_example_count, job.recipe.train.val_examples)
    batch_starts = range(VALIDATION_BATCH_SIZE, len(indices), VALIDATION_BATCH_SIZE)
    return map(task.build_validation_batch, np.split(indices, batch_starts))


class Objective(ABC):
    """The transformers model class, training rows and validation error of one pre-training objective."""

    model_class: ClassVar[Any]
    config_overrides: ClassVar[dict[str, Any]] = {}

    def __init__(self, job: PretrainingJob) -> None:
        self.job = job
        self.seq_len = job.recipe.train.seq_len
        self.row_count = job.recipe.train.steps * job.recipe.train.global_batch

    @abstractmethod
    def build_rows(self) -> list[Row]:
        """Return the `row_count` rows of Trainer's training dataset."""

    @abstractmethod
    def compute_error(self, model: Any) -> float:
        """Return the validation loss of the transformers `model`, or its error rate if it is a classifier."""

    def iter_token_windows(self, length: int) -> Iterator[torch.Tensor]:
        """Return `row_count` shuffled windows of shape [length] from the concatenated documents, without padding."""
        stream = self.job.data.first_dataset.open_split("train")
        window_indices = np.random.default_rng(0).permutation(stream.element_count // length)
        starts = np.resize(window_indices, self.row_count) * length
        return (torch.from_numpy(stream.read_window(start, length)[0]) for start in starts.tolist())


class CausalLMObjective(Objective):
    model_class = transformers.AutoModelForCausalLM
    config_overrides: ClassVar = {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}

    def build_rows(self) -> list[Row]:
        return [{"input_ids": input_ids, "labels": input_ids} for input_ids in self.iter_token_windows(self.seq_len)]

    def compute_error(self, model: Any) -> float:
        loss_sum = 0.0
        token_count = 0.0
        for batch in iter_validation_batches(self.job):
            lengths = batch.inputs["packing"].lengths
            sequences = batch.inputs["input_ids"].to(model.device).split(lengths)
            sequence_labels = batch.inputs["labels"].to(model.device).split(lengths)
            for input_ids, labels in zip(sequences, sequence_labels, strict=True):
                loss_sum += F.cross_entropy(model(input_ids[None]).logits[0].float(), labels, reduction="sum").item()
            token_count += batch.counts["loss"]
        return loss_sum / token_count


class MaskedLMObjective(Objective):
    model_class = transformers.AutoModelForMaskedLM

    def build_rows(self) -> list[Row]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.job.data.first_dataset.directory / "tokenizer")
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=self.job.recipe.objective.mask_rate
        )
        windows = self.iter_token_windows(self.seq_len - 2)  # leaves two positions for [CLS] and [SEP]
        batch = collator([[tokenizer.cls_token_id, *window.tolist(), tokenizer.sep_token_id] for window in windows])
        return [
            {"input_ids": input_ids, "labels": labels}
            for input_ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
        ]

    def compute_error(self, model: Any) -> float:
        loss_sum = 0.0
        masked_count = 0
        for batch in iter_validation_batches(self.job):
            packing = batch.inputs["packing"]
            sequences = packing.pad_tokens(batch.inputs["input_ids"].to(model.device)).split(packing.lengths)
            masked_positions = batch.inputs["output_indices"].to(model.device)
            labels = batch.inputs["labels"].to(model.device)
            logits = torch.cat([model(input_ids[None]).logits[0] for input_ids in sequences])
            loss_sum += F.cross_entropy(logits[masked_positions].float(), labels, reduction="sum").item()
            masked_count += len(labels)
        return loss_sum / masked_count


class ImageClassificationObjective(Objective):
    model_class = transformers.AutoModelForImageClassification

    def build_rows(self) -> list[Row]:
        batch = build_pretraining_task(self.job, self.job.recipe).build_train_batch(np.arange(self.row_count))
        images, labels = convert_image_batch(batch)
        return [{"pixel_values": image, "labels": label} for image, label in zip(images, labels, strict=True)]

    def compute_error(self, model: Any) -> float:
        batches = map(convert_image_batch, iter_validation_batches(self.job))
        is_incorrect = [model(images.to(model.device)).logits.argmax(1).cpu() != labels for images, labels in batches]
        return torch.cat(is_incorrect).float().mean().item()


def convert_image_batch(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pixels in [-1, 1], of shape [batch_size, channels, height, width], and the [batch_size] labels."""
    return batch.inputs["pixels"].permute(0, 3, 1, 2) / 127.5 - 1, batch.inputs["labels"][:, 0]


OBJECTIVES: dict[str, type[Objective]] = {
    "gpt": CausalLMObjective,
    "bert": MaskedLMObjective,
    "vit": ImageClassificationObjective,
}
