"""Unicode helpers: detection of scripts that are written without spaces, combining marks, and name normalization."""

import re
import unicodedata

# The body of a regex character class for the scripts that have no spaces between words: Thai, Lao, kana and kanji.
UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u3005\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f\U00020000-\U0003134f"
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPT_RANGES}]")
_UNSPACED_FRACTION_THRESHOLD = 0.1
_SAMPLE_CHARACTER_COUNT = 500
_HALF_WIDTH_VOICING_MARKS = "ﾞﾟ"  # Unicode classifies them as letters


def compute_unspaced_fraction(text: str) -> float:
    """Return the fraction of the characters of `text` that belong to scripts without spaces between words."""
    return 0.0 if text.isascii() else len(_UNSPACED_CHARACTER.findall(text)) / len(text)


def is_unspaced(text: str) -> bool:
    """Return True if so much of `text` is in unspaced scripts that splitting on spaces does not yield its words.

    A long text is sampled at an odd stride.
    """
    if text.isascii():
        return False
    stride = (len(text) // _SAMPLE_CHARACTER_COUNT) | 1
    return compute_unspaced_fraction(text[::stride]) > _UNSPACED_FRACTION_THRESHOLD


def is_combining_mark(character: str) -> bool:
    """Return True if `character` modifies the previous character, as an accent or a kana voicing mark does."""
    return unicodedata.category(character)[0] == "M" or character in _HALF_WIDTH_VOICING_MARKS


def normalize_name(name: str) -> str:
    """Return `name` in a form that ignores letter case, character width and white space, for comparing labels."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
