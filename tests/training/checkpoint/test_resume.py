"""A run resumes exactly, in any layout and after any interruption, and rejects a resume with other settings."""

import itertools
import json
import shutil
import signal
import time

import numpy as np
import pytest
import torch

from lexkiln import api, storage
from lexkiln.errors import RunError, UserError
from lexkiln.training.checkpoint import writer
from lexkiln.training.checkpoint.reader import find_latest_valid_checkpoint
from support.ranks import run_on_ranks, run_pretrain_jobs, start_process
from support.runs import (
    assert_same_training,
    assert_same_weights,
    make_pretrain_kwargs,
    read_metric_column,
    write_text_jsonl,
)
from support.waiting import wait_until


def assert_bit_identical(run_directory, expected_directory):
    assert_same_training(run_directory, expected_directory, tolerance=0)
    assert_same_weights(run_directory, expected_directory)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt-tiny", "bert-tiny", "vit-tiny"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resume_is_bit_identical_with_dropout(recipe, precision, trained, data_for, tmp_path):
    precision_override = f"train.precision={precision}"
    overrides = ("model.dropout=0.1", precision_override)
    for stop_at in (1, 4, None):
        api.pretrain(**make_pretrain_kwargs(recipe, data_for(recipe), tmp_path, *overrides, stop_at=stop_at))
    assert_bit_identical(tmp_path, trained(recipe, *overrides))
    assert read_metric_column(tmp_path, "loss") != read_metric_column(trained(recipe, precision_override), "loss")


@pytest.mark.slow
def test_resume_is_bit_identical_on_four_ranks_in_every_zero_stage(data_for, tmp_path, subtests):
    cases = [*itertools.product(range(4), ["bf16"]), (1, "fp32"), (2, "fp16"), (3, "fp16")]
    jobs = []
    for zero_stage, precision in cases:
        overrides = ["model.dropout=0.1", "train.steps=4", "parallel.tensor=2"]
        overrides += [f"parallel.zero={zero_stage}", f"train.precision={precision}"]
        for name, stop_at in [("uninterrupted", None), ("resumed", 2), ("resumed", None)]:
            directory = tmp_path / f"{zero_stage}-{precision}" / name
            jobs.append(make_pretrain_kwargs("gpt-tiny", data_for("gpt"), directory, *overrides, stop_at=stop_at))
    run_on_ranks(4, run_pretrain_jobs, jobs)
    for zero_stage, precision in cases:
        with subtests.test(zero_stage=zero_stage, precision=precision):
            case_directory = tmp_path / f"{zero_stage}-{precision}"
            assert_bit_identical(case_directory / "resumed", case_directory / "uninterrupted")


@pytest.mark.slow
def test_resume_is_bit_identical_across_epoch_boundaries(tokenizers, paragraphs, tmp_path):
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", paragraphs[:8])
    epoch_token_count = api.prepare(corpus, out=tmp_path / "data", tokenizer=tokenizers["bpe"])["tokens"]
    job = make_pretrain_kwargs("gpt-tiny", tmp_path / "data", tmp_path / "resumed", "train.steps=14")
    for stop_at in (2, 7, 11, None):
        result = api.pretrain(**job, stop_at=stop_at)
    api.pretrain(**job | {"out": tmp_path / "uninterrupted"})
    assert result["tokens"] > 2 * epoch_token_count
    assert_bit_identical(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "optimizer"),
    [("gpt-tiny", "muon"), ("gpt2-tiny", "adamw"), ("bert-tiny", "adamw"), ("vit-tiny", "muon")],
)
def test_resume_reshards_to_new_layout_at_every_step(recipe, optimizer, trained, data_for, tmp_path):
    def make_job(stop_at, tp_size, zero_stage):
        overrides = (f"optimizer.kind={optimizer}", f"parallel.tensor={tp_size}", f"parallel.zero={zero_stage}")
        return make_pretrain_kwargs(recipe, data_for(recipe), tmp_path, *overrides, stop_at=stop_at)

    run_on_ranks(4, run_pretrain_jobs, [make_job(1, 2, 3), make_job(2, 4, 0), make_job(3, 1, 2)])
    run_on_ranks(3, run_pretrain_jobs, [make_job(4, 1, 1), make_job(5, 1, 0)])
    api.pretrain(**make_job(6, 1, 0))
    expected_run = trained(recipe, f"optimizer.kind={optimizer}")
    assert_same_training(tmp_path, expected_run)
    if optimizer == "adamw":
        assert_same_weights(tmp_path, expected_run, "exp_avg", 1e-6)
        assert_same_weights(tmp_path, expected_run, "exp_avg_sq", 1e-8)
    assert_same_weights(tmp_path, expected_run, tolerance=1e-3)


