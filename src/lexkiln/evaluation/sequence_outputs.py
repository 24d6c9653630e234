"""Scales regression targets and decodes the logits of a sequence classification head, for any model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class TargetScaler(NamedTuple):
    """Standardizes regression targets: a new head cannot reach values such as prices or years in a short run."""

    mean: float
    scale: float

    @classmethod
    def from_targets(cls, targets: np.ndarray, center: bool = True) -> Self:
        """Return the scaler that gives `targets` a root mean square of 1, and a mean of 0 if `center`."""
        mean = float(targets.mean()) if center else 0.0
        return cls(mean, float(np.sqrt(np.mean((targets - mean) ** 2))) or 1.0)

    def standardize[Array: (np.ndarray, Tensor)](self, targets: Array) -> Array:
        return (targets - self.mean) / self.scale

    def restore_units(self, output: float) -> float:
        return output * self.scale + self.mean


def decode_sequence_logits(logits: Tensor, labels: Sequence[str], scaler: TargetScaler) -> list[dict[str, Any]]:
    """Return a prediction for each row of `logits`, which has shape [example_count, len(labels)].

    A prediction has the most probable `label` and its probability as `score`. A head with a single label is a
    regression, and its predictions have a `value` in the units of the data.
    """
    if len(labels) == 1:
        return [{"value": scaler.restore_units(output)} for output in logits[:, 0].tolist()]
    probabilities, class_indices = logits.softmax(1).max(1)
    return [
        {"label": labels[index], "score": probability}
        for index, probability in zip(class_indices.tolist(), probabilities.tolist(), strict=True)
    ]
