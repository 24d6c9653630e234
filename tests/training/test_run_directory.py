"""A run never loses checkpoints or metrics, and never returns the result of a model that it does not have."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from lexkiln import api, storage
from lexkiln.cli.display import render_result
from lexkiln.config import read_yaml
from lexkiln.errors import RunError, UserError
from support.runs import assert_same_training, read_metric_column
from support.tasks import FP32_CPU_OVERRIDES, SHORT_RUN_OVERRIDES, write_task_datasets
from support.toys import SMALL_BASELINE_OVERRIDES, write_long_range_corpus


@pytest.fixture
def finetune(trained, run, tmp_path):
    data = write_task_datasets(tmp_path / "tasks") / "classify"
    overrides = [*FP32_CPU_OVERRIDES, *SHORT_RUN_OVERRIDES, "checkpoint.every=2", "checkpoint.keep=2"]
    return lambda: api.finetune("classify", model=trained("bert-tiny"), data=data, out=run.directory, set=overrides)


def test_resume_inherits_checkpoint_settings(pretrain, run):
    pretrain("checkpoint.every=1", "checkpoint.keep=100", stop_at=3)
    pretrain()
    assert run.checkpoints.list_steps() == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("has_config_file", [True, False])
def test_lower_keep_applies_only_to_new_checkpoints(has_config_file, pretrain, run):
    pretrain("checkpoint.every=1", "checkpoint.keep=100", stop_at=2)
    if not has_config_file:
        (run.directory / "config.yaml").unlink()
    pretrain("checkpoint.every=1", "checkpoint.keep=1", stop_at=4)
    pretrain()
    assert run.checkpoints.list_steps() == [6, 2, 1]


def inject_stale_handles(monkeypatch, owner, name, failure_count):
    """Make the first `failure_count` calls of `owner.name` on a checkpoint's path fail with ESTALE."""
    original = getattr(owner, name)
    failures = []

    def fail_or_call(path, *arguments, **options):
        if "checkpoints" in path.parts and len(failures) < failure_count:
            failures.append(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return original(path, *arguments, **options)

    monkeypatch.setattr(owner, name, fail_or_call)
    monkeypatch.setattr(storage, "IO_RETRY_DELAYS", (0, 0))
    return failures


READ_OPERATIONS = [
    (Path, "read_bytes"),
    (Path, "iterdir"),
    (Path, "open"),
]


@pytest.mark.parametrize(("owner", "name"), READ_OPERATIONS)
def test_resume_retries_transient_read_error(owner, name, pretrain, run, trained, monkeypatch):
    pretrain("checkpoint.every=2", stop_at=4)
    rows = run.metrics.path.read_bytes()
    failures = inject_stale_handles(monkeypatch, owner, name, 1)
    pretrain()
    assert failures
    assert run.metrics.path.read_bytes().startswith(rows)
    assert sorted(path.name for path in run.checkpoints.directory.iterdir()) == ["step-00000004", "step-00000006"]
    assert_same_training(run.directory, trained("gpt-tiny"), tolerance=0)


@pytest.mark.parametrize(("owner", "name"), READ_OPERATIONS)
def test_persistent_read_error_is_not_treated_as_corruption(owner, name, pretrain, run, monkeypatch):
    pretrain("checkpoint.every=2", stop_at=4)
    with monkeypatch.context() as patch:
        inject_stale_handles(patch, owner, name, 1000)
        with pytest.raises((OSError, RunError), match="Stale file handle"):
            pretrain()
    assert run.checkpoints.list_steps() == [4, 2]
    assert read_metric_column(run.directory, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("keeps_directory", [False, True])
def test_pretrain_rejects_run_with_removed_checkpoints(keeps_directory, pretrain, run):
    pretrain(stop_at=3)
    shutil.rmtree(run.checkpoints.directory)
    if keeps_directory:
        run.checkpoints.directory.mkdir()
    with pytest.raises(UserError, match="checkpoints have been removed"):
        pretrain()
    assert read_metric_column(run.directory, "step") == [1, 2, 3]


def test_restart_before_first_checkpoint_keeps_earlier_metrics(pretrain, run):
    pretrain(stop_at=3)
    shutil.rmtree(run.checkpoints.get_path(3))
    run.checkpoints.last_step_path.unlink()
    rows = run.metrics.path.read_bytes()
    assert pretrain()["steps"] == 6
    assert (run.directory / "metrics-attempt-1.jsonl").read_bytes() == rows


@pytest.mark.slow
def test_finetune_rejects_run_with_removed_checkpoints(finetune, run):
    finetune()
    shutil.rmtree(run.checkpoints.directory)
    with pytest.raises(UserError, match="checkpoints have been removed"):
        finetune()
    assert run.result_path.exists()


@pytest.mark.slow
def test_finetune_retrains_removed_final_checkpoint(finetune, run):
    expected = finetune()
    shutil.rmtree(run.checkpoints.get_path(4))
    api.export(run.directory, out=run.directory.with_name("export"))
    assert "dev.accuracy" not in run.directory.with_name("export").joinpath("README.md").read_text()
    assert finetune()["metrics"] == expected["metrics"]
    assert run.checkpoints.list_steps() == [4, 2]


@pytest.mark.parametrize(
    ("name", "overrides"), [("ngram", []), ("rnn-lm", [*SMALL_BASELINE_OVERRIDES, "train.steps=2"])]
)
def test_baseline_rebuilds_removed_model(name, overrides, run, tmp_path):
    arguments = {
        "name": name,
        "data": write_long_range_corpus(tmp_path / "text.txt"),
        "out": run.directory,
        "set": overrides,
    }
    expected = api.baseline(**arguments)
    (run.directory / "model.safetensors").unlink()
    assert api.baseline(**arguments)["metrics"] == expected["metrics"]
    assert api.predict(run.directory, "one a b")["predictions"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "invalid_line", [b"\n", b"\r\n", b"\0" * 50 + b"\n", b"\0" * 50, b'{"step": 3, "to\n', b"[]\n"]
)
def test_metrics_log_skips_invalid_line(invalid_line, pretrain, run, trained, tmp_path):
    pretrain(stop_at=3)
    first_line, *other_lines = run.metrics.path.read_bytes().splitlines(keepends=True)
    run.metrics.path.write_bytes(b"".join([first_line, invalid_line, *other_lines, invalid_line]))
    assert api.status(run.directory)["step"] == 3
    assert api.export(run.directory, out=tmp_path / "export")["step"] == 3
    assert api.report(run.directory, out=tmp_path / "report.html")["runs"] == ["run"]
    pretrain()
    assert_same_training(run.directory, trained("gpt-tiny"), tolerance=0)


@pytest.mark.parametrize("change", [{"config": None}, {"config": {}}, {"inputs": []}])
def test_incomplete_run_file_is_reported(change, pretrain, run, tmp_path):
    pretrain(stop_at=1)
    path = run.directory / "run.json"
    record = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: value for key, value in record.items() if value is not None}))
    for command in (
        pretrain,
        lambda: api.status(run.directory),
        lambda: api.export(run.directory, out=tmp_path / "export"),
        lambda: api.report(run.directory, out=tmp_path / "report.html"),
    ):
        with pytest.raises(UserError, match=r"run\.json is damaged"):
            command()


