"""Callbacks, with which users observe a run and log their own metrics.

Checkpointing and stopping are not callbacks. Their order matters, so the trainer does them explicitly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from lexkiln.distributed.mesh import Mesh

CallbackMetrics = Mapping[str, float | Tensor] | None


@dataclass(frozen=True)
class StepContext:
    step: int  # counted from 1
    lr: float
    model: nn.Module  # this rank's part of it, under tensor parallelism or ZeRO 3
    mesh: Mesh
    run_directory: Path


class Callback:
    """Override any of these methods. Metrics that the first rank returns go to metrics.jsonl and to W&B."""

    def on_step_begin(self, context: StepContext) -> None:
        """Called on every rank before the step's forward passes."""

    def on_step_end(self, context: StepContext, loss: Tensor, grad_norm: Tensor) -> CallbackMetrics:
        """Called on every rank after the optimizer step.

        `loss` and `grad_norm` are scalars of the global batch, on the device. Reading them makes the host wait for it.
        """

    def on_validation_end(self, context: StepContext, metrics: Mapping[str, float]) -> CallbackMetrics:
        """Called on every rank after validation, with `val_loss` and the other `val_*` metrics."""

    def on_checkpoint(self, step: int, directory: Path) -> None:
        """Called on the first rank, in a background thread, once the checkpoint in `directory` is complete."""
