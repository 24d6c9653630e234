"""Aozora Bunko's accent separation notation, which spells `été` as `〔e'te'〕` because Shift_JIS lacks the letters.

The specification is https://www.aozora.gr.jp/accent_separation.html.
"""

import re
import unicodedata

# For each ASCII mark, its combining character and the letters that take it.
_DIACRITICS = {
    "`": ("\N{COMBINING GRAVE ACCENT}", "aeinou"),
    "'": ("\N{COMBINING ACUTE ACCENT}", "aceilmnorsuyz"),
    "^": ("\N{COMBINING CIRCUMFLEX ACCENT}", "aceghijosu"),
    "~": ("\N{COMBINING TILDE}", "aeinou"),
    ":": ("\N{COMBINING DIAERESIS}", "aeiouy"),
    "&": ("\N{COMBINING RING ABOVE}", "au"),
    "_": ("\N{COMBINING MACRON}", "aeiou"),
    ",": ("\N{COMBINING CEDILLA}", "cst"),
}
_LETTERS = {
    letter + mark: unicodedata.normalize("NFC", letter + combining_character)
    for mark, (combining_character, letters) in _DIACRITICS.items()
    for letter in letters + letters.upper()
}
_LETTERS |= {"d/": "đ", "D/": "Đ", "h/": "ħ", "i/": "ɨ", "l/": "ł", "L/": "Ł", "o/": "ø", "O/": "Ø"}
_LETTERS |= {"ae&": "æ", "AE&": "Æ", "oe&": "œ", "OE&": "Œ", "s&": "ß", "!@": "¡", "?@": "¿"}

# The notation does not escape punctuation. These are French elisions, English possessives and commas after a word.
_PUNCTUATION = r"(?i:(?:\b[clmns]|qu)'(?=[aeiouyh])|[clmnrz]'(?=s\b)|[cst],(?![a-z]))"
_SEQUENCE = re.compile(f"{_PUNCTUATION}|({'|'.join(map(re.escape, _LETTERS))})")
_BRACKETED_LATIN_TEXT = re.compile(r"〔([^〔〕ぁ-ゖァ-ヺ一-鿿]+)〕")


def compose_accents(line: str) -> str:
    """Return `line` with its accented letters composed. Brackets that contain no separated accent are kept."""
    return _BRACKETED_LATIN_TEXT.sub(_compose_span, line)


def _compose_span(span: re.Match[str]) -> str:
    composed = _SEQUENCE.sub(lambda sequence: _LETTERS[sequence[1]] if sequence[1] else sequence[0], span[1])
    return span[0] if composed == span[1] else composed
