"""Counts the bytes that a rank sends in a training step, independently of the planner."""

from unittest import mock

from scale_traffic import TrafficCounter

from lexkiln import api
from lexkiln.training.trainer import Trainer


def count_step_traffic_per_job(jobs):
    """Run each of the pre-training `jobs`, and return what `TrafficCounter` counted in its last step."""
    train_step = Trainer.train_step
    sent_bytes = {}

    def run_counted_step(trainer, *arguments):
        with TrafficCounter(trainer.mesh) as counter:
            train_step(trainer, *arguments)
        sent_bytes[trainer.run.directory] = counter.sent_bytes

    with mock.patch.object(Trainer, "train_step", run_counted_step):
        for job in jobs:
            api.pretrain(**job)
    return list(sent_bytes.values())