@pytest.mark.slow
def test_step_with_zero_lr_leaves_loaded_weights_unchanged(trained, data_for, tmp_path, subtests):
    source_run = trained("gpt-tiny")
    overrides = ("train.steps=1", "optimizer.lr=0", "train.precision=bf16")
    jobs = [
        make_pretrain_kwargs(
            "gpt-tiny", data_for("gpt"), tmp_path / str(stage), *overrides, f"parallel.zero={stage}", init=source_run
        )
        for stage in range(4)
    ]
    run_on_ranks(2, run_pretrain_jobs, jobs)
    for zero_stage, job in enumerate(jobs):
        with subtests.test(zero_stage=zero_stage):
            assert_same_weights(job["out"], source_run)
            assert read_metric_column(job["out"], "loss")[0] < read_metric_column(source_run, "loss")[0] - 0.05


@pytest.mark.slow
def test_resume_after_repeated_kills_loses_no_checkpoint_or_metrics_row(pretrain, run, trained, data_for):
    """Every second kill is timed to interrupt a save."""

    def has_partial_checkpoint():
        return any(run.checkpoints.directory.glob("*.partial"))

    overrides = ("train.steps=150", "checkpoint.every=1")
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), run.directory, *overrides)
    rng = np.random.default_rng(0)
    latest_step = 0
    interrupted_save_count = 0
    for kill_index in range(20):
        process = start_process(run_pretrain_jobs, [job | {"stop_at": latest_step + 7}])
        wait_until(lambda min_step=latest_step + 2: run.checkpoints.get_latest_step() >= min_step, poll_interval=0.001)
        time.sleep(rng.uniform(0, 0.03))
        while kill_index % 2 and process.is_alive() and not has_partial_checkpoint():
            time.sleep(0.0005)
        step_before_kill = max(run.checkpoints.list_steps())
        process.kill()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0)  # On a loaded machine, the attempt may end before the kill.
        interrupted_save_count += has_partial_checkpoint()
        latest_step = run.checkpoints.get_latest_step()
        assert latest_step >= step_before_kill
        assert find_latest_valid_checkpoint(run.checkpoints).trainer_state.step == latest_step
    assert interrupted_save_count
    assert pretrain(*overrides)["steps"] == 150
    assert_same_training(run.directory, trained("gpt-tiny", "train.steps=150"), tolerance=0)
    assert sorted(path.name for path in run.checkpoints.directory.iterdir()) == ["step-00000149", "step-00000150"]


def flip_tensor_bit(checkpoint_directory):
    path = checkpoint_directory / "rank-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


def modify_index(checkpoint_directory):
    path = checkpoint_directory / "checkpoint.json"
    path.write_text(path.read_text().replace('"updates": 4', '"updates": 5'))


CORRUPTIONS = {
    "flipped-bit": flip_tensor_bit,
    "modified-index": modify_index,
    "truncated-tensors": lambda directory: (directory / "rank-00000.safetensors").write_bytes(b"cut"),
    "missing-tensors": lambda directory: (directory / "rank-00000.safetensors").unlink(),
    "missing-index": lambda directory: (directory / "checkpoint.json").unlink(),
}


