"""Sixteen real ranks train like a single process."""

import pytest

from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, assert_same_weights, make_pretrain_kwargs

pytestmark = pytest.mark.slow
# One data-parallel rank of 8 gets a second micro-batch. The recipe's optimizer is Muon.
OVERRIDES = ("train.global_batch=17", "train.steps=3")
LAYOUTS = {"tensor 2 x data 8, ZeRO 1": (2, 1), "data 16, ZeRO 3": (1, 3)}


def test_sixteen_ranks_match_single_process(trained, data_for, tmp_path, subtests):
    jobs = {}
    for name, (tp_size, zero_stage) in LAYOUTS.items():
        overrides = [*OVERRIDES, f"parallel.tensor={tp_size}", f"parallel.zero={zero_stage}"]
        jobs[name] = make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path / f"zero-{zero_stage}", *overrides)
    run_on_ranks(16, run_pretrain_jobs, list(jobs.values()))
    expected_run = trained("gpt-tiny", *OVERRIDES)
    for name, job in jobs.items():
        with subtests.test(name):
            assert len(list(job["out"].glob("checkpoints/*/rank-*"))) == 16
            assert_same_training(job["out"], expected_run)
            assert_same_weights(job["out"], expected_run, tolerance=1e-4)
