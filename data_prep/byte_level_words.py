"""Splits text into the words that byte-level BPE is trained on.

The `ByteLevel` pre-tokenizer of `tokenizers` tracks the offset of every byte, which training does not use. Splitting
with gigatoken gives the same words, and halves the time that the trainer takes to count them.
"""

import codecs

import gigatoken
from tokenizers import normalizers, pre_tokenizers

from lexkiln.data_prep.batch_tokenizer import has_unassigned_characters

WORD_DELIMITER = " "  # No word contains it, because GPT-2's alphabet spells a space as Ġ.
# A merge takes time quadratic in the length of a word, so text without punctuation is split for training.
MAX_WORD_BYTES = 384  # This is a multiple of every UTF-8 character length.
_DELIMITER_BYTE = b"\xff"  # It never occurs in UTF-8.
_REFERENCE_PRE_TOKENIZER = pre_tokenizers.Sequence(
    [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(MAX_WORD_BYTES)]
)


def _build_decoding_table() -> str:
    """Return the character of each byte in GPT-2's alphabet, except that _DELIMITER_BYTE has WORD_DELIMITER.

    A printable Latin-1 character represents itself, and the other bytes take the remaining characters in order.
    """
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(character for character in alphabet if character > "\xff"))
    characters = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    characters[ord(_DELIMITER_BYTE)] = WORD_DELIMITER
    return "".join(characters)


_DECODING_TABLE = _build_decoding_table()
# The table lacks the character of _DELIMITER_BYTE, which represents itself.
_BYTES_BY_CHARACTER = {character: byte for byte, character in enumerate(_DECODING_TABLE)} | {"\xff": 0xFF}


def decode_byte_level_token(token: str) -> bytes:
    """Return the bytes that `token` spells in GPT-2's alphabet. They can be parts of characters."""
    return bytes(map(_BYTES_BY_CHARACTER.__getitem__, token))


def split_byte_level_words(text: str, lowercase: bool) -> str:
    """Return the words of `text` in GPT-2's byte alphabet, joined by WORD_DELIMITER."""
    content = text.encode()
    if has_unassigned_characters(content):
        normalized = normalizers.Lowercase().normalize_str(text) if lowercase else text
        return WORD_DELIMITER.join(word for word, _ in _REFERENCE_PRE_TOKENIZER.pre_tokenize_str(normalized))
    if lowercase:  # Python, unlike `tokenizers`, converts a capital sigma differently at the end of a word.
        content = text.replace("Σ", "σ").lower().encode()
    words = list(gigatoken.pretokenizer(content))
    if max(map(len, words), default=0) > MAX_WORD_BYTES:
        words = [
            word[start : start + MAX_WORD_BYTES] for word in words for start in range(0, len(word), MAX_WORD_BYTES)
        ]
    return codecs.charmap_decode(_DELIMITER_BYTE.join(words), "strict", _DECODING_TABLE)[0]
