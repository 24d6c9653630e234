"""A step with non-finite gradients is skipped, and a run that diverges fails without losing its checkpoint."""

import pytest

from lexkiln import api
from lexkiln.errors import RunError
from lexkiln.training.checkpoint.reader import find_latest_valid_checkpoint
from lexkiln.training.optim import loss_scaling
from lexkiln.training.run_directory import RunDirectory
from support.faults import NanInjector, format_callback_override
from support.runs import assert_same_weights, make_pretrain_kwargs, read_metric_column


@pytest.fixture
def pretrain(data_for):
    """A function that trains `recipe` in `directory`, or resumes it."""
    return lambda recipe, directory, *overrides, **options: api.pretrain(
        **make_pretrain_kwargs(recipe, data_for(recipe), directory, *overrides, **options)
    )


def read_trainer_state(run_directory):
    return find_latest_valid_checkpoint(RunDirectory(run_directory).checkpoints).trainer_state


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", range(4))
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nan_step_is_logged_and_leaves_state_unchanged(zero_stage, precision, pretrain, tmp_path):
    injector_override = format_callback_override(NanInjector({3}))
    overrides = (f"parallel.zero={zero_stage}", f"train.precision={precision}", injector_override)
    pretrain("gpt-tiny", tmp_path / "before", *overrides, stop_at=2)
    pretrain("gpt-tiny", tmp_path / "after", *overrides, stop_at=3)
    assert_same_weights(tmp_path / "after", tmp_path / "before")
    assert read_trainer_state(tmp_path / "after").updates == 2
    pretrain("gpt-tiny", tmp_path / "after", *overrides)
    pretrain("gpt-tiny", tmp_path / "uninterrupted", *overrides)
    assert_same_weights(tmp_path / "after", tmp_path / "uninterrupted")
    skipped_rows = [row for row in RunDirectory(tmp_path / "uninterrupted").metrics.read_rows() if row.get("skipped")]
    assert [(row["step"], row["loss"], row["grad_norm"]) for row in skipped_rows] == [(3, None, None)]


@pytest.mark.slow
def test_consecutive_skipped_steps_abort_run_and_keep_valid_checkpoint(pretrain, tmp_path):
    injector_override = format_callback_override(NanInjector(range(3, 100)))
    with pytest.raises(RunError, match="20 steps in a row, up to 22"):
        pretrain("gpt-tiny", tmp_path, "train.steps=50", "checkpoint.every=1", "checkpoint.keep=1", injector_override)
    assert read_trainer_state(tmp_path).step == 2


def test_pretrain_fails_if_final_loss_is_not_finite(pretrain, tmp_path):
    with pytest.raises(RunError, match="not finite"):
        pretrain("gpt2-tiny", tmp_path, "optimizer.lr=1e30")


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", range(4))
def test_fp16_loss_scale_halves_until_gradients_are_finite(zero_stage, pretrain, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scaling, "INITIAL_LOSS_SCALE", 2.0**28)
    overrides = ("train.precision=fp16", "train.steps=20", f"parallel.zero={zero_stage}")
    pretrain("gpt2-tiny", tmp_path, *overrides, stop_at=2)
    pretrain("gpt2-tiny", tmp_path, *overrides)
    assert read_metric_column(tmp_path, "loss_scale")[:4] == [2.0**28, 2.0**27, 2.0**26, 2.0**25]
    assert read_metric_column(tmp_path, "grad_norm")[0] is None
    assert 0.1 < read_metric_column(tmp_path, "grad_norm")[-1] < 10
