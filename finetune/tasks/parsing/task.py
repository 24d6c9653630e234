"""The `parse` task: predicts words, tags, lemmas and a dependency tree from raw text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lexkiln.data.labeled.conllu import ConlluSentence, ConlluWord, format_conllu_sentence, remove_whitespace
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import RunError, UserError
from lexkiln.evaluation.metrics.ud_parsing import compute_parsing_metrics
from lexkiln.finetune.config import TaskMetadata, TaskTrainingOptions
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask, Prediction
from lexkiln.finetune.tasks.parsing.character_features import compute_character_features
from lexkiln.finetune.tasks.parsing.lemmatizer import Lemmatizer, build_lemma_lexicon
from lexkiln.finetune.tasks.parsing.mst import decode_mst
from lexkiln.finetune.tasks.parsing.user_dictionary import UserDictionary, UserDictionaryEntry
from lexkiln.models.biaffine_parser import INNER_WORD_BOUNDARY, NO_BOUNDARY, TOKEN_BOUNDARY
from lexkiln.models.config import TextModelConfig
from lexkiln.models.task_heads import TaskHeadModel
from lexkiln.text_utils import is_combining_mark

_ROOT_RELATION = "root"
_IGNORE_INDEX = -100  # the default `ignore_index` of F.cross_entropy
_MAX_SENTENCE_CHARACTERS = 5000  # The number of arc scores is quadratic in the sentence length.


class _Segmentation(NamedTuple):
    """The predicted words of one sentence. Each field has one entry per word."""

    forms: list[str]
    word_lengths: np.ndarray  # in characters, without whitespace
    opens_token: list[bool]
    dictionary_entries: list[UserDictionaryEntry | None]


class DependencyParsingTask(FinetuningTask):
    """Trains and decodes `BiaffineParserHead`. The head reads one hidden state per non-whitespace character."""

    loss_weights: ClassVar = dict.fromkeys(["boundary_loss", "tag_loss", "arc_loss", "relation_loss"], 1.0)
    target_name_by_loss: ClassVar = dict.fromkeys(loss_weights, "tags") | {"boundary_loss": "boundaries"}
    supports_cuda_graphs = False

    def __init__(self, config: TextModelConfig, tokenizer: Tokenizer, metadata: TaskMetadata) -> None:
        super().__init__(config, tokenizer, metadata)
        self._tag_indices = {tag: index for index, tag in enumerate(config.labels)}
        self._relation_indices = {relation: index for index, relation in enumerate(config.relations)}
        self._lemmatizer = Lemmatizer(metadata.lexicon)
        self._dictionary = UserDictionary(metadata.dictionary, metadata.encoding, config.labels)

    @staticmethod
    def infer_head_config(
        task_name: str, splits: Mapping[str, list[Any]], model_config: TextModelConfig, options: TaskTrainingOptions
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        words = [word for sentence in splits["train"] for word in sentence.words]
        relations = sorted({word.relation for word in words} - {_ROOT_RELATION}) or ["dep"]
        lexicon = build_lemma_lexicon((word.form, _format_joint_tag(word), word.lemma) for word in words)
        return {"labels": sorted(set(map(_format_joint_tag, words))), "relations": relations}, {"lexicon": lexicon}

    def validate_labels(self, examples: Sequence[ConlluSentence]) -> bool:
        """Return whether all `examples` are annotated. Raise UserError for a sentence that is too long."""
        for sentence in examples:
            if len(sentence.text) > _MAX_SENTENCE_CHARACTERS:
                raise UserError(
                    f"{sentence.source_location}: a sentence has {len(sentence.text):,} characters, and the limit is "
                    f"{_MAX_SENTENCE_CHARACTERS:,}; put each sentence on a separate line"
                )
        return all(sentence.words for sentence in examples)

    def _iter_encoded_examples(self, examples: Sequence[ConlluSentence]) -> Iterator[EncodedExample]:
        encodings = self.tokenizer.encode_with_offsets([sentence.text for sentence in examples])
        for sentence, encoding in zip(examples, encodings, strict=True):
            character_offsets = np.flatnonzero([not character.isspace() for character in sentence.text])
            token_ids = np.array(encoding.ids or [self.tokenizer.eod_token_id])
            token_starts = np.maximum.accumulate([start for start, _ in encoding.offsets] or [0])
            character_token_indices = (np.searchsorted(token_starts, character_offsets, "right") - 1).clip(0)
            features = compute_character_features(
                remove_whitespace(sentence.text), _compute_follows_space(character_offsets), character_token_indices
            )
            targets = {"features": features} | (self._encode_targets(sentence.words) if sentence.words else {})
            sequences, token_indices = self.split_into_windows(token_ids, character_token_indices)
            yield EncodedExample(
                sequences, token_indices, len(sentence.words), targets, decoding_context=character_offsets
            )

    def _encode_targets(self, words: Sequence[ConlluWord]) -> dict[str, np.ndarray]:
        """Return the target arguments of `BiaffineParserHead.forward`. The root word is its own head."""
        word_lengths = np.array([len(remove_whitespace(word.form)) for word in words])
        word_starts = word_lengths.cumsum() - word_lengths
        boundaries = np.full(word_lengths.sum(), NO_BOUNDARY)
        boundaries[word_starts] = [TOKEN_BOUNDARY if word.opens_token else INNER_WORD_BOUNDARY for word in words]
        heads = np.array([word.head - 1 if word.head else index for index, word in enumerate(words)])
        return {
            "boundaries": boundaries,
            "word_lengths": word_lengths,
            "tags": np.array([self._tag_indices.get(_format_joint_tag(word), _IGNORE_INDEX) for word in words]),
            "heads": heads,
            "head_offsets": heads - np.arange(len(words)),
            "relations": np.array([self._relation_indices.get(word.relation, _IGNORE_INDEX) for word in words]),
        }

    def _decode_predictions(
        self, model: TaskHeadModel, hidden_states: Tensor, batch: Sequence[EncodedExample], examples: Sequence[Any]
    ) -> list[Prediction]:
        """Segment each sentence into words, decode a tree over them, and then label the words and arcs."""

        def concatenate_on_device(arrays: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(hidden_states.device)

        parser = model.parser
        features = concatenate_on_device([encoded.targets["features"] for encoded in batch])
        character_states = parser.encode_characters(hidden_states, features)
        character_counts = [len(encoded.token_indices) for encoded in batch]
        boundary_logits = _split_by_sentence(parser.boundary(character_states), character_counts)
        segmentations = [
            self._segment_words(sentence.text, encoded.decoding_context, logits)
            for sentence, encoded, logits in zip(examples, batch, boundary_logits, strict=True)
        ]

        word_counts = [len(segmentation.forms) for segmentation in segmentations]
        word_lengths = concatenate_on_device([segmentation.word_lengths for segmentation in segmentations])
        word_states = parser.encode_words(character_states, word_lengths)
        trees = list(map(_decode_tree, _split_by_sentence(parser.score_arcs(word_states, word_counts), word_counts)))

        sentence_starts = itertools.accumulate(word_counts, initial=0)
        head_indices = concatenate_on_device(
            [start + (heads - 1).clip(0) for heads, start in zip(trees, sentence_starts, strict=False)]
        )
        tag_logits = _split_by_sentence(parser.tag_classifier(word_states), word_counts)
        relation_logits = _split_by_sentence(parser.score_relations(word_states, head_indices), word_counts)
        sentences = map(self._iter_labeled_words, segmentations, tag_logits, trees, relation_logits, strict=True)
        return [{"words": list(words)} for words in sentences]

    def _segment_words(self, text: str, character_offsets: np.ndarray, boundary_logits: np.ndarray) -> _Segmentation:
        """Split `text` into words. Combining marks, whitespace and the user dictionary override `boundary_logits`.

        `character_offsets` has the offset in `text` of each non-whitespace character.
        """
        is_mark = [is_combining_mark(text[offset]) for offset in character_offsets]
        boundaries = np.where(is_mark, NO_BOUNDARY, boundary_logits.argmax(1))
        boundaries[_compute_follows_space(character_offsets)] = TOKEN_BOUNDARY
        entries_by_start = {}
        for span, entry in self._dictionary.find_matches(text):
            start, stop = np.searchsorted(character_offsets, [span.start, span.stop])
            boundaries[start:stop] = NO_BOUNDARY
            boundaries[start] = TOKEN_BOUNDARY
            boundaries[stop : stop + 1] = TOKEN_BOUNDARY  # The slice is empty at the end of the sentence.
            entries_by_start[start] = entry
        word_starts = np.flatnonzero(boundaries != NO_BOUNDARY)
        word_stops = np.append(word_starts[1:], len(character_offsets))
        text_spans = zip(character_offsets[word_starts], character_offsets[word_stops - 1] + 1, strict=True)
        return _Segmentation(
            forms=[text[start:stop] for start, stop in text_spans],
            word_lengths=word_stops - word_starts,
            opens_token=(boundaries[word_starts] == TOKEN_BOUNDARY).tolist(),
            dictionary_entries=list(map(entries_by_start.get, word_starts)),
        )

    def _iter_labeled_words(
        self, segmentation: _Segmentation, tag_logits: np.ndarray, heads: np.ndarray, relation_logits: np.ndarray
    ) -> Iterator[ConlluWord]:
        """Yield the words of one sentence. A user dictionary entry restricts a word's tag and can set its lemma."""
        for index, (form, head) in enumerate(zip(segmentation.forms, heads.tolist(), strict=True)):
            entry = segmentation.dictionary_entries[index]
            logits = np.where(entry.allowed_tag_mask, tag_logits[index], -np.inf) if entry else tag_logits[index]
            tag = self.config.labels[logits.argmax()]
            lemma = entry.lemma if entry and entry.lemma else self._lemmatizer(form, tag)
            upos, xpos, feats = tag.split()
            relation = self.config.relations[relation_logits[index].argmax()] if head else _ROOT_RELATION
            yield ConlluWord(form, lemma, upos, xpos, feats, head, relation, segmentation.opens_token[index])

    def score_predictions(
        self, examples: Sequence[ConlluSentence], predictions: Sequence[Prediction]
    ) -> dict[str, Any]:
        sentence_pairs = (
            (sentence.words, prediction["words"]) for sentence, prediction in zip(examples, predictions, strict=True)
        )
        return {"metrics": compute_parsing_metrics(sentence_pairs)}

    def format_predictions(
        self, split: str, examples: Sequence[ConlluSentence], predictions: Sequence[Prediction]
    ) -> tuple[Path, str]:
        blocks = (
            format_conllu_sentence(number, sentence.text, [ConlluWord(*word) for word in prediction["words"]])
            for number, (sentence, prediction) in enumerate(zip(examples, predictions, strict=True), 1)
        )
        return Path(f"{split}.conllu"), "".join(blocks)


def _format_joint_tag(word: ConlluWord) -> str:
    """Join the UPOS, XPOS and features of `word` into one class, so that their predictions are always consistent."""
    return " ".join(remove_whitespace(field) or "_" for field in (word.upos, word.xpos, word.feats))


def _compute_follows_space(character_offsets: np.ndarray) -> np.ndarray:
    """Return whether each non-whitespace character follows whitespace or starts the sentence."""
    return np.diff(character_offsets, prepend=-2) > 1


def _split_by_sentence(values: Tensor, row_counts: Sequence[int]) -> list[np.ndarray]:
    return np.split(values.float().cpu().numpy(), np.cumsum(row_counts)[:-1])


def _decode_tree(padded_arc_scores: np.ndarray) -> np.ndarray:
    """Return the 1-based heads of one sentence, given its scores of shape [word_count, max_word_count]."""
    arc_scores = padded_arc_scores[:, : len(padded_arc_scores)]
    if not np.isfinite(arc_scores).all():
        raise RunError("the parser's arc scores are not finite; try train.precision=fp32")
    return decode_mst(arc_scores)
