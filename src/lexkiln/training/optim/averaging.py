"""Tail averaging: a run ends on an exponential moving average of its last weights.

Averaging removes the same gradient noise as decaying the learning rate to zero does. With it, the rate can end at a
higher floor, so the last steps keep making progress.
"""

import torch
from torch import Tensor


class WeightAverager:
    """Updates moving averages of master weights, which are on `device`.

    Before the tail of the run the rate is 1, so an average is a copy of its weights. Every step therefore runs the same
    operations on the same device scalars, as a CUDA graph requires.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_in_tail = False  # Otherwise a checkpoint need not store the averages.
        self._rate = torch.ones((), device=device)
        self._replacement_weight = torch.zeros((), device=device)

    def start_step(self, rate: float, is_last_step: bool) -> None:
        self.is_in_tail = rate < 1
        self._rate.fill_(rate)
        self._replacement_weight.fill_(is_last_step)

    def update_(self, average: Tensor, weights: Tensor) -> None:
        """Move `average` toward the updated `weights`. In the last step of the run, it then replaces them."""
        average.lerp_(weights, self._rate)
        weights.lerp_(average, self._replacement_weight)
