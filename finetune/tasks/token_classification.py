"""Token classification: named entity recognition and part-of-speech tagging."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lexkiln.data.labeled.labels import normalize_label
from lexkiln.data.labeled.token_classification import TaggedSentence
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.evaluation.tagging import TaggingEvaluator, compute_max_unspaced_word_length, infer_tag_labels
from lexkiln.finetune.config import TaskMetadata, TaskTrainingOptions
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask, Prediction
from lexkiln.models.config import TextModelConfig
from lexkiln.models.task_heads import TaskHeadModel


class TokenClassificationTask(FinetuningTask):
    """Predicts the tag of each word from the word's first token."""

    def __init__(self, config: TextModelConfig, tokenizer: Tokenizer, metadata: TaskMetadata) -> None:
        super().__init__(config, tokenizer if tokenizer.is_version_1 else tokenizer.tagging_variant, metadata)
        self._evaluator = TaggingEvaluator(metadata.name, config.labels)

    @staticmethod
    def infer_head_config(
        task_name: str, splits: Mapping[str, list[Any]], model_config: TextModelConfig, options: TaskTrainingOptions
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        labels = infer_tag_labels(task_name, splits)
        has_same_tags = sorted(map(normalize_label, model_config.labels)) == sorted(map(normalize_label, labels))
        if model_config.task_head == "tokens" and has_same_tags:
            labels = list(model_config.labels)  # The existing head is reused, so its tag order must be kept.
        return {"labels": labels}, {"longest_unspaced_word": compute_max_unspaced_word_length(splits["train"])}

    def validate_labels(self, examples: Sequence[TaggedSentence]) -> bool:
        return self._evaluator.validate_labels(examples)

    def _iter_encoded_examples(self, examples: Sequence[TaggedSentence]) -> Iterator[EncodedExample]:
        # Version 1 taggers were trained with a space before every word but the first. `tagging_variant` adds the space
        # itself, before every word.
        prefix = " " if self.tokenizer.is_version_1 else ""
        word_lists = [[*sentence.words[:1], *(prefix + word for word in sentence.words[1:])] for sentence in examples]
        ids_by_word = self._tokenize_words(list(dict.fromkeys(word for words in word_lists for word in words)))
        for sentence, words in zip(examples, word_lists, strict=True):
            word_ids = [ids_by_word[word] for word in words]
            lengths = np.array(list(map(len, word_ids)))
            first_token_indices = lengths.cumsum() - lengths
            sequences, token_indices = self.split_into_windows(np.concatenate(word_ids), first_token_indices)
            labels = self._evaluator.encode_labels(sentence)
            yield EncodedExample(sequences, token_indices, len(words), {} if labels is None else {"labels": labels})

    def _tokenize_words(self, words: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the token ids of each word. A word that the normalizer removes gets one fallback token."""
        unk_token_id = self.tokenizer.get_special_token_id("unk")
        fallback_ids = np.array([self.tokenizer.eod_token_id if unk_token_id is None else unk_token_id])
        return {
            word: token_ids if len(token_ids) else fallback_ids
            for word, token_ids in zip(words, self.tokenize_texts(words), strict=True)
        }

    def _decode_predictions(
        self, model: TaskHeadModel, hidden_states: Tensor, batch: Sequence[EncodedExample], examples: Sequence[Any]
    ) -> list[Prediction]:
        word_counts = [encoded.output_size for encoded in batch]
        tag_indices = model.compute_logits(hidden_states, word_counts).argmax(1).cpu()
        return [
            {"tags": [self.config.labels[index] for index in sentence_indices.tolist()]}
            for sentence_indices in tag_indices.split(word_counts)
        ]

    def score_predictions(
        self, examples: Sequence[TaggedSentence], predictions: Sequence[Prediction]
    ) -> dict[str, Any]:
        return self._evaluator.score_predictions(examples, predictions)

    def format_predictions(
        self, split: str, examples: Sequence[TaggedSentence], predictions: Sequence[Prediction]
    ) -> tuple[Path, str]:
        return self._evaluator.format_predictions(split, examples, predictions)
