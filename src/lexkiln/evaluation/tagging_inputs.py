"""Reads the inputs of `predict` for a tagger, and formats its results."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.prediction_inputs import read_lines_unless_conll, read_prediction_inputs
from lexkiln.data.labeled.token_classification import TaggedSentence, read_tagged_sentences
from lexkiln.data.tokenization.word_pattern import compile_word_pattern
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.ner import extract_entities
from lexkiln.text_utils import compute_unspaced_fraction

# Tagging corpora split English clitics, and each Japanese character is tagged separately.
_WORD_PATTERN = compile_word_pattern(split_clitics=True, attach_combining_marks=True, max_unspaced_length=1)


def read_tagging_inputs(
    inputs: Sequence[str | Path],
    config: ExampleReadConfig,
    task_name: str,
    labels: Sequence[str],
    max_unspaced_word_length: int,
    drop_counts: Counter[str],
) -> tuple[list[TaggedSentence], list[str]]:
    """Return the sentences in `inputs` (texts or files) without tags, and the text of each sentence."""
    sentences, located_texts = read_prediction_inputs(
        inputs,
        lambda path: read_lines_unless_conll(path, config, set(labels)),
        lambda path: (
            replace(sentence, tags=None) for sentence in read_tagged_sentences(path, config, drop_counts, task_name)
        ),
    )
    for location, text in located_texts:
        words = tuple(_split_words(location, text, max_unspaced_word_length))
        sentences.append(TaggedSentence((location,) * len(words), words))
    return sentences, [text for _, text in located_texts] or [sentence.content for sentence in sentences]


def _split_words(source_location: str, text: str, max_unspaced_word_length: int) -> list[str]:
    """Split `text` like the training data, which was word-segmented Japanese if `max_unspaced_word_length` > 0."""
    if not max_unspaced_word_length:
        return [match[0] for match in _WORD_PATTERN.finditer(text)]
    japanese_words = [word for word in text.split() if compute_unspaced_fraction(word)]
    is_unsegmented = any(len(word) > max_unspaced_word_length or re.search(".[。、]", word) for word in japanese_words)
    if is_unsegmented or japanese_words == [text.strip()]:
        raise UserError(
            f"{source_location}: this tagger was trained on text that is segmented into words; "
            "put spaces between them, or use a `parse` model"
        )
    return text.split()


def format_tagging_results(
    task_name: str, examples: Sequence[Any], texts: Sequence[str], predictions: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return the result row of each sentence: its text, words and tags, and for `ner` its entities."""
    rows = []
    for example, text, prediction in zip(examples, texts, predictions, strict=True):
        row = {"input": text, "words": list(example.words), "tags": prediction["tags"]}
        if task_name == "ner":
            row["entities"] = _locate_entities(text, example.words, prediction["tags"])
        rows.append(row)
    return rows


def _locate_entities(text: str, words: Sequence[str], tags: Sequence[str]) -> list[dict[str, Any]]:
    """Return each entity in `tags` with its character offsets in `text`."""
    word_starts = []
    word_ends = []
    offset = 0
    for word in words:
        word_starts.append(text.index(word, offset))
        offset = word_starts[-1] + len(word)
        word_ends.append(offset)
    entities = []
    for entity in extract_entities(tags):
        start = word_starts[entity.start]
        end = word_ends[entity.stop - 1]
        entities.append({"entity": text[start:end], "type": entity.entity_type, "start": start, "end": end})
    return entities
