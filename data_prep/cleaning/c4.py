"""C4's rules for pages and their lines (Raffel et al., 2020, section 2.2), without its list of banned words."""

import re
from collections import Counter
from collections.abc import Iterator

from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult
from lexkiln.text_utils import is_unspaced

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed|編集|要出典)\]")
_SENTENCE_BREAK = re.compile(r"[.!?][\"'”’)]?\s+\S|[。！？](?=[^」』）。！？])")
_BOILERPLATE_PHRASES = (
    *("javascript", "terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"),
    *("利用規約", "プライバシーポリシー", "cookieを使用", "クッキーを使用", "無断転載"),
)
_SENTENCE_ENDS = tuple(".!?\"'”’。！？」』")
_MIN_LINE_WORDS = 3
_MIN_SENTENCES = 5
_MAX_WORD_CHARACTERS = 1000


def filter_c4(texts: list[str], edit_counts: Counter[str]) -> Iterator[FilterResult]:
    """Remove citation marks and non-content lines, and drop placeholder text, code and pages with few sentences."""
    for text in texts:
        lowercase_text = text.lower()
        is_spaced = not is_unspaced(text)
        boilerplate_phrases = [phrase for phrase in _BOILERPLATE_PHRASES if phrase in lowercase_text]
        lines = [line for line in _CITATION.sub("", text).splitlines() if line and not line.isspace()]
        content_lines = [line for line in lines if _is_content_line(line, boilerplate_phrases, is_spaced)]
        page = "\n".join(content_lines)
        if "lorem ipsum" in lowercase_text:
            yield DropDecision("c4_lorem_ipsum")
        elif "{" in page:
            yield DropDecision("c4_code")
        elif len(content_lines) < _MIN_SENTENCES and _count_sentences(content_lines) < _MIN_SENTENCES:
            yield DropDecision("c4_few_sentences")
        else:
            edit_counts["lines_removed"] += len(lines) - len(content_lines)
            yield page


def filter_terminal_punctuation(texts: list[str], edit_counts: Counter[str]) -> Iterator[FilterResult]:
    """Keep only lines that end a sentence. This is C4's strictest rule: it removes menus, headings and lists."""
    for text in texts:
        lines = [line for line in map(str.rstrip, text.splitlines()) if line]
        sentence_lines = [line for line in lines if line.endswith(_SENTENCE_ENDS) and not line.endswith("...")]
        if sentence_lines:
            edit_counts["lines_removed"] += len(lines) - len(sentence_lines)
            yield "\n".join(sentence_lines)
        else:
            yield DropDecision("sentences_none")


def _is_content_line(line: str, boilerplate_phrases: list[str], is_spaced: bool) -> bool:
    """Return True if `line` is kept. The word rules apply only if both the document and the line use spaces."""
    if boilerplate_phrases and any(map(line.lower().__contains__, boilerplate_phrases)):
        return False
    if is_spaced and len(line) > _MAX_WORD_CHARACTERS and max(map(len, line.split())) > _MAX_WORD_CHARACTERS:
        return is_unspaced(line)
    return not is_spaced or len(line.split(maxsplit=_MIN_LINE_WORDS)) >= _MIN_LINE_WORDS or is_unspaced(line)


def _count_sentences(lines: list[str]) -> int:
    return sum(1 + len(_SENTENCE_BREAK.findall(line)) for line in lines)
