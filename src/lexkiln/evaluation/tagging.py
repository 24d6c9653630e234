"""Sequence tagging for any model: infers and validates tags, and scores and formats predictions."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln.data.labeled.labels import LabelEncoder, infer_class_names, normalize_label
from lexkiln.data.labeled.token_classification import TaggedSentence
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.classification import compute_classification_metrics, compute_confusion_matrix
from lexkiln.evaluation.metrics.ner import (
    OUTSIDE_TAG,
    compute_entity_metrics,
    convert_to_iob2,
    extract_entities,
    parse_tag,
)
from lexkiln.evaluation.task_dataset import format_abbreviated_list
from lexkiln.text_utils import compute_unspaced_fraction, is_combining_mark

log = logging.getLogger(__name__)
_MAX_TAG_COUNT = 2000
_MIN_UNSPACED_WORD_FRACTION = 0.05  # A lower fraction indicates occasional Japanese quotations in an English corpus.


class TaggingEvaluator:
    """Validates tags and scores predictions for `ner` or `pos`."""

    def __init__(self, task_name: str, labels: Sequence[str]) -> None:
        if task_name == "ner" and all(parse_tag(label)[0] != OUTSIDE_TAG for label in labels):
            raise UserError(
                f"the model has no tag {OUTSIDE_TAG}, which `ner` requires; name its tags with task.model_labels"
            )
        self._task_name = task_name
        self._normalized_labels = set(map(normalize_label, labels))
        self._tag_encoder = LabelEncoder(labels)
        self._entity_type_encoder = LabelEncoder(_infer_entity_types([[label] for label in labels]))

    def get_gold_tags(self, sentence: TaggedSentence) -> list[str]:
        """Return the tags of `sentence` in the model's spelling, in IOB2 for `ner`. Unknown tags raise UserError."""
        tags = list(sentence.tags or ())
        if self._task_name == "pos":
            return [
                self._tag_encoder.names[self._tag_encoder.get_index(tag, location)]
                for tag, location in zip(tags, sentence.source_locations, strict=False)
            ]
        tags = convert_to_iob2(tags)
        for start, stop, entity_type in extract_entities(tags):
            type_index = self._entity_type_encoder.get_index(entity_type, sentence.source_locations[start])
            model_type = self._entity_type_encoder.names[type_index]
            tags[start:stop] = [f"{tag[0]}-{model_type}" for tag in tags[start:stop]]
        return tags

    def encode_labels(self, sentence: TaggedSentence) -> np.ndarray | None:
        """Return the tag index of each word, or None if `sentence` has no tags or the model has another tag scheme."""
        tags = self.get_gold_tags(sentence)
        if not tags or not self._normalized_labels.issuperset(map(normalize_label, tags)):
            return None
        return self._encode_tags(tags)

    def _encode_tags(self, tags: Sequence[str]) -> np.ndarray:
        return np.array([self._tag_encoder.get_index(tag, "") for tag in tags])

    def validate_labels(self, examples: Sequence[TaggedSentence]) -> bool:
        """Return whether all `examples` have tags. Raise UserError for a tag that the model does not have."""
        gold_tags = [self.get_gold_tags(sentence) for sentence in examples]  # A generator would stop validating early.
        return all(gold_tags)

    def score_predictions(
        self, examples: Sequence[TaggedSentence], predictions: Sequence[dict[str, Any]]
    ) -> dict[str, Any]:
        """Return entity-level metrics for `ner`, and word-level metrics for `pos`."""
        tag_pairs = [
            (self.get_gold_tags(sentence), prediction["tags"])
            for sentence, prediction in zip(examples, predictions, strict=True)
        ]
        if self._task_name == "ner":
            metrics, f1_by_type = compute_entity_metrics(tag_pairs)
            return {"metrics": metrics, "f1_by_type": f1_by_type}
        targets = self._encode_tags([tag for gold_tags, _ in tag_pairs for tag in gold_tags])
        predicted = self._encode_tags([tag for _, predicted_tags in tag_pairs for tag in predicted_tags])
        confusion = compute_confusion_matrix(targets, predicted, len(self._tag_encoder.names))
        metrics = compute_classification_metrics(confusion)
        return {"metrics": {name: metrics[name] for name in ("accuracy", "macro_f1")}, "words": len(targets)}

    def format_predictions(
        self, split: str, examples: Sequence[TaggedSentence], predictions: Sequence[dict[str, Any]]
    ) -> tuple[Path, str]:
        """Return the name and content of a CoNLL file with the word, the gold tag if any, and the predicted tag."""
        lines = []
        for sentence, prediction in zip(examples, predictions, strict=True):
            gold_columns = [self.get_gold_tags(sentence)] if sentence.tags else []
            rows = zip(sentence.words, *gold_columns, prediction["tags"], strict=True)
            lines += ["\t".join(row) + "\n" for row in rows]
            lines.append("\n")
        return Path(f"{split}.conll"), "".join(lines)


def infer_tag_labels(task_name: str, label_splits: Mapping[str, list[TaggedSentence]]) -> list[str]:
    """Return the tag set of `TaskDataset.label_splits`. For `ner`, it is the IOB2 tags of every entity type."""
    tag_sequences = [sentence.tags or () for sentences in label_splits.values() for sentence in sentences]
    if task_name == "ner":
        entity_types = _infer_entity_types(tag_sequences)
        labels = [OUTSIDE_TAG, *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in "BI")]
    else:
        labels = infer_class_names(tag for tags in tag_sequences for tag in tags)
    if not 2 <= len(labels) <= _MAX_TAG_COUNT:
        raise UserError(
            f"the training data (starting at {label_splits['train'][0].source_locations[0]}) has {len(labels):,} "
            f"different tag(s), but a tagger requires 2 to {_MAX_TAG_COUNT:,}; set label_key"
        )
    log.info(f"{len(labels)} tags: {format_abbreviated_list(labels, 20)}")
    return labels


def compute_max_unspaced_word_length(sentences: Sequence[TaggedSentence]) -> int:
    """Return the length of the longest Japanese word if `sentences` are word-segmented Japanese, and otherwise 0."""
    words = [word for sentence in sentences for word in sentence.words]
    multi_character_lengths = [
        len(word)
        for word in words
        if compute_unspaced_fraction(word) == 1 and len(word) > 1 + is_combining_mark(word[-1])
    ]
    is_word_segmented = len(multi_character_lengths) > _MIN_UNSPACED_WORD_FRACTION * len(words)
    return max(multi_character_lengths) if is_word_segmented else 0


def _infer_entity_types(tag_sequences: Sequence[Sequence[str]]) -> list[str]:
    return infer_class_names(entity.entity_type for tags in tag_sequences for entity in extract_entities(tags))
