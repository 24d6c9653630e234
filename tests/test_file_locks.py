"""Directory locks on file systems without `flock`, between processes that have different host names."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

from lexkiln import file_locks, storage
from lexkiln.errors import UserError
from support.file_systems import build_no_flock_environment

SHORT_LEASE_SECONDS = 5  # Only for the tests that wait for a lease to expire.
# It prints the outcome, and then holds the lock until its standard input is closed.
JOB_SCRIPT = """
import pathlib, socket, sys
from lexkiln import errors, file_locks

socket.gethostname = lambda: sys.argv[2]
file_locks._LEASE_SECONDS = int(sys.argv[3])
file_locks._LEASE_RENEWAL_SECONDS = 0.1
try:
    with file_locks.lock_directory(pathlib.Path(sys.argv[1])):
        print("acquired", flush=True)
        sys.stdin.read()
except errors.UserError:
    print("rejected")
"""


@pytest.fixture
def start_job(request, tmp_path, monkeypatch):
    """A function that starts a job on a host without `flock`, which locks `tmp_path`/run."""
    monkeypatch.setattr(file_locks, "_LEASE_RENEWAL_SECONDS", 0.1)
    environment = os.environ | build_no_flock_environment(tmp_path, getattr(request, "param", errno.ENOSYS))
    with contextlib.ExitStack() as cleanup:

        def start_job_on_host(host):
            command = [sys.executable, "-c", JOB_SCRIPT, tmp_path / "run", host, str(file_locks._LEASE_SECONDS)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            job = cleanup.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
            cleanup.callback(job.kill)
            return job

        yield start_job_on_host


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(file_locks, "_LEASE_SECONDS", SHORT_LEASE_SECONDS)


def read_outcome(job):
    return job.stdout.readline().strip()


@pytest.mark.parametrize("start_job", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], indirect=True)
def test_lease_excludes_other_jobs_until_released(start_job, tmp_path):
    holder = start_job("node1")
    assert read_outcome(holder) == "acquired"
    assert read_outcome(start_job("node2")) == "rejected"
    assert file_locks.is_locked(tmp_path / "run")
    assert storage.list_contents(tmp_path / "run") == []
    assert holder.communicate() == ("", "")
    assert not file_locks.is_locked(tmp_path / "run")
    assert read_outcome(start_job("node2")) == "acquired"


def test_lease_excludes_job_on_node_with_flock(start_job, tmp_path):
    assert read_outcome(start_job("node1")) == "acquired"
    with pytest.raises(UserError, match="another job is writing"), file_locks.lock_directory(tmp_path / "run"):
        pass


@pytest.mark.slow
def test_lease_of_killed_job_goes_to_exactly_one_successor(start_job, short_lease, tmp_path):
    holder = start_job("node1")
    assert read_outcome(holder) == "acquired"
    holder.kill()
    holder.wait()
    lease_path = tmp_path / "run" / file_locks.LEASE_FILE
    expired_time = lease_path.stat().st_mtime - SHORT_LEASE_SECONDS
    os.utime(lease_path, (expired_time, expired_time))
    assert not file_locks.is_locked(tmp_path / "run")
    successors = [start_job(f"node{number}") for number in (2, 3, 4)]
    assert sorted(map(read_outcome, successors)) == ["acquired", "rejected", "rejected"]


@pytest.mark.slow
def test_suspended_job_exits_after_its_lease_was_taken_over(start_job, short_lease):
    holder = start_job("node1")
    assert read_outcome(holder) == "acquired"
    holder.send_signal(signal.SIGSTOP)
    assert read_outcome(start_job("node2")) == "acquired"
    holder.send_signal(signal.SIGCONT)
    assert holder.wait(timeout=600) == 1
    assert "lost its lock" in holder.stderr.read()
    assert read_outcome(start_job("node3")) == "rejected"
