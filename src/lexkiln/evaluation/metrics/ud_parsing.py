"""The metrics of the CoNLL 2018 shared task. Each is an F1 in which only correctly segmented words can be correct."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from lexkiln.evaluation.metrics.classification import compute_f1

_FUNCTIONAL_RELATIONS = {"aux", "cop", "mark", "det", "clf", "case", "cc"}
_CONTENT_RELATIONS = {
    *("nsubj", "obj", "iobj", "csubj", "ccomp", "xcomp", "obl", "vocative", "expl", "dislocated", "advcl", "advmod"),
    *("discourse", "nmod", "appos", "nummod", "acl", "amod", "conj", "fixed", "flat", "compound", "list", "parataxis"),
    *("orphan", "goeswith", "reparandum", "root", "dep"),
}
_UNIVERSAL_FEATURES = {
    *("PronType", "NumType", "Poss", "Reflex", "Foreign", "Abbr", "Gender", "Animacy", "Number", "Case", "Definite"),
    *("Degree", "VerbForm", "Mood", "Tense", "Aspect", "Voice", "Evident", "Polarity", "Person", "Polite"),
}
_METRIC_NAMES = ("token_f1", "word_f1", "upos", "xpos", "feats", "lemmas", "uas", "las", "mlas", "blex")
CharacterSpan = tuple[int, int]
WordFields = Sequence[Any]  # form, lemma, UPOS, XPOS, features, head, relation, and whether the word starts a token


def compute_parsing_metrics(
    sentence_pairs: Iterable[tuple[Sequence[WordFields], Sequence[WordFields]]],
) -> dict[str, float]:
    """Return each metric, given the gold and predicted words of each sentence. Both must spell the same text."""
    correct_counts = Counter[str]()
    predicted_counts = Counter[str]()
    gold_counts = Counter[str]()
    for gold_words, predicted_words in sentence_pairs:
        gold = _collect_annotations(gold_words, set())
        spans_without_lemma = {span for span, lemma in gold["lemmas"] if lemma == "_"}
        predicted = _collect_annotations(predicted_words, spans_without_lemma)
        for name in _METRIC_NAMES:
            correct_counts[name] += len(gold[name] & predicted[name])
            predicted_counts[name] += len(predicted[name])
            gold_counts[name] += len(gold[name])
    return {name: compute_f1(correct_counts[name], predicted_counts[name], gold_counts[name]) for name in gold_counts}


def _collect_annotations(words: Sequence[WordFields], spans_without_lemma: set[CharacterSpan]) -> dict[str, set[Any]]:
    """Return the set of (word span, value) pairs that each metric compares; for `token_f1`, the set of token spans.

    A span counts characters in the text without whitespace. Predicted lemmas at `spans_without_lemma` are ignored.
    """
    forms, lemmas, upos, xpos, feats, heads, relations, opens_token = zip(*words, strict=True)
    spans = list(itertools.pairwise(itertools.accumulate((len("".join(form.split())) for form in forms), initial=0)))
    relations = tuple(relation.partition(":")[0] for relation in relations)  # Subtypes are not scored.
    feats = tuple(map(_parse_universal_features, feats))
    functional_children = defaultdict(list)  # by the 1-based index of the head
    for index, relation in enumerate(relations):
        if relation in _FUNCTIONAL_RELATIONS:
            functional_children[heads[index]].append((spans[index], relation, upos[index], feats[index]))
    annotations: dict[str, set[Any]] = {name: set() for name in _METRIC_NAMES}
    token_starts = [start for start, _ in itertools.compress(spans, opens_token)]
    annotations["token_f1"].update(itertools.pairwise([*token_starts, spans[-1][1]]))
    for index, span in enumerate(spans):
        head_span = spans[heads[index] - 1] if heads[index] else None
        lemma = "_" if span in spans_without_lemma else lemmas[index]
        labeled_arc = (head_span, relations[index])
        values = {
            "word_f1": None,
            "upos": upos[index],
            "xpos": xpos[index],
            "feats": feats[index],
            "lemmas": lemma,
            "uas": head_span,
            "las": labeled_arc,
        }
        if relations[index] in _CONTENT_RELATIONS:
            values["mlas"] = (labeled_arc, upos[index], feats[index], tuple(functional_children[index + 1]))
            values["blex"] = (labeled_arc, lemma)
        for name, value in values.items():
            annotations[name].add((span, value))
    return annotations


def _parse_universal_features(feats: str) -> frozenset[str]:
    return frozenset(feature for feature in feats.split("|") if feature.partition("=")[0] in _UNIVERSAL_FEATURES)
