"""`baseline rnn-tag`: an RNN that labels each word with its part of speech or its entity tag."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.baselines.artifacts import PredictionRows, load_baseline_model
from lexkiln.baselines.batching import map_in_batches
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.text.classification.encoder import (
    RnnEncoderMetadata,
    RnnEncoderTask,
    RnnInputProcessor,
    RnnTextEncoder,
    WordLevelExample,
)
from lexkiln.baselines.text.config import RnnTaggerConfig
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.baselines.training import BaselineJob, BaselineModel, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.data.io.files import get_content_suffix
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.splits import find_split_files
from lexkiln.data.labeled.token_classification import TaggedSentence, read_tagged_sentences
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.evaluation.tagging import TaggingEvaluator, compute_max_unspaced_word_length, infer_tag_labels
from lexkiln.evaluation.tagging_inputs import format_tagging_results, read_tagging_inputs
from lexkiln.evaluation.task_dataset import evaluate_dataset, load_training_dataset, remove_train_overlap
from lexkiln.models.base import DEFAULT_INIT_STD
from lexkiln.training.run_directory import RunDirectory

_CASED_TOKENIZER = WordTokenizerConfig(lowercase=False)
_ENTITY_PREFIX_PATTERN = re.compile("[BISU]-", re.IGNORECASE)


class RnnTaggerMetadata(FrozenModel):
    """What is stored with the weights of an `RnnTagger`."""

    encoder: RnnEncoderMetadata
    task: str
    labels: list[str]
    longest_unspaced_word: int
    text_key: str | None


class _PredictConfig(ExampleReadConfig, NeuralPredictConfig):
    pass


class RnnTagger(BaselineModel):
    """An `RnnTextEncoder` with a linear classifier at each word."""

    def __init__(self, metadata: RnnTaggerMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.encoder.model.cell, tp_group, dtype)
        self.encoder = RnnTextEncoder(metadata.encoder, dtype)
        self.head = ReplicatedLinear(self.encoder.output_size, len(metadata.labels), tp_group, DEFAULT_INIT_STD)

    def compute_logits(self, **inputs: Any) -> Tensor:
        """Return the logits [word_count, label_count] of the non-padding words in the encoder's `inputs`."""
        return self.head(self.encoder(**inputs)).float()[inputs["attention_mask"]]

    def forward(self, labels: Tensor, **inputs: Any) -> dict[str, Tensor]:
        """Return the summed cross-entropy of `labels` [word_count]."""
        return {"loss": F.cross_entropy(self.compute_logits(**inputs), labels, reduction="sum")}

    def predict(self, processor: RnnInputProcessor, examples: Sequence[TaggedSentence]) -> PredictionRows:
        """Return a row with the most probable tag of each word, for each of `examples`."""

        def predict_batch(sentences: list[list[str]]) -> PredictionRows:
            inputs = processor.prepare_inputs(self.move_inputs_to_device(processor.encode_sentences(sentences)))
            label_ids = self.compute_logits(**inputs).argmax(1).cpu()
            return [
                {"tags": [self.metadata.labels[label_id] for label_id in sentence_label_ids.tolist()]}
                for sentence_label_ids in label_ids.split([len(words) for words in sentences])
            ]

        return map_in_batches([_normalize_words(example) for example in examples], len, predict_batch, self.device)


def _normalize_words(sentence: TaggedSentence) -> list[str]:
    return [_CASED_TOKENIZER.normalize(word) for word in sentence.words]


def _infer_task_name(data: str | Path, config: RnnTaggerConfig) -> str:
    """Return "ner" if the first training file has tags with entity prefixes such as `B-`, and otherwise "pos".

    A CoNLL-U file always gives "pos". It can have entity tags too, but it is mostly used for parts of speech.
    """
    train_files = find_split_files(data, config, "train").get("train", [])
    if not train_files or get_content_suffix(train_files[0]) == ".conllu":
        return "pos"
    sentences = read_tagged_sentences(train_files[0], config, Counter(), "ner")
    tags = (tag for sentence in sentences for tag in sentence.tags or ())
    return "ner" if any(map(_ENTITY_PREFIX_PATTERN.match, tags)) else "pos"


def plan(data: str | Path, run: RunDirectory, config: RnnTaggerConfig) -> BaselineJob[RnnTagger]:
    """Return the job that trains a tagger on the tagged sentences in `data`."""
    task_name = _infer_task_name(data, config) if config.task.name == "auto" else config.task.name
    dataset = load_training_dataset(task_name, data, config, config.task.dev_fraction)
    dataset = remove_train_overlap(dataset, config, run)
    labels = infer_tag_labels(task_name, dataset.label_splits)
    evaluator = TaggingEvaluator(task_name, labels)
    for sentences in dataset.splits.values():
        evaluator.validate_labels(sentences)

    def encode_split(name: str) -> list[WordLevelExample]:
        return [
            WordLevelExample([_normalize_words(sentence)], evaluator.encode_labels(sentence))
            for sentence in dataset.splits[name]
        ]

    train_examples = encode_split("train")
    dev_examples = encode_split("dev")
    processor = RnnInputProcessor.from_sentences([example.sentences[0] for example in train_examples], config)
    metadata = RnnTaggerMetadata(
        encoder=processor.metadata,
        task=task_name,
        labels=labels,
        longest_unspaced_word=compute_max_unspaced_word_length(dataset.splits["train"]),
        text_key=config.text_key,
    )

    def score_model(model: RnnTagger) -> dict[str, Any]:
        def predict_split(_name: str, sentences: list[TaggedSentence]) -> PredictionRows:
            return model.predict(processor, sentences)

        return evaluate_dataset(task_name, evaluator, predict_split, dataset, run.predictions_directory)

    return BaselineJob(
        config=config.resolve_train_steps(len(train_examples)),
        splits=dataset.splits,
        fingerprint=f"{task_name} {dataset.fingerprint}",
        model_class=RnnTagger,
        metadata=metadata,
        task=RnnEncoderTask(train_examples, dev_examples, processor, config),
        score_fn=score_model,
        frozen_weights=processor.frozen_weights,
        overlap=dataset.overlap,
    )


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Tag the texts and files in `inputs`."""
    stored_metadata, weights = load_baseline_model(run)
    metadata = RnnTaggerMetadata(**stored_metadata)
    config = build_config(_PredictConfig, overrides, {"text_key": metadata.text_key})
    drop_counts = Counter[str]()
    examples, texts = read_tagging_inputs(
        inputs, config, metadata.task, metadata.labels, metadata.longest_unspaced_word, drop_counts
    )
    model = restore_baseline_model(RnnTagger, metadata, weights, init_prediction_device(config))
    predictions = model.predict(RnnInputProcessor(metadata.encoder, weights), examples)
    rows = format_tagging_results(metadata.task, examples, texts, predictions)
    return {"predictions": rows, "truncated": 0} | ({"dropped": dict(drop_counts)} if drop_counts else {})
