"""Extracts entities from tag sequences, and computes entity-level F1 as CoNLL's `conlleval` script does."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lexkiln.evaluation.metrics.classification import compute_f1

OUTSIDE_TAG = "O"
_OUTSIDE_TAG_SPELLINGS = {OUTSIDE_TAG, "o", "_", "-", ""}
_DEFAULT_ENTITY_TYPE = "ENTITY"  # for tags without a type, such as a bare `B`
_PREFIX = "(?P<prefix>[BIMESLUW])"
_TAG_PATTERNS = [
    re.compile(f"{_PREFIX}(?:[-_:](?P<type>.+))?", re.IGNORECASE),
    re.compile(f"(?P<type>.+)[-_:]{_PREFIX}", re.IGNORECASE),
]
_CONTINUING_PREFIXES = "IMEL"  # These can extend the preceding entity.
_NON_FINAL_PREFIXES = "BIM"  # The next tag can extend an entity after these.


class Entity(NamedTuple):
    """The words `start:stop` of a sentence, and their entity type."""

    start: int
    stop: int
    entity_type: str


@functools.lru_cache(maxsize=4096)
def parse_tag(tag: str) -> tuple[str, str]:
    """Return the prefix and entity type of `B-PER`, `b_PER`, `PER-B` or `B`. The prefix of a bare type is empty."""
    if tag in _OUTSIDE_TAG_SPELLINGS:
        return OUTSIDE_TAG, ""
    for pattern in _TAG_PATTERNS:
        if match := pattern.fullmatch(tag):
            return match["prefix"].upper(), match["type"] or _DEFAULT_ENTITY_TYPE
    return "", tag


def extract_entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities in `tags`, which may be IOB1, IOB2, BIOES, BMES, BILOU or bare types.

    An `I-` tag that does not continue an entity of its type starts a new one.
    """
    entities: list[Entity] = []
    can_extend = False
    for index, tag in enumerate(tags):
        prefix, entity_type = parse_tag(tag)
        if prefix == OUTSIDE_TAG:
            can_extend = False
            continue
        prefix = prefix or "I"
        if can_extend and prefix in _CONTINUING_PREFIXES and entities[-1].entity_type.lower() == entity_type.lower():
            entities[-1] = entities[-1]._replace(stop=index + 1)
        else:
            entities.append(Entity(index, index + 1, entity_type))
        can_extend = prefix in _NON_FINAL_PREFIXES
    return entities


def convert_to_iob2(tags: Sequence[str]) -> list[str]:
    iob2_tags = [OUTSIDE_TAG] * len(tags)
    for start, stop, entity_type in extract_entities(tags):
        iob2_tags[start:stop] = [f"B-{entity_type}"] + [f"I-{entity_type}"] * (stop - start - 1)
    return iob2_tags


def compute_entity_metrics(
    tag_pairs: Iterable[tuple[Sequence[str], Sequence[str]]],
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the micro-averaged metrics and the F1 by entity type, given each sentence's gold and predicted tags."""
    gold_counts = Counter[str]()
    predicted_counts = Counter[str]()
    correct_counts = Counter[str]()
    for gold_tags, predicted_tags in tag_pairs:
        gold = set(extract_entities(gold_tags))
        predicted = set(extract_entities(predicted_tags))
        gold_counts.update(entity.entity_type for entity in gold)
        predicted_counts.update(entity.entity_type for entity in predicted)
        correct_counts.update(entity.entity_type for entity in gold & predicted)
    metrics = {
        "f1": compute_f1(correct_counts.total(), predicted_counts.total(), gold_counts.total()),
        "precision": correct_counts.total() / max(predicted_counts.total(), 1),
        "recall": correct_counts.total() / max(gold_counts.total(), 1),
    }
    f1_by_type = {
        entity_type: compute_f1(correct_counts[entity_type], predicted_counts[entity_type], gold_counts[entity_type])
        for entity_type in sorted(gold_counts | predicted_counts)
    }
    return metrics, f1_by_type
