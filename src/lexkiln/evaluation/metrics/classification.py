"""Classification and regression metrics. An undefined metric, such as the correlation with a constant, is 0."""

from collections.abc import Sequence

import numpy as np


def compute_confusion_matrix(targets: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return counts of shape [class_count, class_count], indexed by the true class and then the predicted class."""
    return np.bincount(targets * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def convert_confusion_matrix_to_dict(confusion: np.ndarray, class_names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Return the nonzero counts of `confusion`, keyed by the true class and then the predicted class."""
    return {
        true_name: {class_names[index]: int(row[index]) for index in row.nonzero()[0]}
        for true_name, row in zip(class_names, confusion, strict=True)
    }


def compute_classification_metrics(confusion: np.ndarray) -> dict[str, float]:
    """Return the metrics of a confusion matrix. `macro_f1` omits classes that are neither true nor predicted."""
    confusion = confusion.astype(np.float64)
    true_counts = confusion.sum(1)
    predicted_counts = confusion.sum(0)
    total = confusion.sum()
    covariance = confusion.trace() * total - true_counts @ predicted_counts
    std_product = np.sqrt((total**2 - true_counts @ true_counts) * (total**2 - predicted_counts @ predicted_counts))
    return {
        "accuracy": float(confusion.trace() / total),
        "macro_f1": float(compute_per_class_f1(confusion)[true_counts + predicted_counts > 0].mean()),
        "matthews_correlation": float(covariance / std_product) if std_product else 0.0,
    }


def compute_per_class_f1(confusion: np.ndarray) -> np.ndarray:
    return 2 * confusion.diagonal() / np.maximum(confusion.sum(0) + confusion.sum(1), 1)


def compute_f1(correct_count: int, predicted_count: int, true_count: int) -> float:
    return 2 * correct_count / (predicted_count + true_count) if correct_count else 0.0


def compute_regression_metrics(targets: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    return {
        "pearson": _compute_pearson(targets, predicted),
        "spearman": _compute_pearson(_compute_ranks(targets), _compute_ranks(predicted)),
        "rmse": float(np.sqrt(np.mean((targets - predicted) ** 2))),
    }


def _compute_pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each value. Tied values get the mean of their ranks."""
    _, inverse_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse_indices]
