"""The plain training loop that `verify` compares the trainer with."""

from pathlib import Path

import pytest

from lexkiln import api
from lexkiln.commands.verify_reference import train_reference_model
from lexkiln.pretrain.job import build_job
from support.runs import make_pretrain_kwargs, read_metric_column

FOCAL_LOSS_TASK = f"{Path(__file__).parents[2]}/examples/custom_loss.py:FocalLossTask"


@pytest.mark.slow
def test_reference_loop_matches_trainer_with_custom_loss(data_for, tmp_path):
    kwargs = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path, f"custom.task={FOCAL_LOSS_TASK}")
    reference_metrics = train_reference_model(build_job("gpt-tiny", kwargs["data"], tmp_path, None, kwargs["set"], 1))
    api.pretrain(**kwargs)
    for name in ("loss", "grad_norm"):
        expected_values = read_metric_column(tmp_path, name)
        assert [metrics[name] for metrics in reference_metrics] == pytest.approx(expected_values, rel=1e-5), name
