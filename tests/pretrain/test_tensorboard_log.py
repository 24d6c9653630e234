"""The event file has the rows of metrics.jsonl, as TensorBoard's own loader reads it."""

import math
import shutil

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lexkiln.training.monitoring.tensorboard_log import TensorBoardLog
from lexkiln.training.run_directory import RunDirectory
from support.runs import assert_same_training

ENABLED = "monitor.tensorboard=true"


def read_event_rows(run_directory):
    """Return every stored row. Unlike TensorBoard's accumulator, this loader does not hide repeated steps."""
    paths = sorted((run_directory / "tensorboard").iterdir())
    return [
        {"step": event.step} | {value.tag: value.simple_value for value in event.summary.value}
        for path in paths
        for event in LegacyEventFileLoader(str(path)).Load()
        if event.HasField("summary")
    ]


def assert_has_metrics(run_directory, step_count):
    rows = RunDirectory(run_directory).metrics.read_rows()
    expected_rows = [{name: float(np.float32(value)) for name, value in row.items()} for row in rows]
    assert len(expected_rows) == step_count
    assert read_event_rows(run_directory) == expected_rows


def test_event_file_follows_metrics_through_enabling_and_rollback(train):
    run = train("run", "checkpoint.every=2", "checkpoint.keep=3", stop_at=2)
    assert not (run / "tensorboard").exists()
    train("run", ENABLED)
    assert_has_metrics(run, 6)
    for step in (4, 6):
        shutil.rmtree(run / f"checkpoints/step-{step:08}")
    train("run", ENABLED, stop_at=3)
    assert_has_metrics(run, 3)


def test_rebuild_copies_rows_of_fork_with_skipped_step(tmp_path):
    run = RunDirectory(tmp_path)
    run.metrics.append_row({"step": 8, "tokens": 80, "loss": None, "tokens_per_s": 5.0, "skipped": True})
    TensorBoardLog(run).rebuild()
    (row,) = read_event_rows(tmp_path)
    assert (row["step"], row["skipped"], math.isnan(row["loss"])) == (8, 1, True)


def test_training_continues_if_event_file_cannot_be_written(train, trained, monkeypatch):
    warnings = []
    monkeypatch.setattr("lexkiln.training.monitoring.tensorboard_log.log.warning", warnings.append)
    run = train("run", stop_at=2)
    (run / "tensorboard").touch()
    train("run", ENABLED)
    assert_same_training(run, trained("gpt-tiny"), tolerance=0)
    assert len(warnings) == 1


def test_append_row_warns_once_after_directory_is_deleted(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("lexkiln.training.monitoring.tensorboard_log.log.warning", warnings.append)
    tensorboard_log = TensorBoardLog(RunDirectory(tmp_path))
    tensorboard_log.rebuild()
    shutil.rmtree(tmp_path / "tensorboard")
    for step in (1, 2):
        tensorboard_log.append_row({"step": step, "loss": 1.0})
    assert len(warnings) == 1
