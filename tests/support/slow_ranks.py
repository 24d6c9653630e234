"""Runs a job in which a rank hangs or is slow, with results that do not depend on the machine's load."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from lexkiln import api, storage
from lexkiln.training import data_loader, session, trainer
from lexkiln.training.fault_tolerance import failure_reports, startup_monitor, stragglers, watchdog
from lexkiln.training.run_directory import RunDirectory
from support.waiting import wait_until

SLOW_START_SECONDS = 7


def spin_forever():
    """Use a whole CPU inside one native call, as CUDA does while it waits for a collective."""
    libc = ctypes.CDLL(None)
    lock = ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    for _ in range(2):
        libc.pthread_spin_lock(lock)


def run_busy_subprocess(seconds):
    """Wait for a busy child process, as `torch.compile` waits for a compiler."""
    script = f"import time\nwhile time.process_time() < {seconds}: pass"
    subprocess.run([sys.executable, "-c", script], check=True)


def read_slowly(seconds):
    """Read 4 MB a second, with almost no CPU time."""
    with open("/dev/zero", "rb", buffering=0) as file:  # noqa: PTH123
        for _ in range(round(seconds * 20)):
            file.read(200_000)
            time.sleep(0.05)


STARTUP_DELAYS = {
    "device": (session, "configure_process", lambda: time.sleep(600)),
    "checkpoint": (trainer, "find_latest_valid_checkpoint", spin_forever),
    "slow_read": (trainer, "find_latest_valid_checkpoint", lambda: read_slowly(SLOW_START_SECONDS)),
}


def insert_delay(owner, name, delay):
    """Call `delay` before each call of the function `name` of `owner`."""
    function = getattr(owner, name)

    def call_after_delay(*arguments, **options):
        delay()
        return function(*arguments, **options)

    setattr(owner, name, call_after_delay)


def synchronize_hang_reports(run_directory, report_count):
    """Make the watchdog wait until `report_count` ranks have reported a hang, instead of for a fixed time."""
    directories = (run_directory / storage.STARTUP_DIRECTORY, RunDirectory(run_directory).failure_reports_directory)

    def has_all_reports():
        ranks = {report["rank"] for path in directories for report in failure_reports.read_failure_reports(path)}
        return len(ranks) >= report_count

    def wait_for_reports(seconds):
        if seconds == watchdog._PEER_EXIT_WAIT_SECONDS:
            time.sleep(seconds)
        else:
            wait_until(has_all_reports)

    watchdog.time = SimpleNamespace(**vars(time) | {"sleep": wait_for_reports})


def pretrain_with_startup_delay(delay_name, job):
    """Run `job` with `STARTUP_DELAYS[delay_name]` on rank 1. The watchdog can time out only during that delay."""
    watchdog._MIN_STARTUP_TIMEOUT_SECONDS = 0
    startup_monitor._SAMPLE_INTERVAL_SECONDS = 0.25
    synchronize_hang_reports(job["out"], 2)
    marker_path = Path(f"{job['out']}.delayed")
    owner, function_name, delay = STARTUP_DELAYS[delay_name]
    report_hang = watchdog.Watchdog._report_hang

    def run_marked_delay():
        marker_path.touch()
        delay()
        marker_path.unlink()

    def report_hang_during_delay(self):
        if marker_path.exists():
            report_hang(self)
        self.record_heartbeat()

    watchdog.Watchdog._report_hang = report_hang_during_delay
    if os.environ["RANK"] == "1":
        insert_delay(owner, function_name, run_marked_delay)
    api.pretrain(**job)


class SimulatedCounter:
    """A replacement for `time.perf_counter` that advances by a millisecond for each reading, and in `advance`."""

    seconds = 0.0

    def advance(self, seconds=0.001):
        self.seconds += seconds
        return self.seconds


def pretrain_with_stragglers(job):
    """Run `job` with a slow data loader on rank 0 and slow matrix products on rank 1, in simulated time."""
    counter = SimulatedCounter()
    stragglers.time = watchdog.time = SimpleNamespace(**vars(time) | {"perf_counter": counter.advance})
    stragglers._CHECK_INTERVAL_SECONDS = 0
    stragglers._MIN_STEPS_PER_CHECK = 1
    if os.environ["RANK"] == "1":
        insert_delay(torch, "mm", lambda: counter.advance(0.01))
    else:
        iter_local_batches = data_loader.PrefetchingLoader.iter_local_batches

        def iter_slowly(*arguments):
            for batch in iter_local_batches(*arguments):
                counter.advance(1)
                yield batch

        data_loader.PrefetchingLoader.iter_local_batches = iter_slowly
    api.pretrain(**job)
