"""Every row reaches W&B exactly once, tested with the real client and a mock server on loopback."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from lexkiln import api
from lexkiln.distributed.mesh import Mesh
from lexkiln.training.config import JobConfig
from lexkiln.training.fault_tolerance.graceful_stop import install_signal_handler
from lexkiln.training.monitoring import wandb_logger
from lexkiln.training.monitoring.wandb_outbox import WandbOutbox
from lexkiln.training.run_directory import RunDirectory
from support.dashboards import build_offline_wandb_environment
from support.runs import assert_same_training, make_pretrain_argv, make_pretrain_kwargs
from support.waiting import is_alive, wait_until
from support.wandb_server import DISCONNECT, MockWandbServer

UPLOADER_MODULE = "lexkiln.training.monitoring.wandb_uploader"
SHORT_TIMEOUT_UPLOADER = f"""
import pathlib, sys
import {UPLOADER_MODULE} as uploader
uploader._PROGRESS_CHECK_SECONDS = uploader._CONFIRMATION_SECONDS = 1
{{setup}}
sys.exit(uploader.main(pathlib.Path(sys.argv[1]), int(sys.argv[2])))
"""
# Later connections keep the usual timeout, which a loaded machine may need.
SHORT_FIRST_CONNECTION_SETUP = """
import os
uploader._WANDB_SETTINGS["init_timeout"] = 1
os.register_at_fork(after_in_parent=lambda: uploader._WANDB_SETTINGS.update(init_timeout=60))
"""
FAST_STOP_POLLING_SETUP = """
from wandb.sdk.lib.run_stopping import RunStopChecker
RunStopChecker.__init__.__kwdefaults__["poll_interval"] = 0.1
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(wandb_logger, "_FINISH_TIMEOUT_SECONDS", 600)
    with MockWandbServer() as server:
        variables = build_offline_wandb_environment(tmp_path) | {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1",
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MIN_SECONDS": "0.1",
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS": "0.1",
            "WANDB_X_FILE_STREAM_RETRY_MAX": "1",  # The client then drops its rows almost at once.
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """An empty run whose uploader has short timeouts. An indirect parameter is more code for it to run first."""
    script = SHORT_TIMEOUT_UPLOADER.format(setup=getattr(request, "param", ""))
    monkeypatch.setattr(wandb_logger, "_UPLOADER_COMMAND", (sys.executable, "-c", script))
    (tmp_path / "run").mkdir()
    return RunDirectory(tmp_path / "run")


@contextlib.contextmanager
def start_attempt(run):
    """Yield a function that logs the given steps, as the trainer does."""
    logger = wandb_logger.WandbLogger(JobConfig(wandb={"project": "tests"}), run, Mesh())

    def log_steps(*steps):
        for step in steps:
            row = {"step": step, "tokens": 8 * step, "loss": 1 / step, "tokens_per_s": 8.0}
            run.metrics.append_row(row)
            logger.log_step(row)

    with logger.finish_on_exit():
        logger.start_run(0)
        yield log_steps


def get_stored_steps(server):
    return [row["step"] for row in server.history if "loss" in row]


@pytest.mark.parametrize("run", [SHORT_FIRST_CONNECTION_SETUP], ids=["short_first_connection"], indirect=True)
def test_rows_reach_server_that_is_unreachable_at_start(server, run, capfd):
    with start_attempt(run) as log_steps:
        log_steps(1, 2)
        wait_until(lambda: "The upload to W&B failed" in capfd.readouterr().err)
        server.start()
        wait_until(lambda: get_stored_steps(server) == [1, 2])
        log_steps(3)
    assert (get_stored_steps(server), server.exit_code) == ([1, 2, 3], 0)


@pytest.mark.parametrize("failure", [DISCONNECT, 429])
def test_rows_that_client_drops_during_training_are_sent_again(failure, server, run):
    server.start()
    with start_attempt(run) as log_steps:
        log_steps(1)
        wait_until(lambda: server.history)
        server.upload_failure = failure
        log_steps(2, 3)
        wait_until(lambda: server.failed_request_count >= 2)
        server.upload_failure = None
        log_steps(4)
        wait_until(lambda: get_stored_steps(server) == [1, 2, 3, 4])
        assert server.exit_code is None
    assert (get_stored_steps(server), server.exit_code) == ([1, 2, 3, 4], 0)


def test_rows_that_client_drops_at_end_are_reported_and_sent_by_uploader_command(server, run, caplog):
    server.start()
    server.upload_failure = 429
    with start_attempt(run) as log_steps:
        log_steps(1, 2)
    assert "W&B does not have every row yet" in caplog.text
    server.upload_failure = None
    subprocess.run([sys.executable, "-m", UPLOADER_MODULE, run.directory], check=True)
    assert (get_stored_steps(server), server.exit_code) == ([1, 2], 0)


def test_rows_follow_history_that_predates_outbox(server, run):
    server.start()
    server.answer_query({"query": "mutation UpsertBucket", "variables": {"name": "old", "project": "tests"}})
    server.history = [{"_step": 0, "step": 1, "loss": 1.0}, {"_step": 1, "samples": "a table"}]
    run.metrics.append_row({"step": 1, "tokens": 8, "loss": 1.0, "tokens_per_s": 8.0})
    for step in (2, 3):
        with start_attempt(run) as log_steps:
            log_steps(step)
    assert get_stored_steps(server) == [1, 1, 2, 3]


def test_killed_run_sends_its_backlog_after_resume(server, data_for, tmp_path):
    server.start()
    run = RunDirectory(tmp_path / "run")
    overrides = ("wandb.project=tests", "train.steps=100000", "checkpoint.every=7")
    kwargs = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), run.directory, *overrides)
    with subprocess.Popen([sys.executable, "-m", "lexkiln", *make_pretrain_argv(kwargs)]) as process:
        try:
            wait_until(lambda: server.history)
            server.failure = DISCONNECT
            wait_until(lambda: run.checkpoints.get_latest_step() > len(server.history))
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_alive, descendants)))
    server.failure = None
    api.pretrain(**kwargs, stop_at=run.metrics.summarize()["steps"] + 2)
    for row in run.metrics.read_rows():
        assert sum(row.items() <= stored_row.items() for stored_row in server.history) == 1
    assert [row["_step"] for row in server.history] == list(range(len(server.history)))
    assert "samples_json" in server.history[-1]  # The mock has no artifact storage, which a table needs.


