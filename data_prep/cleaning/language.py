"""Identifies a document's language with py3langid's model."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult
from lexkiln.errors import UserError

_EXCERPT_COUNT = 4
_EXCERPT_CHARACTERS = 150


@functools.cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def validate_language_codes(raw_codes: Collection[str]) -> frozenset[str]:
    """Return `raw_codes` in lowercase. Raise UserError if the model does not know one of them."""
    codes = frozenset(map(str.lower, raw_codes))
    if unknown_codes := sorted(codes.difference(_load_identifier().labels)):
        raise UserError(f"clean.languages takes ISO 639 codes such as en and ja, not {unknown_codes[0]!r}")
    return codes


def detect_language(text: str) -> str:
    """Return the ISO 639 code of `text`, from evenly spaced excerpts, as a web page often begins and ends in menus."""
    if len(text) > _EXCERPT_COUNT * _EXCERPT_CHARACTERS:
        radius = _EXCERPT_CHARACTERS // 2
        centers = (len(text) * (2 * index + 1) // (2 * _EXCERPT_COUNT) for index in range(_EXCERPT_COUNT))
        text = " ".join(text[center - radius : center + radius] for center in centers)
    return _load_identifier().classify(text)[0]


def filter_languages(codes: frozenset[str], texts: list[str], edit_counts: Counter[str]) -> Iterator[FilterResult]:
    """Drop each of `texts` whose language is not in `codes`."""
    for text in texts:
        language = detect_language(text)
        yield text if language in codes else DropDecision("language", language)
