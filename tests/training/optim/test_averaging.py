"""A run ends on the moving average of its weights, in every layout and across resumes."""

import pytest
import torch

from lexkiln import api
from lexkiln.distributed.parameter_spec import get_named_parameters
from lexkiln.extend import Callback
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, assert_same_weights, make_pretrain_kwargs, read_checkpoint_tensors

# The horizon is 2 steps, so the last 8 are averaged at a rate of 1/2.
LENGTH = "train.steps=10"
AVERAGING = (LENGTH, "optimizer.average_fraction=0.2")
CUSTOM_OPTIMIZER = ("custom.optimizer=torch.optim:AdamW",)


class WeightRecorder(Callback):
    history = []  # noqa: RUF012

    def on_step_end(self, context, loss, grad_norm):
        parameters = get_named_parameters(context.model)
        self.history.append({name: parameter.detach().clone() for name, parameter in parameters.items()})


@pytest.mark.parametrize("overrides", [(), CUSTOM_OPTIMIZER])
def test_final_weights_are_moving_average_of_tail(overrides, trained):
    WeightRecorder.history.clear()
    recorder = f"custom.callbacks={__name__}:WeightRecorder"
    trained("gpt-tiny", LENGTH, "optimizer.average_fraction=0", recorder, *overrides)
    expected = WeightRecorder.history[1]
    for weights in WeightRecorder.history[2:]:
        expected = {name: (expected[name] + weights[name]) / 2 for name in weights}
    torch.testing.assert_close(read_checkpoint_tensors(trained("gpt-tiny", *AVERAGING, *overrides)), expected)


@pytest.mark.parametrize("overrides", [(), CUSTOM_OPTIMIZER])
def test_resume_before_and_in_tail_is_bit_identical(overrides, trained, data_for, tmp_path):
    for stop_step in (2, 8, None):
        api.pretrain(
            **make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path, *AVERAGING, *overrides),
            stop_at=stop_step,
        )
    assert_same_weights(tmp_path, trained("gpt-tiny", *AVERAGING, *overrides))


def test_fork_starts_average_that_parent_lacks(trained, data_for, tmp_path):
    parent = trained("gpt-tiny", "optimizer.average_fraction=0")
    overrides = (*AVERAGING, "optimizer.lr=0")
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path / "fork", *overrides, fork=parent))
    assert_same_weights(tmp_path / "fork", parent)


@pytest.mark.slow
def test_average_moves_between_layouts(trained, data_for, tmp_path):
    def make_job(zero_stage, tp_size, stop_step):
        layout = (f"parallel.zero={zero_stage}", f"parallel.tensor={tp_size}")
        return make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path, *AVERAGING, *layout, stop_at=stop_step)

    run_on_ranks(2, run_pretrain_jobs, [make_job(1, 1, 5), make_job(0, 2, 8), make_job(3, 1, None)])
    expected_run = trained("gpt-tiny", *AVERAGING)
    assert_same_training(tmp_path, expected_run)
    assert_same_weights(tmp_path, expected_run, tolerance=1e-4)
