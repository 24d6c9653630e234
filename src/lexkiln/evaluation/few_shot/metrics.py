"""Turns the log-likelihoods of a task's requests into predictions, metrics and standard errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lexkiln.evaluation.few_shot.tasks import FewShotExample


@dataclass(frozen=True)
class FewShotScores:
    metrics: dict[str, float]  # All are NaN unless every log-likelihood is finite.
    standard_errors: dict[str, float]  # empty for a single example
    predictions: list[dict[str, Any]]
    truncated_count: int  # the examples whose prompt the model could not read in full


def compute_choice_scores(
    examples: Sequence[FewShotExample], loglikelihoods: np.ndarray, is_truncated: np.ndarray, normalizes: bool
) -> FewShotScores:
    """Score the most likely choices. The arrays have one element for each choice of each example.

    If `normalizes`, `accuracy_norm` ranks the choices by their log-likelihood per character.
    """
    offsets = np.cumsum([0, *(len(example.choices) for example in examples)])
    predictions = []
    for example, values in zip(examples, np.split(loglikelihoods, offsets[1:-1]), strict=True):
        prediction = {
            "location": example.location,
            "choices": list(example.choices),
            "loglikelihoods": values.tolist(),
            "answer": example.answer_index,
            "predicted": int(values.argmax()),
        }
        if normalizes:
            lengths = np.array([len(choice) for choice in example.choices])
            with np.errstate(divide="ignore", invalid="ignore"):  # An empty choice gets -inf.
                prediction["predicted_norm"] = int((values / lengths).argmax())
        predictions.append(prediction)
    keys = {"accuracy": "predicted"} | ({"accuracy_norm": "predicted_norm"} if normalizes else {})
    estimates = {name: _estimate_mean([row[key] == row["answer"] for row in predictions]) for name, key in keys.items()}
    truncated_count = int(np.logical_or.reduceat(is_truncated, offsets[:-1]).sum())
    return _build_scores(estimates, predictions, loglikelihoods, truncated_count)


def compute_completion_scores(
    examples: Sequence[FewShotExample], loglikelihoods: np.ndarray, is_greedy: np.ndarray, is_truncated: np.ndarray
) -> FewShotScores:
    """Score one continuation for each example. The perplexity is per continuation, and not per token."""
    predictions = [
        {"location": example.location, "target": example.choices[0], "loglikelihood": value, "is_greedy": is_correct}
        for example, value, is_correct in zip(examples, loglikelihoods.tolist(), is_greedy.tolist(), strict=True)
    ]
    loss, loss_error = _estimate_mean(-loglikelihoods)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    # The standard error of exp(x) is exp(x) times that of x, to first order (the delta method).
    estimates = {"accuracy": _estimate_mean(is_greedy), "perplexity": (perplexity, perplexity * loss_error)}
    return _build_scores(estimates, predictions, loglikelihoods, int(is_truncated.sum()))


def _estimate_mean(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Return the mean of `values` and its standard error, which is NaN for a single value."""
    standard_deviation = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
    return float(np.mean(values)), standard_deviation / math.sqrt(len(values))


def _build_scores(
    estimates: dict[str, tuple[float, float]],
    predictions: list[dict[str, Any]],
    loglikelihoods: np.ndarray,
    truncated_count: int,
) -> FewShotScores:
    if not np.isfinite(loglikelihoods).all():  # An argmax over NaN would pass for a chance-level accuracy.
        return FewShotScores(dict.fromkeys(estimates, math.nan), {}, predictions, truncated_count)
    metrics = {name: value for name, (value, _) in estimates.items()}
    standard_errors = {name: error for name, (_, error) in estimates.items() if not math.isnan(error)}
    return FewShotScores(metrics, standard_errors, predictions, truncated_count)
