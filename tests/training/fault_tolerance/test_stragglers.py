"""A rank that is steadily slower than the others is reported."""

import socket

import pytest
import torch

from lexkiln import api
from lexkiln.distributed.mesh import Mesh, ParallelGroup
from lexkiln.training.fault_tolerance.failure_reports import read_stragglers
from lexkiln.training.fault_tolerance.stragglers import StragglerDetector, measure_matmul_seconds
from support.ranks import run_on_ranks
from support.runs import assert_same_training, make_pretrain_kwargs
from support.slow_ranks import pretrain_with_stragglers


@pytest.mark.slow
def test_status_lists_slow_device_and_slow_data_loader(data_for, trained, tmp_path):
    run_on_ranks(2, pretrain_with_stragglers, make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path))
    status = api.status(tmp_path)
    stragglers = [(straggler["rank"], straggler["host"], straggler["cause"]) for straggler in status["stragglers"]]
    assert stragglers == [(1, socket.gethostname(), "compute"), (0, socket.gethostname(), "data")]
    assert status["state"] == "finished"
    assert_same_training(tmp_path, trained("gpt-tiny"))


def test_rank_is_reported_only_while_steadily_slow(tmp_path, caplog):
    detector = StragglerDetector(Mesh(world_group=ParallelGroup(size=3)), ["a", "b", "c"], tmp_path)
    reported_hosts = []
    for slowdown in (0.5, 0.5, 0.1, 0.5, 0.5, 0.5, 0.5, 0.0):
        detector.update_report(torch.tensor([[0.0, 0.0], [0.1, 0.1], [slowdown, 0.0]]))
        reported_hosts.append([straggler["host"] for straggler in read_stragglers(tmp_path)])
    assert reported_hosts == [[], [], [], [], [], ["c"], ["c"], []]
    assert caplog.messages == [
        "Training is delayed by a slow device on rank 2 on c: 50% more time than the median rank"
    ]


@pytest.mark.gpu
def test_matmul_probe_on_gpu_leaves_random_state_unchanged():
    random_state = torch.cuda.get_rng_state()
    assert measure_matmul_seconds(torch.device("cuda", 0)) > 0
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
