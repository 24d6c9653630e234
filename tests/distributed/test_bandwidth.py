"""Bus bandwidth follows the definition of nccl-tests, and a collective with a wrong result is reported."""

import pytest
import torch

from lexkiln.launch import doctor
from support import process_groups
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow
TENSOR_BYTES = 4 << 20


def test_bandwidth_is_bus_bandwidth_of_slowest_rank():
    reports = run_on_ranks(4, process_groups.measure_bandwidth_with_fixed_clock, 2)
    algorithm_bandwidth = TENSOR_BYTES / 1e9 / (4 / 5)  # The last rank takes 4 seconds for 5 iterations.

    def build_expected_row(rank_count, all_reduce_factor, shard_factor):
        return {
            "ranks": rank_count,
            "tensor_bytes": TENSOR_BYTES,
            "all_reduce_gb_per_second": pytest.approx(all_reduce_factor * algorithm_bandwidth),
            "reduce_scatter_gb_per_second": pytest.approx(shard_factor * algorithm_bandwidth),
            "all_gather_gb_per_second": pytest.approx(shard_factor * algorithm_bandwidth),
        }

    pair_row = build_expected_row(2, 1, 0.5)
    assert reports == [{"tensor": pair_row, "data": pair_row, "world": build_expected_row(4, 1.5, 0.75)}] * 4


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather"])
def test_doctor_fails_on_every_rank_if_one_element_is_wrong(name):
    for result in run_on_ranks(3, process_groups.run_doctor_with_corrupt_collective, name):
        assert not result["passed"]
        assert result["findings"]["collectives"]["found"] == (
            f"{name} on the data group gave an incorrect result on rank 1"
        )


def test_doctor_measures_within_and_across_nodes():
    bandwidth = run_on_ranks(6, process_groups.run_doctor_on_nodes, 3)[0]["bandwidth"]
    assert {name: row["ranks"] for name, row in bandwidth.items()} == {"tensor": 3, "data": 2, "world": 6}


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_measures_bandwidth_of_local_ranks(device_type, monkeypatch):
    rank_count = torch.cuda.device_count() if device_type == "cuda" else 2
    if rank_count < 2:
        pytest.skip("needs two CUDA devices")
    monkeypatch.setenv("DS_ACCELERATOR", device_type)
    result, bandwidth = doctor._check_collectives_on_local_ranks()
    assert result["verdict"] == "ok"
    assert bandwidth["data"]["ranks"] == rank_count