@pytest.mark.slow
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_skips_and_preserves_corrupt_checkpoint(corruption, pretrain, run, trained):
    pretrain("checkpoint.every=2", stop_at=4)
    CORRUPTIONS[corruption](run.directory / "checkpoints/step-00000004")
    pretrain("checkpoint.every=2")
    assert_same_training(run.directory, trained("gpt-tiny"), tolerance=0)
    assert (run.directory / "checkpoints/step-00000004.damaged").is_dir()


def test_resume_fails_if_only_checkpoint_is_corrupt(pretrain, run):
    pretrain(stop_at=4)
    flip_tensor_bit(run.directory / "checkpoints/step-00000004")
    with pytest.raises(UserError, match=r"every checkpoint .* is damaged"):
        pretrain()
    assert read_metric_column(run.directory, "step") == [1, 2, 3, 4]


def test_resume_rejects_newer_format_instead_of_skipping_it(pretrain, run):
    pretrain("checkpoint.every=2", stop_at=4)
    index_path = run.directory / "checkpoints/step-00000004/checkpoint.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="needs a newer lexkiln"):
        pretrain()


def test_failed_save_keeps_previous_checkpoint(pretrain, run, monkeypatch):
    pretrain("checkpoint.keep=1", stop_at=2)

    def write_partially_and_fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(writer, "save_file", write_partially_and_fail)
    with pytest.raises(RunError, match="step 6 was not saved: No space left"):
        pretrain("checkpoint.keep=1")
    assert [path.name for path in run.checkpoints.directory.iterdir()] == ["step-00000002"]


def test_checkpoint_writer_rejects_non_finite_weights(pretrain, run, monkeypatch):
    pretrain("checkpoint.keep=1", stop_at=2)
    monkeypatch.setattr(
        "lexkiln.training.optim.optimizer.ShardedOptimizer.get_state_tensors",
        lambda *_: {"weight": torch.tensor([0, torch.nan])},
    )
    with pytest.raises(RunError, match="is not finite"):
        pretrain("checkpoint.keep=1")
    assert run.checkpoints.list_steps() == [2]


def test_checkpoint_keep_retains_newest_checkpoints(pretrain, run):
    pretrain("checkpoint.every=1", "checkpoint.keep=3")
    assert run.checkpoints.list_steps() == [6, 5, 4]


@pytest.mark.parametrize(
    "override", ["optimizer.lr=0.1", "train.steps=7", "model.layers=3", "train.seed=1", "train.precision=bf16"]
)
def test_resume_rejects_and_names_changed_setting(override, pretrain):
    pretrain(stop_at=1)
    with pytest.raises(UserError, match=f"{override.partition('=')[0]} changed from"):
        pretrain(override)


def test_resume_rejects_different_data(pretrain, run, prepared):
    pretrain(stop_at=1)
    with pytest.raises(UserError, match=r"cannot resume from '.*run': the --data fingerprint differs"):
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["unigram"], run.directory))


def test_resume_accepts_moved_data(pretrain, run, prepared, tmp_path):
    pretrain(stop_at=1)
    moved_data = shutil.copytree(prepared["bpe"], tmp_path / "moved")
    assert api.pretrain(**make_pretrain_kwargs("gpt-tiny", moved_data, run.directory))["steps"] == 6


def test_finished_run_returns_same_result(pretrain):
    expected = pretrain()
    assert pretrain() == expected


def test_stored_config_reproduces_run_as_recipe(trained, data_for, run):
    api.pretrain(trained("gpt-tiny") / "config.yaml", data=data_for("gpt"), out=run.directory)
    assert_same_training(run.directory, trained("gpt-tiny"), tolerance=0)


def test_pretrain_rejects_locked_run_directory(pretrain, run):
    with storage.lock_directory(run.directory), pytest.raises(UserError, match="another job is writing"):
        pretrain()


def test_pretrain_rejects_directory_with_other_files(pretrain, run):
    run.directory.mkdir()
    (run.directory / "config.yaml").write_text("user content")
    with pytest.raises(UserError, match="is not empty"):
        pretrain()
    assert (run.directory / "config.yaml").read_text() == "user content"
