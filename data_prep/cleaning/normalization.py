"""Normalizes Unicode and white space, so that texts which look the same have the same code points."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult

# Control characters, soft hyphens, zero-width spaces and BOMs. Joiners are kept, because emoji and Persian need them.
_INVISIBLE_CHARACTERS = re.compile("[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u2060\ufeff]")
_LINE_ENDS = ("\r\n", "\r", "\v", "\f", "\x85", "\u2028", "\u2029")


def normalize_texts(
    form: Literal["NFC", "NFKC"], texts: list[str], edit_counts: Counter[str]
) -> Iterator[FilterResult]:
    """Apply the Unicode normalization `form`, unify line ends, and remove invisible characters and trailing spaces."""
    for original in texts:
        text = _INVISIBLE_CHARACTERS.sub("", original)
        for line_end in _LINE_ENDS:
            text = text.replace(line_end, "\n")
        text = "\n".join(map(str.rstrip, unicodedata.normalize(form, text).split("\n"))).strip("\n")
        edit_counts["documents_normalized"] += text != original
        yield text or DropDecision("normalize_empty")
