"""Waits for conditions and processes, with timeouts that only a failing test reaches."""

import contextlib
import time

import psutil


def wait_until(condition, timeout=500, poll_interval=0.1):
    """Poll until `condition()` is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} seconds"
        time.sleep(poll_interval)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
