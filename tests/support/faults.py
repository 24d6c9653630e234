"""Callbacks that inject faults into a run."""

import os
import signal
import sys
import time

import torch

from lexkiln import api
from lexkiln.errors import Stopped
from lexkiln.extend import Callback
from lexkiln.references import make_reference
from support.slow_ranks import synchronize_hang_reports

FAULTS = {
    "hang": lambda: time.sleep(600),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "raise": lambda: 1 / 0,
    "signal": lambda: signal.raise_signal(signal.SIGTERM),
}


def format_callback_override(callback):
    """Return the `--set` override that adds `callback`. An instance is valid only in this process."""
    return f"custom.callbacks={make_reference(callback)}"


class RankFault(Callback):
    """Triggers one of FAULTS on rank 1, at step 3."""

    def __init__(self, fault):
        self.fault = fault

    def on_step_begin(self, context):
        if (context.step, context.mesh.world_group.rank) == (3, 1):
            FAULTS[self.fault]()


class NanInjector(Callback):
    """Makes the loss of the given training steps NaN."""

    def __init__(self, steps):
        self.steps = steps

    def on_step_begin(self, context):
        self.scale = torch.nan if context.step in self.steps else 1
        self.hook = context.model.register_forward_hook(self.scale_loss)

    def on_step_end(self, context, loss, grad_norm):
        self.hook.remove()

    def scale_loss(self, model, arguments, loss_sums):
        return {name: loss_sum * self.scale for name, loss_sum in loss_sums.items()}


def pretrain_with_fault(fault, job):
    """Run `job` with `RankFault(fault)`. If the run stops gracefully, exit with the command's exit code."""
    synchronize_hang_reports(job["out"], int(os.environ["WORLD_SIZE"]) - (fault == "freeze"))
    try:
        api.pretrain(**job | {"set": [*job["set"], format_callback_override(RankFault(fault))]})
    except Stopped as stop:
        sys.exit(stop.exit_code)
