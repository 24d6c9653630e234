"""Compares each metric with the library or the official script that defines it."""

import io
import itertools
import random
import warnings

import numpy as np
import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities
from torchmetrics.functional.text import squad
from udtools import udeval

from lexkiln.data.labeled.conllu import ConlluWord, format_conllu_sentence
from lexkiln.evaluation.metrics.classification import (
    compute_classification_metrics,
    compute_confusion_matrix,
    compute_per_class_f1,
    compute_regression_metrics,
)
from lexkiln.evaluation.metrics.ner import compute_entity_metrics, convert_to_iob2, extract_entities
from lexkiln.evaluation.metrics.squad import compute_answer_metrics, find_best_null_threshold
from lexkiln.evaluation.metrics.ud_parsing import compute_parsing_metrics

CLASS_COUNT = 4
CLASS_INDICES = st.integers(0, CLASS_COUNT - 1)
LABEL_PAIRS = st.lists(st.tuples(CLASS_INDICES, CLASS_INDICES), min_size=2, max_size=30)
TAGS = st.sampled_from(["O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("PER", "creative-work"))])
# The gold tags and the predicted tags of each sentence.
TAG_SEQUENCE_PAIRS = st.lists(
    st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=12).map(
        lambda tag_pairs: tuple(map(list, zip(*tag_pairs, strict=True)))
    ),
    min_size=1,
    max_size=4,
)
ANSWERS = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "dog's", "-", "an.", "théa"]), max_size=4).map(" ".join)


@given(LABEL_PAIRS)
def test_classification_metrics_match_sklearn(label_pairs):
    targets, predicted = np.array(label_pairs).T
    with warnings.catch_warnings(action="ignore"):
        expected = {
            "accuracy": sklearn.metrics.accuracy_score(targets, predicted),
            "macro_f1": sklearn.metrics.f1_score(targets, predicted, average="macro"),
            "matthews_correlation": sklearn.metrics.matthews_corrcoef(targets, predicted),
        }
        expected_class_1_f1 = sklearn.metrics.f1_score(targets == 1, predicted == 1)
    confusion = compute_confusion_matrix(targets, predicted, CLASS_COUNT)
    assert compute_classification_metrics(confusion) == pytest.approx(expected)
    assert compute_per_class_f1(confusion)[1] == pytest.approx(expected_class_1_f1)


@given(LABEL_PAIRS)
def test_regression_metrics_match_scipy_and_sklearn(label_pairs):
    targets, predicted = np.array(label_pairs).T
    with warnings.catch_warnings(action="ignore"):
        expected = {
            "pearson": np.nan_to_num(scipy.stats.pearsonr(targets, predicted)[0]),
            "spearman": np.nan_to_num(scipy.stats.spearmanr(targets, predicted)[0]),
            "rmse": sklearn.metrics.root_mean_squared_error(targets, predicted),
        }
    assert compute_regression_metrics(targets, predicted) == pytest.approx(expected, abs=1e-9)


@given(TAG_SEQUENCE_PAIRS)
def test_entity_metrics_match_seqeval(tag_pairs):
    gold, predicted = map(list, zip(*tag_pairs, strict=True))
    expected = {
        name: getattr(seqeval.metrics, f"{name}_score")(gold, predicted, zero_division=0)
        for name in ("f1", "precision", "recall")
    }
    assert compute_entity_metrics(tag_pairs)[0] == pytest.approx(expected)


@given(TAG_SEQUENCE_PAIRS)
def test_convert_to_iob2_preserves_entity_metrics(tag_pairs):
    converted_pairs = [(convert_to_iob2(gold), predicted) for gold, predicted in tag_pairs]
    assert compute_entity_metrics(converted_pairs) == compute_entity_metrics(tag_pairs)


@pytest.mark.parametrize(
    ("template", "prefixes"),
    [
        ("{prefix}", "BIES"),
        ("{prefix}", "BILU"),
        ("{prefix}_{type}", "BIES"),
        ("{prefix}-{type}", "BILU"),
        ("{prefix}-{type}", "bmes"),
        ("{type}-{prefix}", "BIES"),
    ],
)
@given(st.lists(TAGS, min_size=1, max_size=12))
def test_extract_entities_matches_seqeval_in_any_tag_format(template, prefixes, tags):
    prefix_map = dict(zip("BIES", prefixes, strict=True))
    formatted_tags = [tag if tag == "O" else template.format(prefix=prefix_map[tag[0]], type=tag[2:]) for tag in tags]
    has_types = "type" in template
    expected = get_entities(tags if has_types else [tag[0] for tag in tags])
    assert extract_entities(formatted_tags) == [
        (start, end + 1, entity_type if has_types else "ENTITY") for entity_type, start, end in expected
    ]


