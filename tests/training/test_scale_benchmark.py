"""The scale benchmark can play one rank of a large job, so it keeps up with the trainer's internals."""

import pytest
from scale import compute_least_bytes
from scale_rank import RankJob, count_step_bytes, measure_start

from support.ranks import run_on_ranks

WORLD_SIZE = 64
OVERRIDES = [
    *("model.layers=2", "model.hidden=64", "model.heads=4", "train.seq_len=8", "train.global_batch=32"),
    *("train.device=cpu", "train.precision=bf16", "parallel.tensor=2"),
]


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [1, 3])
def test_fake_rank_resumes_from_two_files(zero_stage, prepared, tmp_path):
    job = RankJob("gpt-tiny", WORLD_SIZE, [*OVERRIDES, f"parallel.zero={zero_stage}"], prepared["bpe"], tmp_path)
    (fresh,) = run_on_ranks(1, measure_start, job, False)
    (resumed,) = run_on_ranks(1, measure_start, job, True)
    assert resumed.state_checksum == fresh.state_checksum
    assert resumed.checkpoint_open_count <= 3  # The third is the index.
    assert resumed.read_bytes > resumed.state_bytes


@pytest.mark.slow
def test_fake_rank_sends_least_bytes_for_zero1(prepared, tmp_path):
    job = RankJob("gpt-tiny", WORLD_SIZE, [*OVERRIDES, "parallel.zero=1"], prepared["bpe"], tmp_path)
    (cost,) = run_on_ranks(1, count_step_bytes, job)
    least_bytes = compute_least_bytes({"zero": 1, "passes": 1, "data": 32}, cost.parameter_count)
    assert cost.sent_bytes["data"] == pytest.approx(least_bytes, rel=0.02)
