"""Encodes text as transformers' `BertJapaneseTokenizer` does, and adds the character offsets that it lacks.

MeCab cannot be a step of a `tokenizers` pipeline. The pipeline therefore holds only the vocabulary, the special tokens
and the decoder, and transformers' own classes split the text into words and subwords.
"""

import functools
import re
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from lexkiln.errors import UserError

JAPANESE_CLASS = "BertJapaneseTokenizer"
# The keys of tokenizer_config.json that affect the ids, with transformers' defaults.
DEFAULT_JAPANESE_OPTIONS: dict[str, Any] = {
    "do_lower_case": False,
    "do_word_tokenize": True,
    "do_subword_tokenize": True,
    "word_tokenizer_type": "basic",
    "subword_tokenizer_type": "wordpiece",
    "never_split": None,
    "mecab_kwargs": None,
}
_SUPPORTED_VALUES = {"word_tokenizer_type": ("basic", "mecab"), "subword_tokenizer_type": ("wordpiece", "character")}
# MeCab sums path costs in 32 bits and word lengths in 16, and crashes on a text that overflows them.
MAX_MECAB_CHARACTERS = 20_000
_WORD_CACHE_SIZE = 1 << 17


class TokenEncoding(NamedTuple):
    """The fields of `tokenizers.Encoding` that callers use."""

    ids: list[int]
    offsets: list[tuple[int, int]]


def get_japanese_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in `config`, a tokenizer_config.json, that determine how text is split."""
    options = {key: config.get(key, default) for key, default in DEFAULT_JAPANESE_OPTIONS.items()}
    for key, values in _SUPPORTED_VALUES.items():
        if options[key] not in values:
            raise UserError(f"{JAPANESE_CLASS} with {key}={options[key]} is not supported; expected one of {values}")
    return options


def build_word_tokenizer(options: Mapping[str, Any]) -> Any:
    """Return transformers' word tokenizer for `options`, or None if `do_word_tokenize` is false."""
    from transformers.models.bert_japanese.tokenization_bert_japanese import BasicTokenizer, MecabTokenizer

    if not options["do_word_tokenize"]:
        return None
    arguments = {key: options[key] for key in ("do_lower_case", "never_split")}
    if options["word_tokenizer_type"] == "basic":
        return BasicTokenizer(tokenize_chinese_chars=False, **arguments)
    mecab_kwargs = options["mecab_kwargs"] or {}
    try:
        return MecabTokenizer(**arguments, **mecab_kwargs)
    except ModuleNotFoundError:
        dictionary = (mecab_kwargs.get("mecab_dic", "unidic_lite") or "").replace("_", "-")
        command = f"pip install fugashi {dictionary}".strip()
        raise UserError(f"the tokenizer needs MeCab and its dictionary; run `{command}` on every node") from None
    except (RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"MeCab cannot start with mecab_kwargs={mecab_kwargs}: {reason}") from None


