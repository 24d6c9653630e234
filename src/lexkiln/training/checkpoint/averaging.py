"""Averages the weights of several checkpoints of a run, which often scores better than the last of them alone."""

from typing import Any

from torch import Tensor

from lexkiln.distributed.parameter_spec import WeightLoader
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.pretrained import open_checkpoint
from lexkiln.training.run_directory import RunDirectory


def average_checkpoints(
    run: RunDirectory, last_step: int, load_last_weights: WeightLoader, checkpoint_count: int
) -> tuple[WeightLoader, list[int]]:
    """Return a loader of the mean of the last `checkpoint_count` checkpoints up to `last_step`, and their steps.

    It holds two tensors at a time, whatever the count.
    """
    steps = [step for step in run.checkpoints.list_steps() if step <= last_step][:checkpoint_count]
    if len(steps) < checkpoint_count:
        raise UserError(
            f"average_last={checkpoint_count}, but {run.directory} has {len(steps)} checkpoint(s) up to step "
            f"{last_step}; lower it, or train with a higher checkpoint.keep"
        )
    earlier_checkpoints = [open_checkpoint(run, step) for step in steps[1:]]

    def load_mean(*arguments: Any) -> Tensor:
        total = load_last_weights(*arguments)
        for checkpoint in earlier_checkpoints:
            total += checkpoint.read_parameter(*arguments)
        return total.div_(checkpoint_count)

    return load_mean, steps[::-1]
