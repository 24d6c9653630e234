"""A spike is skipped in the same way in every layout, and a diverged run stops where it can be forked."""

import json
import math
import shutil

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from lexkiln import api
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.worker import build_pretraining_task
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.stability import StabilityState
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import make_pretrain_kwargs, read_rows_by_step

GARBAGE_STEP = 11
GARBAGE_TOKEN_ID = 300
OVERRIDES = ("train.steps=13", "train.seq_len=128", "train.global_batch=8", "train.micro_batch=4")


@pytest.fixture(scope="module")
def garbage_data(data_for, tmp_path_factory):
    """Prepared data in which the windows of `GARBAGE_STEP` repeat one token."""
    directory = shutil.copytree(data_for("gpt"), tmp_path_factory.mktemp("garbage") / "data")
    job = build_job("gpt-tiny", directory, directory / "unused", None, OVERRIDES, 1)
    sample_indices = job.list_stages()[0].schedule.get_sample_indices(GARBAGE_STEP)
    shard_path = directory / "shards/train-00000.bin"
    token_ids = np.fromfile(shard_path, "<u2")
    for _, (tokens,) in build_pretraining_task(job, job.recipe).locate_samples(sample_indices):
        token_ids[np.array(tokens) % len(token_ids)] = GARBAGE_TOKEN_ID
    old_checksum = xxhash.xxh3_64_hexdigest(shard_path.read_bytes())
    token_ids.tofile(shard_path)
    shard_path.with_suffix(".sum").unlink()
    manifest_path = directory / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace(old_checksum, xxhash.xxh3_64_hexdigest(token_ids)))
    return directory


@pytest.fixture(scope="module")
def garbage_run(garbage_data):
    run = garbage_data.with_name("run")
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", garbage_data, run, *OVERRIDES, "checkpoint.keep_every=1"))
    return run


def list_skipped_steps(run):
    return [step for step, row in read_rows_by_step(run).items() if row.get("skipped")]


def count_garbage_tokens(run, step):
    garbage_text = Tokenizer.load(run).decode([GARBAGE_TOKEN_ID] * 4)
    return sum(
        document["tokens"] for document in api.inspect(run, step=step)["documents"] if garbage_text in document["text"]
    )


def test_garbage_batch_is_skipped_and_changes_nothing(garbage_run, tmp_path):
    assert list_skipped_steps(garbage_run) == [GARBAGE_STEP]
    files = [RunDirectory(garbage_run).checkpoints.get_path(step) / "rank-00000.safetensors" for step in (10, 11, 12)]
    assert files[0].read_bytes() == files[1].read_bytes() != files[2].read_bytes()


def test_inspect_names_garbage_and_fork_leaves_it_out(garbage_run, tmp_path):
    result = api.inspect(garbage_run, step=GARBAGE_STEP)
    assert result["skipped"]
    assert {document["data"] for document in result["documents"]} == {"data"}
    assert count_garbage_tokens(garbage_run, GARBAGE_STEP) > 0.9 * 8 * 128
    job = make_pretrain_kwargs("gpt-tiny", (), tmp_path, *OVERRIDES)
    api.pretrain(**job, fork=f"{garbage_run}@9", skip_steps=GARBAGE_STEP)
    assert list_skipped_steps(tmp_path) == []
    assert not any(count_garbage_tokens(tmp_path, step) for step in range(10, 14))


def test_spike_is_skipped_after_resume(garbage_data, garbage_run, tmp_path):
    job = make_pretrain_kwargs("gpt-tiny", garbage_data, tmp_path, *OVERRIDES)
    for stop_at in (GARBAGE_STEP - 1, None):
        api.pretrain(**job, stop_at=stop_at)
    assert read_rows_by_step(tmp_path) == read_rows_by_step(garbage_run)


@pytest.mark.slow
def test_spike_is_skipped_in_every_zero_stage(garbage_run, tmp_path, subtests):
    layouts = [[f"parallel.zero={zero_stage}"] for zero_stage in range(4)] + [
        ["parallel.zero=3", "parallel.offload=true"]
    ]
    jobs = [
        make_pretrain_kwargs("gpt-tiny", (), tmp_path / str(index), *OVERRIDES, *layout, fork=f"{garbage_run}@10")
        for index, layout in enumerate(layouts)
    ]
    run_on_ranks(2, run_pretrain_jobs, jobs)
    for layout, job in zip(layouts, jobs, strict=True):
        with subtests.test(" ".join(layout)):
            assert list_skipped_steps(job["out"]) == [GARBAGE_STEP]
            assert read_rows_by_step(job["out"])[13] == pytest.approx(read_rows_by_step(garbage_run)[13], rel=1e-5)


