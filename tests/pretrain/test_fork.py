"""A fork continues its parent exactly, may change the recipe, and does not depend on the parent afterwards."""

import json
import shutil
from collections import Counter

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.worker import build_pretraining_task
from lexkiln.training.step_ranges import parse_step_ranges
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import (
    TINY_OVERRIDES,
    assert_same_weights,
    make_pretrain_kwargs,
    read_metric_column,
    read_rows_by_step,
)

KEEP_ALL = ("checkpoint.every=1", "checkpoint.keep=100")


def assert_continues(fork, expected_run, first_step, tolerance=0):
    """Assert that `fork` has the rows of `expected_run` from `first_step` on, and no earlier ones."""
    expected_rows = {step: row for step, row in read_rows_by_step(expected_run).items() if step >= first_step}
    rows = read_rows_by_step(fork)
    assert rows.keys() == expected_rows.keys()
    for step, row in rows.items():
        assert row == pytest.approx(expected_rows[step], rel=tolerance, abs=0)


def list_step_texts(run, step):
    return [document["text"] for document in api.inspect(run, step=step)["documents"]]


@pytest.mark.parametrize("recipe", ["gpt-tiny", "bert-tiny", "vit-tiny"])
def test_fork_without_changes_is_bit_identical_to_parent(recipe, trained, train):
    parent = trained(recipe, "model.dropout=0.1", *KEEP_ALL)
    fork = train("fork", "model.dropout=0.1", recipe=recipe, fork=f"{parent}@3")
    assert_continues(fork, parent, 4)
    assert_same_weights(fork, parent)


@pytest.mark.slow
def test_fork_on_another_layout_matches_parent(trained, tmp_path):
    parent = trained("gpt-tiny", *KEEP_ALL)
    layout = ("parallel.tensor=2", "parallel.zero=3")
    job = make_pretrain_kwargs("gpt-tiny", (), tmp_path, *layout, fork=parent / "checkpoints/step-00000002")
    run_on_ranks(4, run_pretrain_jobs, [job])
    assert_continues(tmp_path, parent, 3, tolerance=1e-5)


def test_fork_resumes_after_parent_is_deleted(trained, train, tmp_path):
    parent = shutil.copytree(trained("gpt-tiny", *KEEP_ALL), tmp_path / "parent")
    train("fork", fork=f"{parent}@2", stop_at=3)
    shutil.rmtree(parent)
    fork = train("fork", fork=f"{parent}@2")
    assert_continues(fork, trained("gpt-tiny", *KEEP_ALL), 3)
    assert json.loads((fork / "run.json").read_text())["fork"]["parent"] == "parent"
    assert api.status(fork)["state"] == "finished"


def test_fork_of_continued_run_keeps_its_learning_rate_and_data_order(trained, train):
    parent = train("parent", *KEEP_ALL, "train.seq_len=20", init=trained("gpt-tiny"))
    assert_continues(train("fork", "train.seq_len=20", fork=f"{parent}@3"), parent, 4)


def test_cooldown_fork_equals_run_with_shorter_schedule(train):
    schedule = ("optimizer.schedule=wsd", "optimizer.warmup_steps=2", "optimizer.decay_steps=3")
    parent = train("parent", *schedule, "train.steps=100", stop_at=5)
    short_run = train("short", *schedule, "train.steps=8")
    fork = train("fork", *schedule, "train.steps=8", fork=parent)
    assert_continues(fork, short_run, 6)
    assert read_metric_column(short_run, "lr") == pytest.approx([0.007 * k / 6 for k in (3, 6, 6, 6, 6, 6, 4, 2)])


def test_fork_budget_includes_parent_tokens(trained, tmp_path):
    parent = trained("gpt-tiny", *KEEP_ALL)  # 6 steps of 155 tokens
    overrides = ["train.tokens=1.33k", "train.global_batch=2", "train.seq_len=50"]
    api.pretrain(parent / "config.yaml", fork=parent, out=tmp_path, set=overrides)
    assert read_metric_column(tmp_path, "tokens") == [1030, 1130, 1230, 1330]


def test_fork_changes_rope_settings(trained, train):
    parent = trained("gpt-tiny", *KEEP_ALL)
    fork = train("fork", "model.rope_theta=3", fork=f"{parent}@5")
    assert read_metric_column(fork, "loss")[0] != read_metric_column(parent, "loss")[-1]
    assert json.loads((fork / "run.json").read_text())["config"]["model.rope_theta"] == 3


def test_forks_repeat_no_token_across_changes_of_mixture_batch_and_length(halves, train, tmp_path):
    first, second = halves
    chain = [
        ({first: 1}, ("train.steps=3",)),
        ({first: 1, second: 3}, ("train.steps=6", "train.global_batch=7")),
        ({second: 1}, ("train.steps=8", "train.seq_len=70")),
        ({second: 1, first: 1}, ("train.steps=12", "train.seq_len=12")),
    ]
    read_counts = Counter()
    parent = {}
    for index, (data, overrides) in enumerate(chain):
        run = train(str(index), *overrides, data=data, **parent)
        job = build_job("gpt-tiny", data, run, None, [*TINY_OVERRIDES, *overrides], 1, fork_source=parent.get("fork"))
        (stage,) = job.list_stages()
        task = build_pretraining_task(job, job.recipe)
        task.start_stage(stage.schedule)
        task.build_batch = lambda windows, training: windows
        for step in stage.schedule.steps:
            for window in task.build_train_batch(stage.schedule.get_sample_indices(step)):
                length = window.stream.element_count  # It also identifies the dataset.
                read_counts.update((length, (window.start + offset) % length) for offset in range(window.size))
        parent = {"fork": run}
    assert read_counts.total() == read_metric_column(run, "tokens")[-1]
    assert max(read_counts.values()) == 1


