"""Word and character error rates for speech recognition."""

import re
from collections.abc import Sequence

import numpy as np

from lexkiln.text_utils import UNSPACED_SCRIPT_RANGES

_SPACE_IN_JAPANESE = re.compile(f"(?<=[{UNSPACED_SCRIPT_RANGES}]) | (?=[{UNSPACED_SCRIPT_RANGES}])")


def compute_edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the Levenshtein distance between two sequences of words or characters."""
    hypothesis_items = np.array(list(hypothesis), object)
    positions = np.arange(len(hypothesis) + 1)
    distances = positions  # One row of the dynamic programming table is kept.
    for item in reference:
        with_deletion = distances[1:] + 1
        with_substitution = distances[:-1] + (hypothesis_items != item)
        distances = np.append(distances[0] + 1, np.minimum(with_deletion, with_substitution))
        distances = np.minimum.accumulate(distances - positions) + positions  # A prefix minimum covers all insertions.
    return int(distances[-1])


def compute_transcript_metrics(
    references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Return the utterance accuracy, WER and CER, given the words of each utterance.

    The CER counts the spaces between words, except next to Japanese characters.
    """
    reference_texts = list(map(_join_words, references))
    hypothesis_texts = list(map(_join_words, hypotheses))
    is_exact = [expected == actual for expected, actual in zip(reference_texts, hypothesis_texts, strict=True)]
    return {
        "accuracy": float(np.mean(is_exact)),
        "wer": _compute_error_rate(references, hypotheses),
        "cer": _compute_error_rate(reference_texts, hypothesis_texts),
    }


def _join_words(words: Sequence[str]) -> str:
    return _SPACE_IN_JAPANESE.sub("", " ".join(words))


def _compute_error_rate(references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]) -> float:
    return sum(map(compute_edit_distance, references, hypotheses, strict=True)) / sum(map(len, references))
