"""`baseline rnn-classify`: a classifier on the max-pooled outputs of an RNN, for `classify` and the GLUE tasks."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.baselines.artifacts import PredictionRows, load_baseline_model
from lexkiln.baselines.batching import map_in_batches
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.layers.rnn import create_linear_layer
from lexkiln.baselines.text.classification.dataset import read_labeled_corpus
from lexkiln.baselines.text.classification.encoder import (
    RnnEncoderMetadata,
    RnnEncoderTask,
    RnnInputProcessor,
    RnnTextEncoder,
    WordLevelExample,
)
from lexkiln.baselines.text.config import RnnClassifierConfig
from lexkiln.baselines.text.corpus import SPECIAL_TOKENS, UNK_ID
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.baselines.training import BaselineJob, BaselineModel, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.data.labeled.config import COLUMN_KEYS, ExampleReadConfig
from lexkiln.data.labeled.prediction_inputs import read_classification_inputs
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.evaluation.classification import ClassificationEvaluator
from lexkiln.evaluation.sequence_outputs import TargetScaler, decode_sequence_logits
from lexkiln.evaluation.task_dataset import evaluate_dataset
from lexkiln.models.base import DEFAULT_INIT_STD
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)


class RnnClassifierMetadata(FrozenModel):
    """The stored settings from which the model is rebuilt and its inputs are encoded."""

    encoder: RnnEncoderMetadata
    words: WordTokenizerConfig
    seq_len: int
    labels: list[str]  # A regression has a single label.
    pairs: bool
    target_mean: float
    target_scale: float
    columns: dict[str, str]

    @property
    def target_scaler(self) -> TargetScaler:
        return TargetScaler(self.target_mean, self.target_scale)


class RnnClassifierPredictConfig(ExampleReadConfig, NeuralPredictConfig):
    """The settings of `predict` for this baseline."""


class RnnClassifier(BaselineModel):
    """An RNN encoder with max pooling over time and a linear head, for single texts or text pairs."""

    def __init__(self, metadata: RnnClassifierMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.encoder.model.cell, tp_group, dtype)
        self.encoder = RnnTextEncoder(metadata.encoder, dtype)
        hidden_size = self.encoder.output_size
        self.comparer = create_linear_layer(4 * hidden_size, hidden_size) if metadata.pairs else None
        self.head = ReplicatedLinear(hidden_size, len(metadata.labels), tp_group, DEFAULT_INIT_STD)

    def compute_logits(self, **inputs: Any) -> Tensor:
        """Return logits of shape [example_count, label_count]. The two texts of a pair are adjacent input rows."""
        pooled = self.encoder(**inputs).masked_fill(~inputs["attention_mask"][:, :, None], -torch.inf).max(1).values
        if self.comparer:
            first = pooled[::2]
            second = pooled[1::2]
            pair_features = torch.cat([first, second, (first - second).abs(), first * second], 1)  # as in InferSent
            pooled = self.comparer(pair_features).relu()
        return self.head(pooled).float()

    def forward(self, labels: Tensor, **inputs: Any) -> dict[str, Tensor]:
        """Return the summed cross-entropy, or for a regression the summed squared error of the standardized values."""
        logits = self.compute_logits(**inputs)
        if len(self.metadata.labels) > 1:
            return {"loss": F.cross_entropy(logits, labels, reduction="sum")}
        targets = self.metadata.target_scaler.standardize(labels).float()
        return {"loss": (logits[:, 0] - targets).square().sum()}

    def predict(self, processor: RnnInputProcessor, examples: Sequence[LabeledText]) -> tuple[PredictionRows, int]:
        """Return a prediction for each of `examples`, and the number of truncated examples."""
        metadata = self.metadata

        def predict_batch(batch: list[WordLevelExample]) -> PredictionRows:
            inputs = processor.encode_sentences([words for example in batch for words in example.sentences])
            logits = self.compute_logits(**processor.prepare_inputs(self.move_inputs_to_device(inputs)))
            return decode_sequence_logits(logits, metadata.labels, metadata.target_scaler)

        tokenized, truncated_count = _tokenize_examples(examples, metadata.words, metadata.seq_len)
        predictions = map_in_batches(list(map(WordLevelExample, tokenized)), len, predict_batch, self.device)
        return predictions, truncated_count


def _tokenize_examples(
    examples: Sequence[LabeledText], tokenizer: WordTokenizerConfig, seq_len: int
) -> tuple[list[list[list[str]]], int]:
    """Return the first `seq_len` words of each text of each example, and the number of truncated examples."""
    tokenized = [
        [tokenizer.tokenize(text) or [SPECIAL_TOKENS[UNK_ID]] for text in example.texts] for example in examples
    ]
    truncated_count = sum(max(map(len, sentences)) > seq_len for sentences in tokenized)
    if truncated_count:
        log.warning(f"{truncated_count:,} of {len(examples):,} examples are truncated to train.seq_len={seq_len} words")
    return [[words[:seq_len] for words in sentences] for sentences in tokenized], truncated_count


def plan(data: str | Path, run: RunDirectory, config: RnnClassifierConfig) -> BaselineJob[RnnClassifier]:
    """Read and tokenize the splits in `data`, and return the job that trains and scores the classifier."""
    task_name, dataset, labels, evaluator = read_labeled_corpus(data, config, run)
    word_examples = {}
    targets = {}
    truncated_counts = {}
    for split in ("dev", "train"):
        examples = dataset.splits[split]
        tokenized, truncated_counts[split] = _tokenize_examples(examples, config.words, config.train.seq_len)
        targets[split] = np.asarray(evaluator.encode_labels(examples))
        word_examples[split] = list(map(WordLevelExample, tokenized, targets[split][:, None], strict=True))
    train_sentences = [words for example in word_examples["train"] for words in example.sentences]
    processor = RnnInputProcessor.from_sentences(train_sentences, config)
    scaler = TargetScaler.from_targets(targets["train"])
    metadata = RnnClassifierMetadata(
        encoder=processor.metadata,
        words=config.words,
        seq_len=config.train.seq_len,
        labels=labels,
        pairs=len(dataset.splits["train"][0].texts) == 2,
        target_mean=scaler.mean,
        target_scale=scaler.scale,
        columns=config.model_dump(include=COLUMN_KEYS, exclude_none=True),
    )

    def evaluate_model(model: RnnClassifier) -> dict[str, Any]:
        def predict_split(split: str, examples: list[LabeledText]) -> PredictionRows:
            predictions, truncated_counts[split] = model.predict(processor, examples)
            return predictions

        result = evaluate_dataset(task_name, evaluator, predict_split, dataset, run.predictions_directory)
        return result | {"truncated": truncated_counts}

    task = RnnEncoderTask(word_examples["train"], word_examples["dev"], processor, config)
    return BaselineJob(
        config.resolve_train_steps(task.train_example_count),
        dataset.splits,
        f"{task_name} {dataset.fingerprint}",
        RnnClassifier,
        metadata,
        task,
        evaluate_model,
        processor.frozen_weights,
        dataset.overlap,
    )


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply the classifier stored in `run` to `inputs`, which are texts or files."""
    stored_metadata, weights = load_baseline_model(run)
    metadata = RnnClassifierMetadata(**stored_metadata)
    config = build_config(RnnClassifierPredictConfig, overrides, metadata.columns)
    drop_counts = Counter[str]()
    examples = read_classification_inputs(inputs, config, metadata.pairs, drop_counts)
    ClassificationEvaluator("classify", metadata.labels, metadata.pairs).validate_labels(examples)
    model = restore_baseline_model(RnnClassifier, metadata, weights, init_prediction_device(config))
    predictions, truncated_count = model.predict(RnnInputProcessor(metadata.encoder, weights), examples)
    rows = [example.input_fields | prediction for example, prediction in zip(examples, predictions, strict=True)]
    result = {"predictions": rows, "truncated": truncated_count}
    return result | {"dropped": dict(drop_counts)} if drop_counts else result
