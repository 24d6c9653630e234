"""The watchdog ends a start that hangs, and lets a slow one finish."""

import itertools
import socket
import time
from types import SimpleNamespace

import pytest

from lexkiln import api, storage
from lexkiln.training.fault_tolerance import startup_monitor
from lexkiln.training.fault_tolerance.failure_reports import read_failure_reports
from support.ranks import start_rank_processes
from support.runs import assert_same_training, make_pretrain_kwargs
from support.slow_ranks import pretrain_with_startup_delay, read_slowly, run_busy_subprocess

RANK_1_HANG_ERROR = f"the start hung for 3 seconds: the others wait for rank 1 on {socket.gethostname()}"


def run_with_startup_delay(delay_name, data, directory):
    """Train in `directory`/run on two ranks, and return their exit codes."""
    job = make_pretrain_kwargs("gpt-tiny", data, directory / "run", "parallel.hang_seconds=3")
    processes = start_rank_processes(2, directory / "rendezvous", pretrain_with_startup_delay, delay_name, job)
    for process in processes:
        process.join(timeout=600)
        process.kill()
    return [process.exitcode for process in processes]


def compute_in_python(seconds):
    end_time = time.process_time() + seconds
    while time.process_time() < end_time:
        pass


@pytest.mark.parametrize("work", [compute_in_python, read_slowly, run_busy_subprocess])
def test_activity_sampler_detects_work(work, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=0.3).__next__, process_time=time.process_time)
    monkeypatch.setattr(startup_monitor, "time", clock)
    sampler = startup_monitor.ActivitySampler()
    work(0.3)
    assert sampler.poll()


@pytest.mark.slow
def test_watchdog_names_rank_that_hangs_before_connecting(data_for, trained, tmp_path):
    assert run_with_startup_delay("device", data_for("gpt"), tmp_path) == [1, 1]
    report, *_ = read_failure_reports(tmp_path / "run" / storage.STARTUP_DIRECTORY)
    assert report["error"] == RANK_1_HANG_ERROR
    assert [path.name for path in tmp_path.glob("suspect-*")] == [f"suspect-{socket.gethostname()}"]
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run"))
    assert_same_training(tmp_path / "run", trained("gpt-tiny"))
    assert not (tmp_path / "run" / storage.STARTUP_DIRECTORY).exists()


@pytest.mark.slow
def test_watchdog_names_rank_that_busy_waits_at_start(data_for, tmp_path):
    assert run_with_startup_delay("checkpoint", data_for("gpt"), tmp_path) == [1, 1]
    assert api.status(tmp_path / "run")["fault"]["error"] == RANK_1_HANG_ERROR


@pytest.mark.slow
def test_watchdog_waits_for_rank_that_reads_slowly(data_for, trained, tmp_path):
    assert run_with_startup_delay("slow_read", data_for("gpt"), tmp_path) == [0, 0]
    assert_same_training(tmp_path / "run", trained("gpt-tiny"))
