"""A new objective, with its own batches and its own validation metric.

lexkiln pretrain gpt-tiny --data data --out run --set custom.task=examples/custom_task.py:PreviousTokenTask
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.extend import Batch, PackedSequences, TextPretrainingTask, TokenWindow


class PreviousTokenTask(TextPretrainingTask):
    """Trains a GPT to read right to left."""

    def __init__(self, recipe: Any, data: Any) -> None:
        super().__init__(data, recipe.train.seq_len, recipe.train.seed)
        self.tp_size = recipe.parallel.tensor
        self.loss_weights = {"loss": 1.0}

    def build_batch(self, windows: Sequence[TokenWindow], training: bool) -> Batch:
        # read_window also returns the indices of the document separators, which this objective ignores.
        sequences = [window.stream.read_window(window.start, window.size + 1)[0][::-1] for window in windows]
        inputs = {
            "input_ids": torch.from_numpy(np.concatenate([sequence[:-1] for sequence in sequences])),
            "labels": torch.from_numpy(np.concatenate([sequence[1:] for sequence in sequences])),
            "packing": PackedSequences.from_lengths([window.size for window in windows], self.tp_size),
        }
        token_count = sum(window.size for window in windows)
        return Batch(inputs, counts={"loss": token_count, "accuracy": token_count, "tokens": token_count})

    def compute_loss_sums(self, model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        logits = model.compute_logits(inputs["input_ids"], inputs["packing"])
        return {
            "loss": F.cross_entropy(logits, inputs["labels"], reduction="sum"),
            "accuracy": (logits.argmax(1) == inputs["labels"]).sum(),  # It has no loss weight, so it is a metric.
        }
