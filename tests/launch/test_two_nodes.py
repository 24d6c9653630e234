"""A corpus is prepared and trained on across two nodes with separate network stacks, of which one is killed."""

import contextlib
import json
import secrets
import sys
from pathlib import Path

import pytest

from lexkiln import api
from lexkiln.training.run_directory import RunDirectory
from support.corpora import read_directory_contents
from support.nodes import create_two_nodes
from support.runs import assert_same_training, make_pretrain_argv, make_pretrain_kwargs
from support.waiting import wait_until

pytestmark = pytest.mark.slow
FILE_COUNT = 2100  # This many small files make two work units.
# On a node, the filter returns only once both nodes have called it, so Ray has to run a work unit on each.
FILTER_MODULE = """
import functools, os, pathlib, socket, time

@functools.cache
def wait_for_both_nodes():
    directory = pathlib.Path(__file__).parent
    (directory / f"filtered-on-{socket.gethostname()}").touch()
    while len(list(directory.glob("filtered-on-*"))) < 2:
        time.sleep(0.1)

def keep(text):
    if "SLURM_NODEID" in os.environ:
        wait_for_both_nodes()
    return True
"""
# The second node blocks before step 4, so the checkpoint of step 2 is the last one, and step 3 has to be repeated.
CALLBACK_MODULE = """
import pathlib, threading
from lexkiln.extend import Callback

class BlockSecondNode(Callback):
    def on_step_begin(self, context):
        if (context.step, context.mesh.world_group.rank) == (4, 1):
            pathlib.Path(__file__).with_name("blocked").touch()
            threading.Event().wait()

    def on_checkpoint(self, step, directory):
        pathlib.Path(__file__).with_name("saved").touch()
"""


@pytest.fixture
def nodes(tmp_path):
    with create_two_nodes(tmp_path) as nodes:
        yield nodes


@pytest.fixture
def start_job(nodes, tmp_path):
    """A context manager that yields the process `build_command(node_rank)` of each node, and then prints their logs."""

    @contextlib.contextmanager
    def start_processes(build_command):
        job_variables = {
            "SLURM_JOB_NUM_NODES": "2",
            "SLURM_CPUS_PER_TASK": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        with contextlib.ExitStack() as stack:
            processes = []
            for node_rank, node in enumerate(nodes):
                log_path = tmp_path / f"{node.name}.log"
                stack.callback(lambda path=log_path: print(path.name, path.read_text()))
                variables = job_variables | {"SLURM_NODEID": str(node_rank)}
                command = build_command(node_rank)
                processes.append(stack.enter_context(node.start_process(command, log_path, **variables)))
            yield processes

    return start_processes


def build_node_main_command(scratch_directory, launch_mode, argv):
    """Return what `srun` runs on each node of a submitted job."""
    scratch_directory.mkdir(exist_ok=True)
    return [sys.executable, "-m", "lexkiln.launch.slurm.node_main", scratch_directory, launch_mode, 1, *argv]


def wait_for_success(processes):
    def poll_exit_codes():
        return [process.poll() for process in processes]

    wait_until(lambda: any(poll_exit_codes()) or None not in poll_exit_codes())
    assert poll_exit_codes() == [0, 0]


def test_two_nodes_prepare_train_and_resume_like_single_process(nodes, start_job, paragraphs, tokenizers, tmp_path):
    for node in nodes:
        assert [route["dst"] for route in json.loads(node.run("ip", "-json", "route"))] == ["192.0.2.10/31"]
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for index in range(FILE_COUNT):
        (corpus / f"{index}.txt").write_text(f"{index}: {paragraphs[index % len(paragraphs)]}")
    (tmp_path / "node_filter.py").write_text(FILTER_MODULE)
    (tmp_path / "node_callback.py").write_text(CALLBACK_MODULE)

    settings = ["val_fraction=0.05", f"clean.filter={tmp_path}/node_filter.py:keep"]
    argv = ["prepare", corpus, "--out", tmp_path / "data", "--tokenizer", tokenizers["bpe"], "--set", *settings]
    with start_job(lambda _: build_node_main_command(tmp_path / "prepare", "ray", argv)) as processes:
        wait_for_success(processes)
    assert {path.name for path in tmp_path.glob("filtered-on-*")} == {"filtered-on-node-0", "filtered-on-node-1"}
    api.prepare(corpus, out=tmp_path / "expected-data", tokenizer=tokenizers["bpe"], set=[*settings, "workers=1"])
    assert read_directory_contents(tmp_path / "data") == read_directory_contents(tmp_path / "expected-data")

    run = RunDirectory(tmp_path / "run")
    job = make_pretrain_kwargs("gpt-tiny", tmp_path / "data", run.directory, "checkpoint.every=2", "parallel.zero=1")
    argv = [*make_pretrain_argv(job), f"custom.callbacks={tmp_path}/node_callback.py:BlockSecondNode"]
    with start_job(lambda _: build_node_main_command(tmp_path / "train", "cpu", argv)) as processes:
        markers = [tmp_path / "blocked", tmp_path / "saved"]
        wait_until(lambda: all(map(Path.exists, markers)) or any(process.poll() is not None for process in processes))
        assert [process.poll() for process in processes] == [None, None]
        processes[1].kill()
        assert processes[0].wait(timeout=500) == 1  # The job script requeues the job on this exit code.
    log = (tmp_path / "node-0.log").read_text()
    assert "error: rank 0 lost its connection to another rank" in log
    assert "Traceback" not in log
    assert not (tmp_path / "train" / "suspect-node-0").exists()
    assert api.status(run.directory)["saved_step"] == 2

    hostfile = tmp_path / "hostfile"
    hostfile.write_text("node-0 slots=1\nnode-1 slots=1\n")
    launcher = [Path(sys.executable).parent / "deepspeed", "--hostfile", hostfile, "--no_ssh", "--master_addr=node-0"]
    argv = ["--module", "lexkiln", *make_pretrain_argv(job)]
    with start_job(lambda node_rank: [*launcher, f"--node_rank={node_rank}", *argv]) as processes:
        wait_for_success(processes)
    assert "Resuming from step 2" in (tmp_path / "node-0.log").read_text()
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", tmp_path / "expected-data", tmp_path / "expected-run"))
    assert_same_training(run.directory, tmp_path / "expected-run")
