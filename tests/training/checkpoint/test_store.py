"""Any checkpoint is a model, and a run keeps its milestones and its best checkpoint."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.store import CheckpointStore
from support.runs import make_pretrain_kwargs, read_rows_by_step

KEEP_ALL = ("checkpoint.every=1", "checkpoint.keep=100")


def export_weights(source, out, *overrides):
    api.export(source, out=out, set=overrides)
    return load_file(out / "model.safetensors")


def test_step_reference_and_checkpoint_directory_select_that_step(trained, pretrain, run, tmp_path):
    pretrain(stop_at=2)
    expected = export_weights(run.directory, tmp_path / "expected")
    parent = trained("gpt-tiny", *KEEP_ALL)
    for index, source in enumerate([f"{parent}@2", f"{parent}/@2", f"{parent}/checkpoints/step-00000002/"]):
        torch.testing.assert_close(export_weights(source, tmp_path / str(index)), expected, rtol=0, atol=0)
    options = {"prompt": "The", "set": ["max_new_tokens=5"]}
    assert api.generate(f"{parent}@2", **options)["text"] == api.generate(run.directory, **options)["text"]


def test_missing_step_is_rejected_with_stored_steps(trained, tmp_path):
    with pytest.raises(UserError, match=r"has no checkpoint at step 3; the nearest are at 6$"):
        api.export(f"{trained('gpt-tiny')}@3", out=tmp_path / "model")


def test_run_started_from_step_resumes_only_with_that_step(trained, data_for, tmp_path):
    parent = shutil.copytree(trained("gpt-tiny", *KEEP_ALL), tmp_path / "parent")
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run", "train.steps=2")
    expected = api.pretrain(**job, init=f"{parent}@2")
    assert api.pretrain(**job, init=f"{parent}@2") == expected
    with pytest.raises(UserError, match="is not its step 2"):
        api.pretrain(**job, init=f"{parent}@3")
    shutil.rmtree(parent)
    assert api.pretrain(**job, init=f"{parent}@2") == expected


def test_export_averages_last_checkpoints(trained, tmp_path):
    parent = trained("gpt-tiny", *KEEP_ALL)
    weights = [export_weights(f"{parent}@{step}", tmp_path / str(step)) for step in (3, 4, 5)]
    expected = {name: torch.stack([entry[name] for entry in weights]).mean(0) for name in weights[0]}
    torch.testing.assert_close(export_weights(f"{parent}@5", tmp_path / "mean", "average_last=3"), expected)
    assert "the mean of those at steps 3, 4, 5" in (tmp_path / "mean/README.md").read_text()
    with pytest.raises(UserError, match=r"has 2 checkpoint\(s\) up to step 2"):
        api.export(f"{parent}@2", out=tmp_path / "too-few", set=["average_last=3"])


def test_milestones_are_saved_and_survive_later_settings(pretrain, run):
    pretrain("checkpoint.keep=1", "checkpoint.keep_every=2", stop_at=3)
    pretrain(stop_at=5)
    pretrain("checkpoint.keep_every=null")
    assert run.checkpoints.list_steps() == [6, 4, 2]


def test_best_checkpoint_is_kept_across_resumes(pretrain, run, tmp_path):
    overrides = (
        "optimizer.lr=0.5",
        "stability.stop_on_divergence=false",
        "optimizer.schedule=constant",
        "train.val_every=1",
        "checkpoint.keep=1",
    )
    pretrain(*overrides, "checkpoint.keep_best=val_loss", stop_at=4)
    pretrain(*overrides)
    val_losses = {step: row["val_loss"] for step, row in read_rows_by_step(run.directory, "val_loss").items()}
    best_step = min(val_losses, key=val_losses.get)
    assert run.checkpoints.list_steps() == [6, best_step]
    assert api.export(f"{run.directory}@best", out=tmp_path / "model")["step"] == best_step


def test_best_accuracy_is_highest(tmp_path):
    store = CheckpointStore(tmp_path)
    for step, accuracy in enumerate([0.1, 0.7, 0.9, 0.2, 0.3], 1):
        store.get_partial_path(step).mkdir(parents=True)
        store.mark_if_best(step, "val_accuracy", accuracy)
        store.commit(step, keep=1)
    assert store.list_steps() == [5, 3]


@pytest.mark.parametrize("task", ["sst2", "images"])
def test_finetune_does_not_select_on_reported_split(task, tmp_path):
    with pytest.raises(UserError, match="keep_best applies only to pretrain"):
        api.finetune(task, model=tmp_path, data=tmp_path, out=tmp_path / "run", set=["checkpoint.keep_best=val_loss"])


def test_unknown_best_metric_is_rejected(pretrain):
    with pytest.raises(UserError, match="keep_best=val_los is not one of this run's metrics: val_loss"):
        pretrain("checkpoint.keep_best=val_los")
