"""A callback that logs its own metrics, and reacts to checkpoints.

lexkiln pretrain gpt-tiny --data data --out run --set custom.callbacks=examples/callbacks.py:PerplexityLogger
"""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lexkiln.extend import Callback, StepContext


class PerplexityLogger(Callback):
    def on_step_end(self, context: StepContext, loss: Tensor, grad_norm: Tensor) -> dict[str, Tensor]:
        return {"perplexity": loss.exp()}

    def on_validation_end(self, context: StepContext, metrics: Mapping[str, float]) -> dict[str, float]:
        return {"val_perplexity": math.exp(metrics["val_loss"])}

    def on_checkpoint(self, step: int, directory: Path) -> None:
        print(f"Step {step} is saved in {directory}")
