"""Adds tokens that are learned from a corpus to a BPE tokenizer, for a new language or domain.

The new merges come after all old ones, so a text is first split as before, and then some neighbors are joined. Every
old id keeps its meaning, no text gets longer, and every new token is a sequence of old ones. Appending the vocabulary
of a separately trained tokenizer has none of these properties but the first.
"""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers
from pydantic_core import from_json, to_json

from lexkiln.data.tokenization.components import GENERIC_CLASS
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.byte_level_words import decode_byte_level_token
from lexkiln.data_prep.tokenizer_merges import learn_merges
from lexkiln.errors import UserError

# The leading UTF-8 bytes of the scripts from Greek to Hangul, of full-width forms, and of the supplementary scripts.
# No Latin letter, general punctuation mark, symbol or emoji contains them.
_NON_LATIN_BYTES = re.compile(
    rb"[\xce-\xe0\xe3-\xed]|\xe1[\x80-\xb3\xbc-\xbf]|\xef[\xad-\xb7\xb9\xba\xbc-\xbe]|\xf0[\x90-\x9c\xa0-\xb3]"
)
_BYTE_FALLBACK_TOKEN = re.compile("<0x..>")
_WORD_START_CHARACTERS = ("▁", " ", "\n")
_MAX_TOKEN_BYTES = 48
_MAX_NEW_CHARACTER_FRACTION = 0.6
_ENCODING_BATCH_SIZE = 64


def require_extensible_tokenizer(tokenizer: Tokenizer) -> None:
    """Raise UserError unless `learn_new_tokens` supports `tokenizer`."""
    model = tokenizer.backend_tokenizer.model
    if not isinstance(model, tokenizers.models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise UserError(
            f"--extend learns tokens only for BPE without a subword prefix or suffix, and this tokenizer is "
            f"{type(model).__name__}; to add only special_tokens, pass no corpus"
        )


def learn_new_tokens(tokenizer: Tokenizer, texts: Iterable[str], token_count: int, keep_latin: bool) -> Tokenizer:
    """Return `tokenizer` with up to `token_count` tokens from `texts`, which is iterated more than once.

    If `keep_latin`, every new token contains part of a non-Latin script, so English text keeps its ids.
    """
    spec = from_json(tokenizer.backend_tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    # On loading, an added token outside the model gets the first id after the model's, which would now be another.
    vocab |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    added_tokens = {token["content"] for token in spec["added_tokens"]}
    new_ids = itertools.count(tokenizer.vocab_size)
    target_size = len(vocab) + token_count
    is_byte_level = isinstance(tokenizer.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel)

    def is_allowed(token: str) -> bool:
        if token in added_tokens:
            return False
        content = decode_byte_level_token(token) if is_byte_level else token.replace("▁", " ").encode()
        return len(content) <= _MAX_TOKEN_BYTES and (not keep_latin or bool(_NON_LATIN_BYTES.search(content)))

    splitting_tokenizer = tokenizer
    if not is_byte_level:  # Such a tokenizer spells a missing character with byte tokens, which cannot be merged.
        characters = _find_missing_characters(tokenizer, texts, is_allowed)
        vocab |= zip(characters[: int(token_count * _MAX_NEW_CHARACTER_FRACTION)], new_ids, strict=False)
        splitting_tokenizer = _build_tokenizer(tokenizer, spec)
    merges = learn_merges(_count_words(splitting_tokenizer, texts, is_byte_level), is_allowed)
    while len(vocab) < target_size and (pair := next(merges, None)):
        spec["model"]["merges"].append(pair)
        if (token := "".join(pair)) not in vocab:  # Two different pairs can spell the same token.
            vocab[token] = next(new_ids)
    return _build_tokenizer(tokenizer, spec)


def _find_missing_characters(
    tokenizer: Tokenizer, texts: Iterable[str], is_allowed: Callable[[str], bool]
) -> list[str]:
    """Return the printable characters of the normalized `texts` that have no token, most frequent first."""
    backend = tokenizer.backend_tokenizer
    counts = Counter[str]()
    for text in texts:
        counts.update(backend.normalizer.normalize_str(text) if backend.normalizer else text)
    return [
        character
        for character, _ in counts.most_common()
        if character.isprintable() and character != " " and backend.token_to_id(character) is None
        if is_allowed(character)
    ]


def _count_words(tokenizer: Tokenizer, texts: Iterable[str], is_byte_level: bool) -> Counter[tuple[str, ...]]:
    """Count the sequences of two or more pieces within which `tokenizer` could apply a further merge."""
    backend = tokenizer.document_tokenizer
    assert isinstance(backend, tokenizers.Tokenizer)
    pieces: dict[int, str] = {
        token_id: sys.intern(token)
        for token, token_id in backend.get_vocab().items()
        if token_id not in tokenizer.special_ids and not _BYTE_FALLBACK_TOKEN.fullmatch(token)
    }
    for token_id in backend.get_added_tokens_decoder():
        pieces.pop(token_id, None)
    word_counts = Counter[tuple[str, ...]]()
    for batch in itertools.batched(texts, _ENCODING_BATCH_SIZE, strict=False):
        for encoding in backend.encode_batch(list(batch), add_special_tokens=False):
            words: list[list[str]] = []
            open_word_index = None
            for token_id, word_index in zip(encoding.ids, encoding.word_ids, strict=True):
                piece = pieces.get(token_id)
                if piece is None:
                    open_word_index = None
                    continue
                # A tokenizer in SentencePiece's style has no pre-tokenizer, so its words have to be found here.
                if word_index != open_word_index or (not is_byte_level and piece.startswith(_WORD_START_CHARACTERS)):
                    words.append([])
                words[-1].append(piece)
                open_word_index = None if piece.endswith("\n") else word_index
            word_counts.update(tuple(word) for word in words if len(word) > 1)
    return word_counts


def _build_tokenizer(original: Tokenizer, spec: dict[str, Any]) -> Tokenizer:
    """Return `original` with the backend that `spec` describes."""
    options = original.options
    # Some classes derive their merges from the vocabulary. Qwen's does not, and AutoTokenizer expects it for qwen2.
    if not options.get("tokenizer_class", "").startswith("Qwen2Tokenizer"):
        options = options | {"tokenizer_class": GENERIC_CLASS}
    backend = tokenizers.Tokenizer.from_str(to_json(spec).decode())
    return Tokenizer(backend, original.special_tokens_map, original.chat_template, options)