def test_fork_leaves_out_data_of_skipped_steps(trained, train):
    parent = trained("gpt-tiny", *KEEP_ALL)
    fork = train("fork", *KEEP_ALL, fork=f"{parent}@1", skip_steps="3-4")
    assert [list_step_texts(fork, step) for step in (2, 3, 4)] == [list_step_texts(parent, step) for step in (2, 5, 6)]
    assert read_metric_column(fork, "loss")[0] == read_metric_column(parent, "loss")[1]
    assert read_metric_column(fork, "loss")[1] != read_metric_column(parent, "loss")[2]
    assert_continues(train("fork-of-fork", fork=f"{fork}@2"), fork, 3)
    with pytest.raises(UserError, match="here or in an ancestor"):
        train("too-early", "train.seq_len=20", fork=f"{fork}@2")
    assert read_metric_column(train("later", "train.seq_len=20", fork=f"{fork}@3"), "step") == [4, 5, 6]


def test_fork_rejects_replaced_parent_data(halves, train, tmp_path):
    data = shutil.copytree(halves[0], tmp_path / "data")
    parent = train("parent", data=data, stop_at=1)
    shutil.rmtree(data)
    shutil.copytree(halves[1], data)
    with pytest.raises(UserError, match="is no longer the data that the run was trained on"):
        train("fork", fork=parent)


@pytest.mark.parametrize("overrides", [["model.context=64"], ["train.seq_len=64"]])
def test_fork_cannot_add_learned_positions(overrides, trained, train):
    with pytest.raises(UserError, match=r"model\.context"):
        train("fork", "train.steps=7", *overrides, recipe="gpt2-tiny", fork=trained("gpt2-tiny"))


def test_skipped_steps_have_parent_numbering_when_batch_size_changes(trained, train):
    parent = trained("gpt-tiny", *KEEP_ALL)
    fork = train("fork", "train.global_batch=10", "train.steps=2", fork=f"{parent}@1", skip_steps="3")
    assert list_step_texts(fork, 2) == list_step_texts(parent, 2) + list_step_texts(parent, 4)


def test_fork_of_run_without_stored_schedule_needs_its_data(trained, train, data_for, tmp_path):
    parent = shutil.copytree(trained("gpt-tiny", *KEEP_ALL), tmp_path / "parent")
    (parent / "schedule.json").unlink()
    with pytest.raises(UserError, match="pass the --data that it was trained on"):
        train("fork", fork=f"{parent}@3")
    assert_continues(train("fork", fork=f"{parent}@3", data=data_for("gpt")), parent, 4)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["model.layers=3"], {}, "cannot change model.layers from 2 to 3"),
        (["optimizer.kind=adamw"], {}, "cannot change optimizer.kind from muon to adamw"),
        (["train.seed=1"], {}, "cannot change train.seed"),
        (["train.precision=fp16"], {}, "cannot change train.precision"),
        (["train.steps=3"], {}, "the recipe ends at step 3, and the fork starts after step 3"),
        ([], {"skip_steps": "3-4"}, "includes step 3, which .* has already trained on"),
        (["train.seq_len=20"], {"skip_steps": "5"}, "before data that --skip-steps leaves out"),
        ([], {"init": "model"}, "pass one of them"),
        ([], {"recipe": "bert-tiny"}, "the recipe is for the bert family"),
    ],
)
def test_fork_rejects_change_that_it_cannot_carry_out(overrides, options, message, trained, train, tmp_path):
    with pytest.raises(UserError, match=message):
        train("fork", *overrides, fork=f"{trained('gpt-tiny', *KEEP_ALL)}@3", **options)
    assert not (tmp_path / "fork").exists()


def test_fork_rejects_data_with_another_tokenizer(trained, train, prepared):
    with pytest.raises(UserError, match="does not match that of the data"):
        train("fork", "train.steps=7", fork=trained("gpt-tiny"), data=prepared["unigram"])


def test_fork_resumes_only_with_same_parent_and_step(trained, train):
    parent = trained("gpt-tiny", *KEEP_ALL)
    train("fork", fork=f"{parent}@3", stop_at=4)
    for options in (
        {"fork": f"{parent}@2"},
        {"fork": trained("gpt-tiny", "train.seed=5")},
        {"fork": parent, "skip_steps": "6"},
    ):
        with pytest.raises(UserError, match=r"it was started with --fork run-\d+@3\."):
            train("fork", **options)
    with pytest.raises(UserError, match="the --fork fingerprint differs"):
        train("fork")


@pytest.mark.parametrize("text", ["120-130,200", " 200 , 120 - 130 ,", "120..130,200", "120:130,200-200"])
def test_parse_step_ranges_accepts_common_spellings(text):
    assert parse_step_ranges(text, "--skip-steps") == ((120, 130), (200, 200))


@pytest.mark.parametrize("text", ["5-3", "-3", "a", "1-2-3"])
def test_parse_step_ranges_rejects_invalid_text(text):
    with pytest.raises(UserError, match="takes steps and ascending ranges"):
        parse_step_ranges(text, "--skip-steps")
