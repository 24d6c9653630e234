"""A run saves and stops on a signal or before its deadline, and identifies a rank that fails or hangs."""

from types import SimpleNamespace

import pytest

from lexkiln import api
from lexkiln.errors import Stopped
from lexkiln.extend import Callback
from lexkiln.training.checkpoint import writer
from lexkiln.training.fault_tolerance import failure_reports, graceful_stop
from lexkiln.training.run_directory import RunDirectory
from support.faults import format_callback_override, pretrain_with_fault
from support.ranks import start_rank_processes
from support.runs import assert_same_training, make_pretrain_kwargs

pytestmark = pytest.mark.slow


def run_with_fault(fault, world_size, data, directory, *overrides):
    """Train in `directory`/run with `fault` injected into rank 1, and return the exit codes and the run's status."""
    job = make_pretrain_kwargs("gpt-tiny", data, directory / "run", *overrides)
    processes = start_rank_processes(world_size, directory / "rendezvous", pretrain_with_fault, fault, job)
    for rank, process in enumerate(processes):
        is_frozen = fault == "freeze" and rank == 1
        process.join(timeout=0 if is_frozen else 600)
        process.kill()
    return [process.exitcode for process in processes], api.status(directory / "run")


def test_signal_to_one_rank_stops_all_ranks_at_same_step(data_for, trained, tmp_path):
    exit_codes, status = run_with_fault("signal", 2, data_for("gpt"), tmp_path)
    assert exit_codes == [75, 75]
    assert (status["state"], status["step"], status["saved_step"]) == ("stopped", 3, 3)
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run"))
    assert_same_training(tmp_path / "run", trained("gpt-tiny"))
    assert api.status(tmp_path / "run")["state"] == "finished"


def test_rank_failure_terminates_all_ranks_and_reports_root_cause(data_for, tmp_path):
    exit_codes, status = run_with_fault("raise", 2, data_for("gpt"), tmp_path)
    assert (exit_codes, status["state"]) == ([1, 1], "failed")
    assert [status["fault"][key] for key in ("rank", "step", "error")] == [1, 3, "ZeroDivisionError: division by zero"]
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run"))
    assert "fault" not in api.status(tmp_path / "run")


def test_watchdog_reports_only_the_hung_rank(data_for, tmp_path):
    overrides = ("parallel.tensor=2", "parallel.hang_seconds=5")
    exit_codes, status = run_with_fault("hang", 4, data_for("gpt"), tmp_path, *overrides)
    assert exit_codes == [1] * 4
    assert status["fault"]["error"].partition(" on ")[0] == "step 3 hung for 5 seconds: the others wait for rank 1"
    assert status["fault"]["error"].count("rank ") == 1
    reports = failure_reports.read_failure_reports(RunDirectory(tmp_path / "run").failure_reports_directory)
    stacks_by_rank = {report["rank"]: report["stack"] for report in reports}
    assert "time.sleep(600)" in stacks_by_rank[1]


def test_watchdog_reports_unresponsive_rank(data_for, tmp_path):
    _, status = run_with_fault("freeze", 2, data_for("gpt"), tmp_path, "parallel.hang_seconds=3")
    assert "no response from rank 1 on" in status["fault"]["error"]


class SimulatedClock(Callback):
    """A clock on which a step takes 1 second, and saving a checkpoint takes 20."""

    now = 0.0

    def on_step_begin(self, context):
        self.now += 1

    def on_checkpoint(self, step, directory):
        self.now += 20


def test_slow_checkpoint_finishes_before_deadline(data_for, tmp_path, monkeypatch):
    clock = SimulatedClock()
    for module in (writer, graceful_stop):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    save = writer.AsyncCheckpointWriter.save

    def save_synchronously(self, *arguments):  # Otherwise, the disk's speed would decide when the clock advances.
        save(self, *arguments)
        self.wait()

    monkeypatch.setattr(writer.AsyncCheckpointWriter, "save", save_synchronously)
    monkeypatch.setenv("LEXKILN_DEADLINE", "120")
    overrides = ("train.steps=400", format_callback_override(clock))
    with pytest.raises(Stopped):
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path, *overrides))
    status = api.status(tmp_path)
    assert status["saved_step"] == status["step"] > 10
    assert clock.now < 120
