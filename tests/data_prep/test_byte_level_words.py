"""The words that byte-level BPE is trained on, against the pre-tokenizer of `tokenizers`."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from lexkiln.data_prep.byte_level_words import MAX_WORD_BYTES, WORD_DELIMITER, split_byte_level_words

REFERENCE = pre_tokenizers.Sequence(
    [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(MAX_WORD_BYTES)]
)


@pytest.mark.parametrize("lowercase", [False, True])
@given(st.text(min_size=1) | st.text(" \n\t\r\x1c\x85'sSt1.aΣİ漢\u3099\u00a0\u3000", min_size=1))
@example("".join(map(chr, range(0x250))))
@example("ΟΔΟΣ ΟΔΟΣ.")
@example("A\U000323b0's")  # This kanji is new in Unicode 17.
@example(" " + "漢" * 300 + " " * 800 + "a" * MAX_WORD_BYTES)
def test_split_byte_level_words_matches_reference(lowercase, text):
    normalized = normalizers.Lowercase().normalize_str(text) if lowercase else text
    expected = [word for word, _ in REFERENCE.pre_tokenize_str(normalized)]
    assert split_byte_level_words(text, lowercase).split(WORD_DELIMITER) == expected