class JapaneseBackendTokenizer:
    """Implements the encoding methods of `tokenizers.Tokenizer`. It never adds special tokens.

    `backend` supplies the vocabulary and the added tokens, and `options` comes from `get_japanese_options`.
    """

    def __init__(self, backend: tokenizers.Tokenizer, options: Mapping[str, Any]) -> None:
        from transformers.models.bert_japanese.tokenization_bert_japanese import WordpieceTokenizer

        self._options = options
        self._vocabulary = backend.get_vocab(with_added_tokens=False)
        self._unknown_token = backend.model.unk_token
        self._unknown_id = backend.get_vocab()[self._unknown_token]
        self._added_ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        added_tokens_by_length = sorted(self._added_ids, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, added_tokens_by_length))})")
        self._word_tokenizer = build_word_tokenizer(options)
        self._wordpiece = WordpieceTokenizer(self._vocabulary, self._unknown_token)
        self._split_word = functools.lru_cache(_WORD_CACHE_SIZE)(self._compute_subwords)
        self._mecab_lock = threading.Lock()  # A tagger reuses one lattice for every call.

    def encode(self, text: str, add_special_tokens: bool = False) -> TokenEncoding:
        tokens = list(self._tokenize(text))
        offsets = compute_offsets(text, [surface for _, surface in tokens])
        return TokenEncoding([token_id for token_id, _ in tokens], offsets)

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[TokenEncoding]:
        return [self.encode(text) for text in texts]

    def encode_batch_fast(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[TokenEncoding]:
        """Return the same ids as `encode_batch`, with empty offsets."""
        return [TokenEncoding([token_id for token_id, _ in self._tokenize(text)], []) for text in texts]

    def split_words(self, text: str) -> list[str]:
        """Return the normalized words of `text`."""
        if self._word_tokenizer is None:
            return [text]
        if self._options["word_tokenizer_type"] == "basic":
            return self._word_tokenizer.tokenize(text)
        # MeCab takes a C string, so it would drop everything after a NUL.
        chunks = _split_at_sentences(text.replace("\0", " "))
        with self._mecab_lock:
            return [word for chunk in chunks for word in self._word_tokenizer.tokenize(chunk)]

    def _tokenize(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each token's id and the normalized text that it covers."""
        for part in self._added_pattern.split(text):
            if part in self._added_ids:
                yield self._added_ids[part], part
            elif part:
                for word in self.split_words(part):
                    yield from self._split_word(word) if self._word_tokenizer else self._compute_subwords(word)

    def _compute_subwords(self, word: str) -> list[tuple[int, str]]:
        if not self._options["do_subword_tokenize"]:
            return [(self._vocabulary.get(word, self._unknown_id), word)]
        if self._options["subword_tokenizer_type"] == "character":
            characters = unicodedata.normalize("NFKC", word)
            return [(self._vocabulary.get(character, self._unknown_id), character) for character in characters]
        subwords = []
        for part in word.split():
            first_piece, *other_pieces = self._wordpiece.tokenize(part)
            if first_piece == self._unknown_token:
                subwords.append((self._unknown_id, part))
            else:
                subwords.append((self._vocabulary[first_piece], first_piece))
            subwords += [(self._vocabulary[piece], piece.removeprefix("##")) for piece in other_pieces]
        return subwords


def compute_offsets(text: str, surfaces: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (start, stop) in `text` of each of `surfaces`, the consecutive parts of its normalized form.

    NFC, NFKC, lowercasing, accent stripping and the removal of white space and control characters all preserve the
    number of base characters, so counting those aligns the two. A span includes its trailing combining marks.
    """
    base_counts = np.fromiter(map(_count_base_characters, text), np.int64, len(text))
    character_indices = np.repeat(np.arange(len(text)), base_counts)
    offsets = []
    consumed_count = 0
    stop = 0
    for surface in surfaces:
        count = sum(map(_count_base_characters, surface))
        start = stop
        if count:
            start = int(character_indices[consumed_count])
            consumed_count += count
            stop = int(character_indices[consumed_count - 1]) + 1
            while stop < len(text) and _is_combining(text[stop]):
                stop += 1
        offsets.append((start, stop))
    return offsets


@functools.cache
def _count_base_characters(character: str) -> int:
    decomposed = unicodedata.normalize("NFKD", character).replace("\ufffd", "")
    categories = map(unicodedata.category, decomposed)
    return sum(category != "Mn" and category[0] not in "CZ" for category in categories)


def _is_combining(character: str) -> bool:
    """Return True if `character` is a combining mark. Half-width voicing marks count, since NFKD makes them so."""
    return unicodedata.category(unicodedata.normalize("NFKD", character)[0]) == "Mn"


def _split_at_sentences(text: str) -> Iterator[str]:
    """Yield chunks of at most MAX_MECAB_CHARACTERS, ending at a sentence, line or word where there is one."""
    start = 0
    while len(text) - start > MAX_MECAB_CHARACTERS:
        limit = start + MAX_MECAB_CHARACTERS
        candidates = (text.rfind(separator, start, limit) + 1 for separator in "。\n ")
        stop = next(filter(None, candidates), limit)
        yield text[start:stop]
        start = stop
    yield text[start:]
