"""Training under the real launchers: `deepspeed`, `torchrun` and `--ranks`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.launch.local import build_launcher_command, run_launcher
from lexkiln.training.run_directory import RunDirectory
from support.runs import assert_same_training, make_pretrain_argv, make_pretrain_kwargs, run_cli, run_cli_json
from support.waiting import is_alive, wait_until

SCRIPTS_DIRECTORY = Path(sys.executable).parent
REPORT_DEVICES_MODULE = """
import os, pathlib
pathlib.Path(f"{__file__}.rank{os.environ['RANK']}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def master_flags():
    """The launcher flags for a rendezvous on a loopback port, which stays bound so that no other test is given it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield ["--master_addr", "127.0.0.1", "--master_port", str(reservation.getsockname()[1])]


@pytest.fixture
def make_argv(data_for):
    """A function that returns the command line of a tiny GPT run."""

    def make_gpt_argv(recipe, output_directory, *overrides):
        kwargs = make_pretrain_kwargs(recipe, data_for(recipe), output_directory, *overrides)
        return [str(argument) for argument in make_pretrain_argv(kwargs)]

    return make_gpt_argv


def test_deepspeed_on_four_ranks_matches_single_process(trained, make_argv, master_flags, tmp_path):
    launcher = [SCRIPTS_DIRECTORY / "deepspeed", *master_flags, "--num_accelerators", "4", "--module"]
    argv = make_argv("gpt-tiny", tmp_path, "parallel.tensor=2", "parallel.zero=3")
    process = run_cli(*argv, "--json", launcher=launcher, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    assert process.returncode == 0, process.stderr
    results = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]
    assert [result["steps"] for result in results] == [6]
    assert_same_training(tmp_path, trained("gpt-tiny"))


def test_torchrun_matches_single_process(trained, make_argv, master_flags, tmp_path):
    launcher = [SCRIPTS_DIRECTORY / "torchrun", *master_flags, "--nproc-per-node", "2", "-m"]
    result = run_cli_json(*make_argv("gpt2-tiny", tmp_path), launcher=launcher)
    assert result["steps"] == 6
    assert_same_training(tmp_path, trained("gpt2-tiny"))


def test_deepspeed_on_two_nodes_without_ssh_matches_single_process(trained, make_argv, master_flags, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    launcher = [SCRIPTS_DIRECTORY / "deepspeed", "--hostfile", hostfile, "--no_ssh", *master_flags]
    argv = make_argv("gpt-tiny", tmp_path / "run")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([*launcher, "--node_rank", node_rank, "--module", "lexkiln", *argv], env=environment)
        for node_rank in ("0", "1")
    ]
    assert [process.wait(timeout=600) for process in processes] == [0, 0]
    assert len(list((tmp_path / "run").glob("checkpoints/*/rank-*"))) == 2
    assert_same_training(tmp_path / "run", trained("gpt-tiny"))


def test_launcher_gives_ranks_only_devices_of_job(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-7f,6")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "report_devices.py").write_text(REPORT_DEVICES_MODULE)
    command = build_launcher_command(2, "cuda", ["report_devices"], node_rank=1, node_count=2)
    assert run_launcher(command, "cuda", "unused") == 0
    devices_by_rank = {path.suffix: path.read_text() for path in tmp_path.glob("report_devices.py.rank*")}
    assert devices_by_rank == {".rank2": "5,GPU-7f", ".rank3": "5,GPU-7f"}


@pytest.mark.parametrize(
    ("target", "signal_number", "exit_code", "error_pattern"),
    [
        ("command", signal.SIGINT, 130, None),
        ("command", signal.SIGKILL, -9, None),
        ("rank", signal.SIGKILL, 1, "rank 1 on .* was killed"),
    ],
)
def test_signal_leaves_no_orphan_process(target, signal_number, exit_code, error_pattern, make_argv, tmp_path):
    argv = make_argv("gpt-tiny", tmp_path, "train.steps=10000000")
    command = [sys.executable, "-m", "lexkiln", *argv, "--ranks", "2"]
    run = RunDirectory(tmp_path)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or any(run.metrics.read_rows()))
        descendants = psutil.Process(process.pid).children(recursive=True)
        # Python's resource trackers exit on their own, just after the process that they track.
        launcher_and_ranks = [child for child in descendants if "resource_tracker" not in child.cmdline()[-1]]
        with pytest.raises(UserError, match="another job is writing"), run.lock_and_initialize(None, {}, None):
            pass
        os.kill(process.pid if target == "command" else launcher_and_ranks[-1].pid, signal_number)
        stderr = process.stderr.read()
    assert (len(launcher_and_ranks), process.returncode) == (3, exit_code), stderr
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=120)
    status = api.status(tmp_path)
    if error_pattern:
        assert re.search(error_pattern, stderr)
        assert re.search(error_pattern, status["fault"]["error"])
    else:
        assert (status["state"], status["saved_step"]) == ("stopped", status["step"])
    assert "Traceback" not in stderr
