"""Tells a slow start from a hung one, by whether any rank of the job is still working.

No timeout suits every start: reading a checkpoint or compiling may take an hour, while the ranks that have finished
wait in a collective. Collectives cannot be used to find out, so the ranks that are working update a shared file.
"""

import contextlib
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLE_INTERVAL_SECONDS = 10
# A process that only polls stays well below these rates.
_MIN_CPU_UTILIZATION = 0.05
_MIN_BYTES_PER_SECOND = 256 << 10


def format_main_thread_stack() -> str:
    return "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))


class _ResourceUsage(NamedTuple):
    time: float
    cpu_seconds: float
    byte_count: int  # Bytes that were read, written or paged in.

    @classmethod
    def from_current_process(cls) -> _ResourceUsage:
        counters = psutil.Process().io_counters()
        usage = resource.getrusage(resource.RUSAGE_SELF)
        paged_bytes = (usage.ru_minflt + usage.ru_majflt) * resource.getpagesize()
        byte_count = counters.read_chars + counters.write_chars + counters.read_bytes + paged_bytes
        return cls(time.monotonic(), time.process_time(), byte_count)


def _measure_descendant_cpu_seconds() -> float:
    """Return the CPU time of child processes such as compilers, without services that have their own session."""
    rank_process = psutil.Process()
    rank_times = rank_process.cpu_times()
    seconds = rank_times.children_user + rank_times.children_system
    for process in rank_process.children(recursive=True):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == os.getsid(0):
                times = process.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


class ActivitySampler:
    """Detects whether this process is working."""

    def __init__(self) -> None:
        self._stack = format_main_thread_stack()
        self._descendant_cpu_seconds = _measure_descendant_cpu_seconds()
        self._usage = _ResourceUsage.from_current_process()

    def poll(self) -> bool:
        """Return True if the process has moved data, computed or run a busy child process since the previous call.

        CUDA busy-waits for a collective, so the process's own CPU time counts only if its Python stack has changed.
        """
        usage = _ResourceUsage.from_current_process()
        stack = format_main_thread_stack()
        descendant_cpu_seconds = _measure_descendant_cpu_seconds()
        seconds = usage.time - self._usage.time
        min_cpu_seconds = _MIN_CPU_UTILIZATION * seconds
        is_active = (
            usage.byte_count - self._usage.byte_count > _MIN_BYTES_PER_SECOND * seconds
            or (usage.cpu_seconds - self._usage.cpu_seconds > min_cpu_seconds and stack != self._stack)
            or descendant_cpu_seconds - self._descendant_cpu_seconds > min_cpu_seconds
        )
        self._stack = stack
        self._descendant_cpu_seconds = descendant_cpu_seconds
        self._usage = _ResourceUsage.from_current_process()  # This excludes the cost of listing the processes.
        return is_active


def monitor_startup(
    directory: Path, is_starting: Callable[[], bool], record_heartbeat: Callable[[], None], stop_event: threading.Event
) -> None:
    """Call `record_heartbeat` whenever this rank or one that shares `directory` is working, while `is_starting()`."""
    sampler = ActivitySampler()
    path = directory / "activity"
    previous_token = b""
    while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS) and is_starting():
        is_active = sampler.poll()
        if is_active:
            record_heartbeat()
        with contextlib.suppress(OSError):  # A failing file system is for the main thread to report.
            token = path.read_bytes() if path.exists() else b""
            if token != previous_token:
                record_heartbeat()
            elif is_active:  # One rank's update is enough, which limits the writes of a large job.
                token = os.urandom(8)
                directory.mkdir(parents=True, exist_ok=True)
                path.write_bytes(token)  # NFS clients would see a rename late.
            previous_token = token
