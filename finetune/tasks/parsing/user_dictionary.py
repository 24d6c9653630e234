"""The user dictionary (task.dictionary): words that the parser never splits, with optional tags and lemmas."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lexkiln.config import format_suggestion
from lexkiln.data.io.files import find_files
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.tables import read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import compute_unspaced_fraction, is_combining_mark

_DEFAULT_COLUMNS = ("form", "upos", "lemma")  # for a file without a header


class UserDictionaryEntry(NamedTuple):
    """The constraints that the dictionary puts on one word."""

    lemma: str | None
    allowed_tag_mask: np.ndarray  # [tag_count]: True for the model's tags that match the entry's UPOS and XPOS


class UserDictionary:
    """The entries of a dictionary table, validated against the model's `tags`. It is empty if `path` is None."""

    def __init__(self, path: str | Path | None, encoding: str, tags: Sequence[str]) -> None:
        self._entries: dict[str, UserDictionaryEntry] = {}
        self._model_upos, self._model_xpos = np.array([tag.split()[:2] for tag in tags]).T
        for file_path in find_files([path]) if path else ():
            config = ExampleReadConfig(encoding=encoding)
            table = read_table(file_path, config, Counter(), lambda names: "form" in names, _DEFAULT_COLUMNS)
            for location, row in table.rows:
                self._add_entry(location, row)
        self._form_lengths = sorted(set(map(len, self._entries)), reverse=True)

    def _add_entry(self, source_location: str, row: dict[str, Any]) -> None:
        form, upos, xpos, lemma = (str(row.get(name) or "").strip() for name in ("form", "upos", "xpos", "lemma"))
        if not form:
            raise UserError(f"{source_location}: the column 'form' is empty")
        allowed_tag_mask = np.ones(len(self._model_upos), bool)
        if upos:
            allowed_tag_mask &= self._model_upos == upos.upper()
        if xpos:
            allowed_tag_mask &= self._model_xpos == xpos
        if not allowed_tag_mask.any():
            valid_upos = sorted(set(self._model_upos.tolist()))
            hint = format_suggestion(upos, valid_upos) if upos and upos.upper() not in valid_upos else "check its xpos"
            tag = f"{upos} {xpos}".strip()
            raise UserError(f"{source_location}: the model has no tag {tag!r}; {hint}")
        self._entries[form] = UserDictionaryEntry(lemma or None, allowed_tag_mask)

    def find_matches(self, text: str) -> Iterator[tuple[range, UserDictionaryEntry]]:
        """Yield the span and entry of each leftmost-longest match in `text`.

        A match never starts or ends inside a word of a script that is written with spaces.
        """
        start = 0
        while self._entries and start < len(text):
            stop = self._find_longest_match(text, start)
            if stop and _can_split_at(text, start):
                yield range(start, stop), self._entries[text[start:stop]]
                start = stop
            else:
                start += 1

    def _find_longest_match(self, text: str, start: int) -> int | None:
        """Return the stop offset of the longest entry that begins at `start`, or None."""
        for length in self._form_lengths:
            stop = start + length
            if stop <= len(text) and text[start:stop] in self._entries and _can_split_at(text, stop):
                return stop
        return None


def _can_split_at(text: str, offset: int) -> bool:
    """Return False if `offset` is before a combining mark, or inside a word of a script that is written with spaces."""
    if not 0 < offset < len(text):
        return True
    adjacent_characters = text[offset - 1 : offset + 1]
    is_inside_word = adjacent_characters.isalnum() and not compute_unspaced_fraction(adjacent_characters)
    return not (is_inside_word or is_combining_mark(text[offset]))
