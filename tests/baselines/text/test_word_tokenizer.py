"""Word tokenization of English and Japanese."""

import pytest

from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don’t pay $1,200.50 <unk>!", "don't pay $ 1,200.50 <unk> !"),
        ("吾輩はＣＡＴである。", "吾輩 は cat で ある 。"),
        ("ﾊﾞｽとハ\u3099ス", "バス と バス"),
    ],
)
def test_word_tokenizer_normalizes_and_splits_text(text, expected):
    assert WordTokenizerConfig().tokenize(text) == expected.split()
