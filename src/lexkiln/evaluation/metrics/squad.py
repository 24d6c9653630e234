"""SQuAD's exact match and F1, over words for English and over characters for text without spaces."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lexkiln.evaluation.metrics.classification import compute_f1
from lexkiln.text_utils import normalize_name

_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_TIE_TOLERANCE = 1e-9


def _tokenize_answer(answer: str, by_character: bool) -> list[str]:
    """Return the normalized characters of `answer`, or its lowercase words without articles and punctuation."""
    if by_character:
        return list(normalize_name(answer).replace(" ", "").rstrip("。"))
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_REMOVE_PUNCTUATION)).split()


def compute_answer_metrics(
    predicted_answer: str, gold_answers: Sequence[str], by_character: bool, allow_no_answer: bool
) -> tuple[float, float]:
    """Return the exact match and the F1 of `predicted_answer`, each maximized over `gold_answers`.

    If `allow_no_answer` (SQuAD 2.0), an empty prediction is correct for a question that has no gold answer.
    """
    predicted = _tokenize_answer(predicted_answer, by_character)
    references = [_tokenize_answer(answer, by_character) for answer in gold_answers]
    if allow_no_answer:
        references = [tokens for tokens in references if tokens]
        if not references:
            return float(not predicted), float(not predicted)
    f1_scores = [
        compute_f1((Counter(predicted) & Counter(tokens)).total(), len(predicted), len(tokens)) for tokens in references
    ]
    return float(predicted in references), max(f1_scores)


def find_best_null_threshold(null_score_diffs: np.ndarray, answer_gains: np.ndarray) -> float:
    """Return the threshold that maximizes the total score. Of several such thresholds, return the closest to 0.

    A question gets no answer if its entry in `null_score_diffs` is above the threshold. `answer_gains` holds each
    question's score when it is answered, minus its score when it is not.
    """
    diffs, inverse_indices = np.unique(null_score_diffs, return_inverse=True)
    thresholds = np.concatenate([[diffs[0] - 1], (diffs[:-1] + diffs[1:]) / 2, [diffs[-1] + 1]])
    total_gains = np.concatenate([[0.0], np.bincount(inverse_indices, answer_gains).cumsum()])
    best_thresholds = thresholds[total_gains >= total_gains.max() - _TIE_TOLERANCE]
    return float(best_thresholds[np.abs(best_thresholds).argmin()])
