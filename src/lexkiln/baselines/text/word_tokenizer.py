"""Splits English and Japanese text into words for the baselines."""

import functools
import unicodedata
from typing import Any, Literal

from pydantic import Field

from lexkiln.config import Config
from lexkiln.data.tokenization.word_pattern import compile_word_pattern
from lexkiln.errors import UserError

_MAX_SUDACHI_CHARACTERS = 4000  # Sudachi accepts at most 49,149 bytes per call.
_WORD_PATTERN = compile_word_pattern(
    split_clitics=False,
    attach_combining_marks=False,
    max_unspaced_length=_MAX_SUDACHI_CHARACTERS,
    special_tokens=["<unk>"],
)


class WordTokenizerConfig(Config):
    """The `words.` keys, and the word tokenizer that they define."""

    split: Literal["auto", "spaces"] = Field(
        "auto",
        description="`auto` applies NFKC normalization and splits text into words, numbers and punctuation, using "
        "Sudachi for Japanese. `spaces` splits only at whitespace, for text that is already tokenized.",
    )
    lowercase: bool = Field(True, description="Convert text to lowercase before it is split into words.")

    def normalize(self, text: str) -> str:
        """Return `text` as it is tokenized. `split=auto` removes differences in character width and accent encoding."""
        if self.split == "auto":
            text = unicodedata.normalize("NFKC", text).replace("’", "'")
        return text.lower() if self.lowercase else text

    def tokenize(self, text: str) -> list[str]:
        """Normalize `text` and split it into words."""
        text = self.normalize(text)
        if self.split == "spaces":
            return text.split()
        words = []
        for match in _WORD_PATTERN.finditer(text):
            if match["unspaced"]:
                words += [morpheme.surface() for morpheme in _load_sudachi_tokenizer().tokenize(match[0])]
            else:
                words.append(match[0])
        return words


@functools.cache
def _load_sudachi_tokenizer() -> Any:
    try:
        import sudachipy

        return sudachipy.Dictionary(dict="small").tokenizer()
    except ModuleNotFoundError:
        raise UserError(
            "splitting Japanese text into words requires Sudachi; run `pip install 'lexkiln[baselines]'`, "
            "or set words.split=spaces if the text has spaces between words"
        ) from None
