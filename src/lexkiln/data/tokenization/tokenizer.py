"""The `Tokenizer` class: a `tokenizers` backend, its special tokens, and the variants that each task needs."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from pydantic_core import from_json, to_json

from lexkiln import storage
from lexkiln.data.tokenization.components import DEFAULT_SPECIAL_TOKENS, GENERIC_CLASS, TokenizerComponents
from lexkiln.data.tokenization.japanese import (
    JAPANESE_CLASS,
    JapaneseBackendTokenizer,
    TokenEncoding,
    get_japanese_options,
)
from lexkiln.data.tokenization.tokenizer_files import read_tokenizer, write_tokenizer
from lexkiln.errors import UserError

SPECIAL_TOKEN_SENTINEL = "\U0010ffff\ufffe"  # Unicode reserves these noncharacters for internal use.
JAPANESE_SPEC_KEY = "japanese_options"  # The key that lexkiln adds to `document_tokenizer_json`.
_MAX_UNKNOWN_FRACTION = 0.1
_BYTE_FALLBACK_TOKEN = re.compile("<0x..>")


class Tokenizer:
    """A tokenizer, with its special tokens by role ("bos", "eos", "mask", ...) in `special_tokens_map`.

    Encode text with `document_tokenizer` or `encode`, because `backend_tokenizer` alone lacks the word splitting of a
    BertJapaneseTokenizer. `options` are the other keys of tokenizer_config.json. `is_version_1` marks files in the
    format of the first release, whose taggers were trained without `tagging_variant`.
    """

    def __init__(
        self,
        backend_tokenizer: tokenizers.Tokenizer,
        special_tokens_map: dict[str, str],
        chat_template: Any = None,
        options: dict[str, Any] | None = None,
        is_version_1: bool = False,
    ) -> None:
        # Some published files enable these, which would truncate or pad every document.
        backend_tokenizer.no_truncation()
        backend_tokenizer.no_padding()
        if getattr(backend_tokenizer.model, "dropout", None):
            backend_tokenizer.model.dropout = None
        self.backend_tokenizer = backend_tokenizer
        self.special_tokens_map = special_tokens_map
        self.chat_template = chat_template
        self.options = options or {}
        self.is_version_1 = is_version_1
        is_japanese = self.options.get("tokenizer_class") == JAPANESE_CLASS
        self.japanese_options = get_japanese_options(self.options) if is_japanese else None

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Load the tokenizer of a tokenizer, model, run or prepared directory, or of a Hugging Face name."""
        return cls(*read_tokenizer(source))

    def save(
        self,
        directory: Path,
        max_length: int | None = None,
        has_token_type_ids: bool = True,
        model_type: str | None = None,
    ) -> None:
        """Write files that AutoTokenizer loads. The other arguments describe the model that is saved with them."""
        returns_token_type_ids = (
            has_token_type_ids
            and any(self.backend_tokenizer.encode("a", "b").type_ids)
            and "cls" in self.special_tokens_map
        )
        optional_inputs = ["token_type_ids"] if returns_token_type_ids else []
        overrides: dict[str, Any] = {"model_input_names": ["input_ids", *optional_inputs, "attention_mask"]}
        if max_length:
            overrides["model_max_length"] = max_length
        if self.japanese_options and not has_token_type_ids:
            # For ModernBERT, which has no token types, AutoTokenizer ignores tokenizer_class unless auto_map is set.
            # It still loads its own class, and requests no remote code.
            overrides["auto_map"] = {"AutoTokenizer": [f"tokenization_bert_japanese.{JAPANESE_CLASS}", None]}
        tokenizer_class = self.options.get("tokenizer_class", GENERIC_CLASS)
        if model_type == "qwen2" and not tokenizer_class.startswith("Qwen2Tokenizer"):
            # Likewise, it would replace the normalizer and the pre-tokenizer with those of Qwen2Tokenizer.
            overrides.setdefault("auto_map", {"AutoTokenizer": [f"tokenization_auto.{tokenizer_class}", None]})
        components = TokenizerComponents(
            self.backend_tokenizer, self.special_tokens_map, self.chat_template, self.options, self.is_version_1
        )
        write_tokenizer(directory, components, overrides)

    def _replace_backend(self, backend: tokenizers.Tokenizer, special_tokens_map: dict[str, str]) -> Tokenizer:
        """Return a copy that uses `backend`. It gets the generic class, since the original might undo the change."""
        options = self.options | {"tokenizer_class": GENERIC_CLASS}
        return Tokenizer(backend, special_tokens_map, self.chat_template, options, self.is_version_1)

    @cached_property
    def _backend_json(self) -> str:
        return self.backend_tokenizer.to_str()

    def get_special_token_id(self, role: str) -> int | None:
        """Return the id of the special token for `role`, such as "mask", or None if there is none."""
        if role not in self.special_tokens_map:
            return None
        return self.backend_tokenizer.token_to_id(self.special_tokens_map[role])

    @cached_property
    def eod_token_id(self) -> int:
        """The id that ends every stored document: EOS, or else SEP."""
        for role in ("eos", "sep"):
            if (token_id := self.get_special_token_id(role)) is not None:
                return token_id
        raise UserError("the tokenizer has no end-of-document token; set eos_token in its tokenizer_config.json")

    @cached_property
    def bos_token_id(self) -> int:
        """The id that precedes a document in a GPT's input: the one that the tokenizer adds, or `eod_token_id`."""
        encoding = self.backend_tokenizer.encode("a")
        return encoding.ids[0] if any(encoding.special_tokens_mask[:1]) else self.eod_token_id

    def has_same_vocabulary(self, other: Tokenizer) -> bool:
        return self.backend_tokenizer.get_vocab() == other.backend_tokenizer.get_vocab()

    def is_extension_of(self, other: Tokenizer) -> bool:
        """Return True if this tokenizer has every token of `other` under the same id, and at least one more."""
        return self.backend_tokenizer.get_vocab().items() > other.backend_tokenizer.get_vocab().items()

    def split_new_tokens(self, extended: Tokenizer) -> dict[int, list[int]]:
        """Return, for each id that only `extended` has, the ids with which this tokenizer spells its token."""
        backend = self.backend_tokenizer
        added_ids = extended.backend_tokenizer.get_added_tokens_decoder()
        subword_prefix = getattr(backend.model, "continuing_subword_prefix", None) or ""
        pieces_by_id = {}
        for token, token_id in extended.backend_tokenizer.get_vocab().items() - backend.get_vocab().items():
            if token_id in added_ids:  # An added token is plain text, and the others are in the model's own alphabet.
                piece_ids = self.document_tokenizer.encode(token, add_special_tokens=False).ids
            else:
                piece_ids = [piece.id for piece in backend.model.tokenize(token.removeprefix(subword_prefix))]
            pieces_by_id[token_id] = piece_ids or [self.eod_token_id]
        return pieces_by_id

    def add_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        """Return a copy in which each of `tokens` that is not yet a special token has the next free id."""
        backend = tokenizers.Tokenizer.from_str(self._backend_json)
        for token in tokens:
            token_id = self.backend_tokenizer.token_to_id(token)
            if token_id is not None and token_id not in self.special_ids:
                raise UserError(f"{token!r} is the ordinary token {token_id}, so it cannot be a special token")
        backend.add_special_tokens([token for token in tokens if backend.token_to_id(token) is None])
        return Tokenizer(backend, self.special_tokens_map, self.chat_template, self.options, self.is_version_1)

    @cached_property
    def vocab_size(self) -> int:
        """The highest id plus one, which exceeds the number of tokens if some ids are unused."""
        return max(self.backend_tokenizer.get_vocab().values()) + 1

    @cached_property
    def special_ids(self) -> set[int]:
        added_tokens = self.backend_tokenizer.get_added_tokens_decoder()
        added_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        role_ids = map(self.get_special_token_id, self.special_tokens_map)
        return added_ids | {token_id for token_id in role_ids if token_id is not None}

    @cached_property
    def document_tokenizer_json(self) -> str:
        """The JSON of a backend that never produces a special token from text, and adds none.

        For example, `<|endoftext|>` in a document is encoded as 13 ordinary characters.
        """
        spec = from_json(self._backend_json)
        # Added tokens outside the model are numbered by their order, so special tokens are renamed, not removed.
        for token in spec["added_tokens"]:
            if token["id"] in self.special_ids:
                token["content"] = _make_sentinel_token(token["id"])
        spec["post_processor"] = None
        model = spec["model"]
        sentinels = {
            self.backend_tokenizer.id_to_token(token_id): _make_sentinel_token(token_id)
            for token_id in self.special_ids
        }
        if model["type"] == "Unigram":
            model["vocab"] = [[sentinels.get(token, token), score] for token, score in model["vocab"]]
        else:
            model["vocab"] = {sentinels.get(token, token): token_id for token, token_id in model["vocab"].items()}
            model["unk_token"] = sentinels.get(model.get("unk_token"), model.get("unk_token"))
        if self.japanese_options:
            spec[JAPANESE_SPEC_KEY] = self.japanese_options
        return to_json(spec).decode()

    @cached_property
    def document_tokenizer(self) -> tokenizers.Tokenizer | JapaneseBackendTokenizer:
        """The backend that `document_tokenizer_json` describes."""
        return load_backend_tokenizer(self.document_tokenizer_json)

    @cached_property
    def _prompt_tokenizer(self) -> tokenizers.Tokenizer | JapaneseBackendTokenizer:
        if self.japanese_options:
            return JapaneseBackendTokenizer(self.backend_tokenizer, self.japanese_options)
        return self.backend_tokenizer

    def encode_with_offsets(self, texts: list[str]) -> list[TokenEncoding]:
        """Return the ids of each text and their character spans. A special token in a text is ordinary text."""
        encodings = self.document_tokenizer.encode_batch(texts, add_special_tokens=False)
        return [TokenEncoding(encoding.ids, encoding.offsets) for encoding in encodings]

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, which may contain special tokens. No special token is added."""
        return self._prompt_tokenizer.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Return the ids that generation continues from. Unlike a document, `text` may contain special tokens.

        `bos_token_id` is prepended if the tokenizer has a distinct one or `text` is empty. Nothing is appended.
        """
        token_ids = self.encode(text)
        return token_ids if token_ids and self.bos_token_id == self.eod_token_id else [self.bos_token_id, *token_ids]

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`, including special tokens."""
        return self.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the parts of the tokenizer that determine the ids of a text."""
        spec = from_json(self._backend_json)
        added_tokens = [(token["id"], token["content"]) for token in spec["added_tokens"]]
        pre_tokenizer = self.japanese_options or spec["pre_tokenizer"]
        return storage.compute_fingerprint([spec["normalizer"], pre_tokenizer, spec["model"], added_tokens])

    @cached_property
    def token_texts(self) -> list[str]:
        """The text that each id appends, including the space before a word. It is empty for special tokens."""
        # Decoders strip the space before the first token, so each id is decoded after a fixed prefix.
        prefix_length = len(self.decode([self.eod_token_id]))
        pairs = [[self.eod_token_id, token_id] for token_id in range(self.vocab_size)]
        texts = self.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
        return ["" if token_id in self.special_ids else text[prefix_length:] for token_id, text in enumerate(texts)]

    @cached_property
    def token_byte_lengths(self) -> np.ndarray:
        """The number of UTF-8 bytes that each id encodes, of shape [vocab_size]. They can be part of a character."""
        tokens = [self.backend_tokenizer.id_to_token(token_id) or "" for token_id in range(self.vocab_size)]
        if isinstance(self.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel):
            lengths = [0 if token_id in self.special_ids else len(token) for token_id, token in enumerate(tokens)]
        else:
            lengths = [
                1 if _BYTE_FALLBACK_TOKEN.fullmatch(token) else len(text.encode())
                for token, text in zip(tokens, self.token_texts, strict=True)
            ]
        return np.array(lengths, np.int64)

    @cached_property
    def encoder_variant(self) -> Tokenizer:
        """This tokenizer with what a BERT needs and a GPT's lacks: mask and pad tokens, and tokens around a text."""
        adds_special_tokens = self.backend_tokenizer.num_special_tokens_to_add(is_pair=False) > 0
        if adds_special_tokens and self.special_tokens_map.keys() >= {"mask", "pad"}:
            return self
        if self.japanese_options:
            raise UserError(f"a {JAPANESE_CLASS} needs mask_token and pad_token in its tokenizer_config.json")
        backend = tokenizers.Tokenizer.from_str(self._backend_json)
        special_tokens_map = dict(self.special_tokens_map)
        for role in ("mask", "pad"):
            if role not in special_tokens_map:
                special_tokens_map[role] = DEFAULT_SPECIAL_TOKENS[role][0]
                backend.add_special_tokens([tokenizers.AddedToken(special_tokens_map[role], lstrip=role == "mask")])
        if not adds_special_tokens:
            special_tokens_map |= {"cls": self._eod_token, "sep": self._eod_token}
            token_and_id = (self._eod_token, self.eod_token_id)
            backend.post_processor = tokenizers.processors.BertProcessing(token_and_id, token_and_id)
        return self._replace_backend(backend, special_tokens_map)

    @property
    def _eod_token(self) -> str:
        return self.special_tokens_map.get("eos") or self.special_tokens_map["sep"]

    @cached_property
    def decoder_task_variant(self) -> Tokenizer:
        """This tokenizer with what fine-tuning a GPT needs: a BOS token, a separator between two texts, and padding."""
        if self.japanese_options:  # Its class always adds [CLS] and [SEP], and training must match an export.
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend_json)
        template_ids = {"open": self.bos_token_id, "between": self.eod_token_id}
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "open $A",
            "open $A between $B",
            [
                {"id": name, "ids": [token_id], "tokens": [backend.id_to_token(token_id)]}
                for name, token_id in template_ids.items()
            ],
        )
        return self._replace_backend(backend, {"pad": self._eod_token} | self.special_tokens_map)

    @cached_property
    def tagging_variant(self) -> Tokenizer:
        """A tokenizer that encodes a single word as it does after a space, by adding that space where needed.

        A list of words (`is_split_into_words`) and the joined text then both give the ids used in training.
        """
        if self.japanese_options:
            return self
        if self._apply_pre_tokenizer("a") * 2 == self._apply_pre_tokenizer("a a"):
            return Tokenizer(self.backend_tokenizer, self.special_tokens_map, self.chat_template, self.options)
        spec = from_json(self._backend_json)
        if (spec["pre_tokenizer"] or {}).get("type") == "ByteLevel":
            spec["pre_tokenizer"]["add_prefix_space"] = True
        else:
            normalizers = filter(None, [{"type": "Prepend", "prepend": " "}, spec["normalizer"]])
            spec["normalizer"] = {"type": "Sequence", "normalizers": list(normalizers)}
        post_processor = spec["post_processor"] or {}
        for processor in post_processor.get("processors", [post_processor]):
            if "add_prefix_space" in processor:  # Otherwise `trim_offsets` drops the first character of the text.
                processor["add_prefix_space"] = True
        backend = tokenizers.Tokenizer.from_str(to_json(spec).decode())
        options = self.options | {"tokenizer_class": GENERIC_CLASS, "add_prefix_space": True}
        return Tokenizer(backend, self.special_tokens_map, self.chat_template, options)

    def _apply_pre_tokenizer(self, text: str) -> str:
        """Return the characters that the subword model receives for `text`."""
        normalizer = self.backend_tokenizer.normalizer
        pre_tokenizer = self.backend_tokenizer.pre_tokenizer
        normalized = normalizer.normalize_str(text) if normalizer else text
        return "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(normalized)) if pre_tokenizer else normalized

    def require_coverage(self, texts: list[str], remedy: str) -> None:
        """Raise UserError, ending in `remedy`, if too large a fraction of `texts` becomes the unknown token.

        The fraction counts characters, because one unknown token can cover a sentence of a language without spaces.
        """
        unknown_id = self.get_special_token_id("unk")
        # GPT-2 names an unknown token, but its model has none to produce.
        if unknown_id is None or getattr(self.backend_tokenizer.model, "unk_token", "") is None:
            return
        character_count = sum(map(len, texts))
        unknown_character_count = sum(
            stop - start
            for encoding in self.encode_with_offsets(texts)
            for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
            if token_id == unknown_id
        )
        if unknown_character_count > _MAX_UNKNOWN_FRACTION * character_count:
            raise UserError(
                f"the tokenizer does not cover the data: {unknown_character_count / character_count:.0%} of the "
                f"sampled text becomes {self.special_tokens_map['unk']}; {remedy}"
            )


def has_japanese_options(tokenizer_json: str) -> bool:
    """Return True if a `document_tokenizer_json` describes a BertJapaneseTokenizer, without parsing its vocabulary."""
    return f'"{JAPANESE_SPEC_KEY}":{{' in tokenizer_json


@lru_cache(maxsize=2)
def load_backend_tokenizer(tokenizer_json: str) -> tokenizers.Tokenizer | JapaneseBackendTokenizer:
    """Return the backend for a `document_tokenizer_json`.

    The result is cached, because a large vocabulary is slow to load, so callers must not modify it.
    """
    if not has_japanese_options(tokenizer_json):
        return tokenizers.Tokenizer.from_str(tokenizer_json)
    spec = from_json(tokenizer_json)
    options = spec.pop(JAPANESE_SPEC_KEY)
    return JapaneseBackendTokenizer(tokenizers.Tokenizer.from_str(to_json(spec).decode()), options)


def _make_sentinel_token(token_id: int) -> str:
    """Return a spelling for the special token `token_id` that does not occur in real text."""
    return f"{SPECIAL_TOKEN_SENTINEL}{token_id}{SPECIAL_TOKEN_SENTINEL[::-1]}"
