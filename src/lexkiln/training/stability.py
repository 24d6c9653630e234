"""Detects loss spikes and divergence from a run's recent steps.

The state is saved in checkpoints, and follows only from the global loss and gradient norm. So the same steps are
skipped in every layout, and whether or not the run was interrupted.
"""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np

from lexkiln.config import FrozenModel
from lexkiln.training.run_directory import RunDirectory

DEFAULT_SPIKE_FACTOR = 4.0  # Healthy small runs reached 2.1, and batches of garbage at least 9.
_WINDOW_STEPS = 64
_MIN_WINDOW_STEPS = 8
_LIMIT_GROWTH_PER_SKIP = 1.2  # so that a lasting rise of the gradient norm is accepted after a few steps
_LOSS_SMOOTHING = 0.9
# A loss is elevated if it exceeds the lowest smoothed loss by this many nats plus this fraction of it.
_ELEVATION_NATS = 1.0
_ELEVATION_FRACTION = 0.5
_HEALTHY_MARGIN_FRACTION = 0.03  # A run is healthy while its smoothed loss has risen by this little of that margin.
# A run has diverged once its loss has been elevated for a tenth of its steps, within these limits.
_MIN_DIVERGED_STEPS = 20  # A short run with hardly any warm-up can recover after several elevated steps.
_MAX_DIVERGED_STEPS = 100
_FINAL_DIVERGED_STEPS = 5  # the limit at the last step, after which the loss cannot recover


class StabilityState(FrozenModel):
    """What the steps up to `step` have shown."""

    step: int = 0
    grad_norms: tuple[float, ...] = ()  # one for each recent step
    smoothed_loss: float | None = None
    lowest_loss: float | None = None  # of `smoothed_loss`
    first_elevated_step: int | None = None  # None unless the loss has been elevated since that step
    elevated_step_count: int = 0
    first_unhealthy_step: int | None = None  # None unless the loss has risen, and has not come back yet

    def compute_grad_norm_limit(self, step: int, spike_factor: float) -> float:
        """Return the gradient norm from which the update of `step` is skipped. It is exact in fp32, as on the device.

        The previous step is left out, because a GPU has not finished it when this one is launched.
        """
        known_count = len(self.grad_norms) - (self.step - (step - 2))
        window = self.grad_norms[:known_count][-_WINDOW_STEPS:]
        if len(window) < _MIN_WINDOW_STEPS:
            return math.inf
        return float(np.float32(spike_factor * max(window))) or math.inf

    def add_step(self, step: int, loss: float | None, grad_norm: float, is_skipped: bool) -> Self:
        """Return the state after `step`. Its `loss` is None in a run that does not watch for divergence."""
        if is_skipped:
            growth = _LIMIT_GROWTH_PER_SKIP if math.isfinite(grad_norm) else 1
            grad_norm = growth * max(self.grad_norms, default=0.0)
        changes: dict[str, object] = {"step": step, "grad_norms": (*self.grad_norms[-_WINDOW_STEPS:], grad_norm)}
        if loss is None:
            return type(self).model_validate(changes)
        lowest_loss = loss if self.lowest_loss is None else self.lowest_loss
        margin = _ELEVATION_NATS + _ELEVATION_FRACTION * abs(lowest_loss)
        is_elevated = not math.isfinite(loss) or loss > lowest_loss + margin
        if is_skipped and not is_elevated:
            return self.model_copy(update=changes)
        changes["first_unhealthy_step"] = self.first_unhealthy_step or step
        if is_elevated:
            changes["first_elevated_step"] = self.first_elevated_step or step
            # A skipped step's loss may only show a bad batch. If the weights are damaged, the skipping soon ends.
            changes["elevated_step_count"] = self.elevated_step_count + (not is_skipped)
        else:
            previous_loss = loss if self.smoothed_loss is None else self.smoothed_loss
            smoothed_loss = _LOSS_SMOOTHING * previous_loss + (1 - _LOSS_SMOOTHING) * loss
            changes |= {"smoothed_loss": smoothed_loss, "lowest_loss": min(lowest_loss, smoothed_loss)}
            changes |= {"first_elevated_step": None, "elevated_step_count": 0}
            if smoothed_loss <= lowest_loss + _HEALTHY_MARGIN_FRACTION * margin:
                changes["first_unhealthy_step"] = None
        return self.model_copy(update=changes)

    def find_healthy_checkpoint(self, saved_steps: Iterable[int]) -> int | None:
        """If the loss has risen, return the newest of `saved_steps` from before that, if there is one."""
        # The loss of a step shows the damage that the update of the step before it did.
        last_healthy_step = (self.first_unhealthy_step or 0) - 2
        return max((step for step in saved_steps if step <= last_healthy_step), default=None)

    def has_diverged(self, step_count: int) -> bool:
        """Return True if the loss has been elevated for too long, in a run of `step_count` steps."""
        if self.lowest_loss is None:
            return False
        limit = min(max(step_count // 10, _MIN_DIVERGED_STEPS), _MAX_DIVERGED_STEPS)
        return self.elevated_step_count >= (_FINAL_DIVERGED_STEPS if self.step == step_count else limit)


def describe_divergence(state: StabilityState, run: RunDirectory) -> str:
    """Return the error message for a diverged run, with the checkpoint to fork from."""
    first_step = state.first_elevated_step or state.step
    remedy = "It has no checkpoint from before that, so start again in another --out with a lower optimizer.lr"
    if healthy_step := state.find_healthy_checkpoint(run.checkpoints.list_steps()):
        remedy = (
            f"Its last healthy checkpoint is at step {healthy_step}. Continue in another --out with "
            f"--fork {run.directory}@{healthy_step}, and a lower optimizer.lr or "
            f"--skip-steps {first_step - 1}-{first_step}"
        )
    return (
        f"the run has diverged: from step {first_step} to {state.step}, its loss was far above the "
        f"{state.lowest_loss:.3f} that it had reached. {remedy}. To train on regardless, set "
        "stability.stop_on_divergence=false"
    )
