"""Lemmatization by lookup among the training words, with suffix replacement rules for unseen words."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LexiconEntry = tuple[str, str, str]  # form, tag and lemma; the first field of a tag is its UPOS
_RuleKey = tuple[str, bool, str]  # tag, whether the form has uppercase letters, and lowercase suffix
_MAX_SUFFIX_LENGTH = 5


class _SuffixRule(NamedTuple):
    """An edit that converts a form to its lemma."""

    lowercase: bool
    removed_suffix: str
    added_suffix: str


def build_lemma_lexicon(words: Iterable[LexiconEntry]) -> list[LexiconEntry]:
    """Return the most frequent lemma of each form and tag in `words`, in order of decreasing frequency."""
    # In CoNLL-U, the lemma `_` means "not annotated" unless the form is an underscore too.
    counts = Counter((form, tag, lemma) for form, tag, lemma in words if lemma != "_" or form == "_")
    lemmas: dict[tuple[str, str], str] = {}
    for (form, tag, lemma), _ in counts.most_common():
        lemmas.setdefault((form, tag), lemma)
    return [(form, tag, lemma) for (form, tag), lemma in lemmas.items()]


class Lemmatizer:
    """Maps a form and its tag to a lemma."""

    def __init__(self, lexicon: Sequence[LexiconEntry]) -> None:
        self._lemmas: dict[tuple[str, str], str] = {}  # by form and either the full tag or the UPOS
        self._rule_counts: dict[_RuleKey, Counter[_SuffixRule]] = defaultdict(Counter)
        for form, tag, lemma in lexicon:
            self._lemmas[form, tag] = lemma
            self._lemmas.setdefault((form, _get_upos(tag)), lemma)
            rule = _derive_rule(form, lemma)
            for key in _iter_rule_keys(form, tag):
                self._rule_counts[key][rule] += 1

    def __call__(self, form: str, tag: str) -> str:
        """Look up `form`, or apply the most frequent rule of the words with its `tag` and the longest common suffix."""
        if lemma := self._lemmas.get((form, tag)) or self._lemmas.get((form, _get_upos(tag))):
            return lemma
        for key in _iter_rule_keys(form, tag):
            for rule, _ in self._rule_counts.get(key, Counter()).most_common():
                source = form.lower() if rule.lowercase else form
                if source.endswith(rule.removed_suffix) and len(rule.removed_suffix) < len(source):
                    return source.removesuffix(rule.removed_suffix) + rule.added_suffix
        return form


def _get_upos(tag: str) -> str:
    return tag.split()[0]


def _derive_rule(form: str, lemma: str) -> _SuffixRule:
    lowercase = form != form.lower() and lemma == lemma.lower()
    source = form.lower() if lowercase else form
    max_prefix_length = min(len(source), len(lemma))
    mismatch_indices = (index for index in range(max_prefix_length) if source[index] != lemma[index])
    prefix_length = next(mismatch_indices, max_prefix_length)
    return _SuffixRule(lowercase, source[prefix_length:], lemma[prefix_length:])


def _iter_rule_keys(form: str, tag: str) -> Iterator[_RuleKey]:
    """Yield a key for each suffix of `form`, from the longest to the empty one."""
    for length in range(min(_MAX_SUFFIX_LENGTH, len(form)), -1, -1):
        yield tag, form != form.lower(), form[len(form) - length :].lower()
