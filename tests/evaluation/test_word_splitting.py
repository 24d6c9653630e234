"""The two uses of the shared word pattern, whose differences stored models depend on."""

from collections import Counter

from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.evaluation.tagging_inputs import read_tagging_inputs


def test_tagger_splits_clitics_and_japanese_characters():
    text = "DON'T pay Zoe\u0308 Ann’s 1,250.50 in ハ\u309aン!"
    (sentence,), _ = read_tagging_inputs([text], ExampleReadConfig(), "ner", ["O"], 0, Counter())
    assert sentence.words == ("DO", "N'T", "pay", "Zoe\u0308", "Ann", "’s", "1,250.50", "in", "ハ\u309a", "ン", "!")


def test_baseline_tokenizer_keeps_clitics_and_unknown_token():
    words = WordTokenizerConfig(lowercase=False).tokenize("Don't pay <unk> 1,250.50, I'M told")
    assert words == ["Don't", "pay", "<unk>", "1,250.50", ",", "I", "'", "M", "told"]