def test_run_stored_without_spike_factor_skips_nothing(garbage_data, tmp_path):
    job = make_pretrain_kwargs("gpt-tiny", garbage_data, tmp_path, *OVERRIDES)
    api.pretrain(**job, stop_at=1)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["config"]["stability.spike_factor"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    api.pretrain(**job)
    assert list_skipped_steps(tmp_path) == []


@given(st.lists(st.floats(0.1, 100), min_size=2, max_size=150))
def test_limit_is_same_whether_previous_step_has_finished(grad_norms):
    states = [StabilityState()]
    for step, grad_norm in enumerate(grad_norms, 1):
        states.append(states[-1].add_step(step, 1.0, grad_norm, is_skipped=False))
    next_step = len(grad_norms) + 1
    window = grad_norms[:-1][-64:]
    expected = 4 * max(window) if len(window) >= 8 else math.inf
    limits = [state.compute_grad_norm_limit(next_step, 4) for state in states[-2:]]
    assert limits[0] == limits[1] == pytest.approx(expected)


def test_lasting_rise_of_gradient_norm_is_accepted():
    state = StabilityState()
    skipped_steps = []
    for step in range(1, 100):
        grad_norm = 1.0 if step < 20 else 10.0
        is_skipped = grad_norm >= state.compute_grad_norm_limit(step, 4)
        state = state.add_step(step, 1.0, grad_norm, is_skipped)
        if is_skipped:
            skipped_steps.append(step)
    assert skipped_steps == list(range(20, 27))


def test_skipped_steps_after_damaging_update_do_not_count_as_healthy():
    state = StabilityState()
    for step in range(1, 60):
        is_damaged = step > 21
        state = state.add_step(step, 400.0 if is_damaged else 5.0, 1.0, is_skipped=22 <= step <= 37)
        assert state.find_healthy_checkpoint(range(1, step)) == (20 if is_damaged else None)
        assert state.has_diverged(step_count=100) == (step >= 57)
    assert state.first_elevated_step == 22


@pytest.mark.parametrize(
    ("losses", "expected_steps"),
    [
        ([2.25, 4.08, 7.11, 9.26, 4.64, 6.77, 4.59, 5.18, 3.85, 3.7, 2.75, 2.7, 3.2, 2.92, 2.73, 2.61], []),
        ([2.25] + [9.0] * 15, [16]),
    ],
)
def test_short_run_diverges_only_if_loss_does_not_recover(losses, expected_steps):
    state = StabilityState()
    diverged_steps = []
    for step, loss in enumerate(losses, start=1):
        state = state.add_step(step, loss, 1.0, is_skipped=False)
        if state.has_diverged(step_count=len(losses)):
            diverged_steps.append(step)
    assert diverged_steps == expected_steps


def test_diverged_run_stops_and_keeps_checkpoint_to_fork_from(pretrain, run, data_for, tmp_path):
    schedule = ("optimizer.kind=adamw", "optimizer.warmup_steps=1000", "train.steps=90")
    overrides = (*schedule, "optimizer.lr=100", "checkpoint.every=1", "checkpoint.keep=2")
    with pytest.raises(UserError, match="the run has diverged") as error:
        pretrain(*overrides)
    assert api.status(run.directory)["state"] == "failed"
    stop_step = api.status(run.directory)["step"]
    assert stop_step < 85
    source = str(error.value).partition("--fork ")[2].partition(",")[0]
    job = make_pretrain_kwargs("gpt-tiny", (), tmp_path / "fork", *schedule, "optimizer.lr=0.1", fork=source)
    assert api.pretrain(**job)["loss"] < read_rows_by_step(run.directory)[1]["loss"]
    result = pretrain(*overrides, "stability.stop_on_divergence=false", stop_at=stop_step + 1)
    assert result["steps"] == stop_step + 1


@pytest.mark.parametrize("recipe", ["gpt-tiny", "bert-tiny"])
def test_z_loss_applies_to_training_only(recipe, trained):
    overrides = ("train.steps=1", "optimizer.lr=0")
    plain_row = read_rows_by_step(trained(recipe, *overrides), "val_loss")[1]
    row = read_rows_by_step(trained(recipe, *overrides, "objective.z_loss=0.1"), "val_loss")[1]
    # At the start the logits are nearly zero, so their logsumexp is the log of the vocabulary size.
    assert row["loss"] - plain_row["loss"] == pytest.approx(0.1 * math.log(701) ** 2, rel=0.01)
    assert row["val_loss"] == plain_row["val_loss"]
