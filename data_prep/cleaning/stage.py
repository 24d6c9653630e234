"""The interface of a cleaning stage."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np


class DropDecision(NamedTuple):
    """The reason for dropping a document."""

    reason: str  # It begins with the name of its stage, by which the report groups the reasons.
    detail: str = ""


FilterResult = str | DropDecision  # A string is the text that is passed to the next stage.
# A stage returns one result for each text, and adds its edits to the counter by type.
CleaningStage = Callable[[list[str], Counter[str]], Iterable[FilterResult]]


def find_first_violation(texts: list[str], violations: Mapping[str, np.ndarray]) -> list[FilterResult]:
    """Return each text, or the first reason whose mask in `violations`, of shape [len(texts)], is True for it."""
    reasons = list(violations)
    is_violated = np.array(list(violations.values()))
    reason_indices = np.where(is_violated.any(0), is_violated.argmax(0), -1).tolist()
    return [
        text if index < 0 else DropDecision(reasons[index]) for text, index in zip(texts, reason_indices, strict=True)
    ]
