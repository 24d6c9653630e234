"""Pins the data fingerprints that released runs have stored."""

import pytest

from lexkiln.data.labeled.conllu import ConlluSentence, ConlluWord
from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.data.labeled.token_classification import TaggedSentence
from lexkiln.evaluation.fingerprint import compute_splits_fingerprint

CONLLU_WORDS = (
    ConlluWord("猫", "猫", "NOUN", "_", "_", 0, "root"),
    ConlluWord("だ", "だ", "AUX", "_", "_", 1, "cop", False),
)


@pytest.mark.parametrize("location", ["train.csv, line 1", "moved/train.csv, line 2"])
@pytest.mark.parametrize(
    ("create_example", "expected"),
    [
        (lambda location: LabeledText(location, ("猫", "b"), "good"), "f9434487e4f42f55"),
        (lambda location: SquadExample(location, "q1", "who?", "a cat", (range(2, 5),)), "07ce3fb21d5d6a48"),
        (lambda location: TaggedSentence((location,) * 2, ("a", "cat"), ("O", "B-X")), "c7735f911242fd13"),
        (lambda location: ConlluSentence(location, "猫だ", CONLLU_WORDS), "f024b82469bc7c9a"),
    ],
    ids=["classify", "squad", "ner", "parse"],
)
def test_fingerprint_matches_released_value_at_any_location(create_example, expected, location):
    example = create_example(location)
    assert compute_splits_fingerprint({"train": [example, example], "dev": [example]}) == expected