def test_missing_api_key_warns_without_stopping_training(
    server, prepared, trained, tmp_path, monkeypatch, caplog, capfd
):
    server.start()
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_API_KEY")
    overrides = ("wandb.project=tests", "wandb.mode=online")
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], tmp_path / "run", *overrides))
    assert "API key" in capfd.readouterr().err
    assert "W&B does not have every row yet" in caplog.text
    assert_same_training(tmp_path / "run", trained("gpt-tiny"), 0)


@pytest.mark.parametrize("run", [FAST_STOP_POLLING_SETUP], ids=["fast_polling"], indirect=True)
def test_stop_button_interrupts_training(server, run):
    server.start()
    server.is_stop_requested = True
    received_signals = []
    with install_signal_handler(lambda number, _: received_signals.append(number)), start_attempt(run) as log_steps:
        log_steps(1)  # The response to an upload carries the request. Without one, the client asks every 30 seconds.
        wait_until(lambda: received_signals)
    assert received_signals == [signal.SIGINT]


def test_outbox_skips_line_that_kill_truncated(tmp_path):
    outbox = WandbOutbox(tmp_path)
    outbox.create()
    outbox.append_entries([{"metrics": {"step": 1}}, {"metrics": {"step": 2}}])
    entries_path = tmp_path / "wandb" / "outbox.jsonl"
    os.truncate(entries_path, entries_path.stat().st_size - 3)
    assert list(outbox.read_new_entries()) == [{"metrics": {"step": 1}}]
    outbox.create()
    outbox.append_entries([{"metrics": {"step": 3}}])
    assert list(outbox.read_new_entries()) == [{"metrics": {"step": 3}}]