def test_val_loss_is_reported_with_its_step(pretrain, run, tmp_path):
    pretrain("train.val_every=2", "checkpoint.every=3", stop_at=4)
    val_loss = next(row["val_loss"] for row in run.metrics.read_rows() if row["step"] == 2)
    shutil.rmtree(run.checkpoints.get_path(4))
    run.metrics.truncate(3)
    status = api.status(run.directory)
    assert (status["step"], status["val_step"], status["val_loss"]) == (3, 2, val_loss)
    api.export(run.directory, out=tmp_path / "export")
    model_card = (tmp_path / "export/README.md").read_text()
    assert f"| val_loss at step 2, before these weights | {val_loss:.4g} |" in model_card


@pytest.mark.slow
def test_labels_remain_strings_in_config_file(trained, run, tmp_path):
    labels = ["${price", "2024-01-01", "no", "値段"]
    rows = [f"the class of {index},{labels[index % 4]}\n" for index in range(40)]
    (tmp_path / "data.csv").write_text("text,label\n" + "".join(rows))
    api.finetune(
        "classify", model=trained("bert-tiny"), data=tmp_path / "data.csv", out=run.directory, set=SHORT_RUN_OVERRIDES
    )
    assert read_yaml(run.directory / "config.yaml")["model.labels"] == labels


def test_confusion_matrix_has_header_and_leading_labels():
    confusion = {"良い": {"良い": 1200, "bad": 3}, "bad": {"bad": 7}}
    assert render_result({"confusion": confusion}, "evaluate").splitlines()[1:] == [
        "         良い  bad",
        "  良い  1,200    3",
        "  bad       0    7",
    ]
