"""The fingerprint of a task's examples. Runs store it to validate a resume, so the hashed bytes must never change."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from lexkiln.data.labeled.conllu import ConlluSentence
from lexkiln.data.labeled.conversations import Conversation
from lexkiln.data.labeled.multiple_choice import MultipleChoiceExample
from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.data.labeled.token_classification import TaggedSentence

# The repr of a word is hashed, and it includes the class and field names. These are therefore fixed here.
Word = namedtuple("Word", ["form", "lemma", "upos", "xpos", "feats", "head", "relation", "opens_token"])


def compute_splits_fingerprint(splits: Mapping[str, Sequence[Any]]) -> str:
    """Return a hash of the examples in `splits`. It omits source locations, so a run resumes after its files move."""
    digest = xxhash.xxh3_64()
    for split, examples in sorted(splits.items()):
        digest.update(split.encode())
        for example in examples:
            digest.update(ascii(_get_hashed_values(example)).encode())
    return digest.hexdigest()


def _get_hashed_values(example: Any) -> list[Any]:
    match example:
        case LabeledText():
            return [example.texts, example.label, example.comma_is_decimal]
        case SquadExample():
            return [example.id, example.question, example.context, example.answer_spans]
        case TaggedSentence():
            return [example.words, example.tags]
        case ConlluSentence():
            return [example.text, tuple(map(Word._make, example.words))]
        case MultipleChoiceExample():
            return [example.question, example.choices, example.answer_index]
        case Conversation():
            return [example.messages, example.tools]
    raise TypeError(f"{type(example).__name__} is not an example of a task")