@given(ANSWERS, st.lists(ANSWERS, max_size=3))
def test_english_answer_metrics_match_torchmetrics(predicted_answer, gold_answers):
    # SQuAD 2.0 ignores a gold answer that consists only of articles and punctuation.
    references = [answer for answer in gold_answers if set(answer.split()) - {"The", "a", "-", "an."}] or [""]
    target = {"id": "1", "answers": {"text": references, "answer_start": [0] * len(references)}}
    percentages = squad({"id": "1", "prediction_text": predicted_answer}, target)
    expected = [percentages[name].item() / 100 for name in ("exact_match", "f1")]
    actual = compute_answer_metrics(predicted_answer, gold_answers, by_character=False, allow_no_answer=True)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicted_answer", "gold_answer", "expected"),
    [
        ("東京都", "東京", (0, pytest.approx(0.8))),
        ("ﾊﾞｽ。", "バス", (1, 1)),
        ("ハ\u3099 ス", "バス", (1, 1)),
        ("ハス", "バス", (0, 0.5)),
    ],
)
def test_japanese_answer_metrics_compare_normalized_characters(predicted_answer, gold_answer, expected):
    assert compute_answer_metrics(predicted_answer, [gold_answer], by_character=True, allow_no_answer=False) == expected


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(-2, 2)), min_size=1, max_size=20))
def test_null_threshold_matches_exhaustive_search(questions):
    null_score_diffs, answer_gains = np.array(questions, float).T

    def compute_total_gain(threshold):
        return answer_gains[null_score_diffs <= threshold].sum()

    best_threshold = find_best_null_threshold(null_score_diffs, answer_gains)
    assert compute_total_gain(best_threshold) == max(map(compute_total_gain, range(-6, 6)))


def generate_random_parse(text, rng):
    """Return a random segmentation and tree for `text`, similar enough to another one that every score is above 0."""
    boundaries = sorted({0, len(text), *(index for index in range(len(text)) if index % 2 == 0 or rng.random() < 0.15)})
    words = []
    for word_id, (start, stop) in enumerate(itertools.pairwise(boundaries), 1):
        head = 0 if word_id == 1 else rng.choice([1, word_id - 1])
        relation = rng.choice(["nsubj", "nsubj:pass", "case", "punct"]) if head else "root"
        feats = rng.choice(["_", "Number=Sing", "Number=Sing|Typo=Yes"])
        lemma = rng.choice("a_b")
        upos = rng.choice(["X", "X", "NOUN"])
        xpos = rng.choice("pq")
        words.append(ConlluWord(text[start:stop], lemma, upos, xpos, feats, head, relation))
    return [word._replace(opens_token=index == 0 or rng.random() < 0.9) for index, word in enumerate(words)]


def convert_to_udeval_treebank(texts, parses):
    content = "".join(map(format_conllu_sentence, range(len(texts)), texts, parses, strict=True))
    return udeval.load_conllu(io.StringIO(content), "", {})


@pytest.mark.parametrize("seed", range(3))
def test_parsing_metrics_match_udeval(seed):
    rng = random.Random(seed)
    texts = ["abcdefghijklmnop"[:length] for length in range(1, 17)] * 5
    gold = [generate_random_parse(text, rng) for text in texts]
    predicted = [generate_random_parse(text, rng) for text in texts]
    official = udeval.evaluate(convert_to_udeval_treebank(texts, gold), convert_to_udeval_treebank(texts, predicted))
    official_names = ["Tokens", "Words", "UPOS", "XPOS", "UFeats", "Lemmas", "UAS", "LAS", "MLAS", "BLEX"]
    metrics = compute_parsing_metrics(zip(gold, predicted, strict=True))
    assert list(metrics.values()) == pytest.approx([official[name].f1 for name in official_names])
    assert 0 < official["MLAS"].f1 < official["Words"].f1 < 1
