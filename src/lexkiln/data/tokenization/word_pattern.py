"""The regular expression that splits raw English and Japanese text into words, for taggers and baselines."""

import re
from collections.abc import Sequence

from lexkiln.text_utils import UNSPACED_SCRIPT_RANGES

_COMBINING_MARKS = "[\u0300-\u036f\u3099\u309a\uff9e\uff9f]*"  # accents and Japanese voicing marks
_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPT_RANGES}]"
_NUMBER = r"\d+(?:[.,:]\d+)+"
_NEGATION_CLITIC = r"n['’]t\b"
_OTHER_CLITICS = r"(?<=\w)['’](?:s|re|ve|ll|d|m)\b"


def compile_word_pattern(
    *, split_clitics: bool, attach_combining_marks: bool, max_unspaced_length: int, special_tokens: Sequence[str] = ()
) -> re.Pattern[str]:
    """Return a pattern whose matches are the words of a text. Stored models depend on the exact matches.

    In order of precedence, a match is a sequence of up to `max_unspaced_length` Japanese characters (the group
    `unspaced`), one of `special_tokens`, a number with separators, a word, or any other non-space character.
    If `split_clitics`, `don't` becomes `do` and `n't`, as in the Penn Treebank; otherwise it is one word.
    If `attach_combining_marks`, a combining mark is part of the match that precedes it.
    """
    marks = _COMBINING_MARKS if attach_combining_marks else ""
    if split_clitics:
        words = [_NEGATION_CLITIC, _OTHER_CLITICS, f"(?:(?!{_NEGATION_CLITIC}){_WORD_CHARACTER}{marks})+"]
    else:
        words = [f"(?:{_WORD_CHARACTER}{marks})+(?:'[a-z]+)?"]
    unspaced = f"(?P<unspaced>[{UNSPACED_SCRIPT_RANGES}]{{1,{max_unspaced_length}}})"
    alternatives = "|".join([unspaced, *map(re.escape, special_tokens), _NUMBER, *words, r"\S"])
    return re.compile(f"(?:{alternatives}){marks}", re.IGNORECASE if split_clitics else re.NOFLAG)
