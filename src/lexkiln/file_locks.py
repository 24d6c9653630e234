"""Exclusive locks on a directory: `flock` where the file system supports it, and a renewed lease file elsewhere."""

import contextlib
import errno
import fcntl
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from lexkiln.errors import RunError, UserError

if TYPE_CHECKING:
    from filelock import LeaseCompromise

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
LEASE_FILE = ".lock.lease"
# Lustre without the flock option gives ENOSYS, NFS without a lock manager ENOLCK, and some FUSE mounts EOPNOTSUPP.
_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}
_LOCK_TIMEOUT_SECONDS = 0.5  # `is_locked` holds the lock briefly
_REQUEUED_LOCK_TIMEOUT_SECONDS = 180  # NFS keeps the lock of a failed node for one or two minutes
_LEASE_SECONDS = 60  # filelock rejects a lease of another duration, so all releases must use the same value
_LEASE_RENEWAL_SECONDS = 2
_LEASE_POLL_SECONDS = 0.2


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it, or raise UserError if another job holds the lock.

    If the process dies, the kernel releases its `flock`, and its lease expires.
    """
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    with contextlib.ExitStack() as locks:
        try:
            has_flock = _acquire_flock(directory, is_requeued, locks)
            # Support for flock is a mount option, so a job on another node may hold a lease even if this one has it.
            if not has_flock or _read_lease_renewal_time(directory) is not None:
                _acquire_lease(directory, is_requeued, locks)
        except filelock.Timeout:
            raise UserError(f"another job is writing to {directory}; wait for it, or use a different --out") from None
        yield


def is_locked(directory: Path) -> bool:
    """Return True if a process holds `lock_directory` on `directory`. The check needs no write permission."""
    try:
        with (directory / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in {errno.ENOENT, *_UNSUPPORTED_ERRNOS}:
            raise
    renewal_time = _read_lease_renewal_time(directory)
    return renewal_time is not None and time.time() - renewal_time < _LEASE_SECONDS


def supports_flock(directory: Path) -> bool:
    """Return True if the file system of the writable `directory` implements `flock`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            return False
    return True


def _acquire_flock(directory: Path, is_requeued: bool, locks: contextlib.ExitStack) -> bool:
    """Add the `flock` of `directory` to `locks` and return True, or return False if the file system has no `flock`."""
    import filelock

    # filelock's own fallback is a marker file that never expires if its job was killed on another node.
    lock = filelock.FileLock(directory / LOCK_FILE, fallback_to_soft=False)
    try:
        lock.acquire(timeout=_REQUEUED_LOCK_TIMEOUT_SECONDS if is_requeued else _LOCK_TIMEOUT_SECONDS)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return False
    locks.callback(lock.release)
    return True


def _acquire_lease(directory: Path, is_requeued: bool, locks: contextlib.ExitStack) -> None:
    """Add the lease of `directory` to `locks`, or raise `filelock.Timeout` if its holder is alive.

    A lease is taken over once it has been observed unchanged for `_LEASE_SECONDS`, so the nodes' clocks need not agree.
    """
    import filelock

    lease = filelock.SoftFileLease(
        directory / LEASE_FILE,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_RENEWAL_SECONDS,
        on_compromise=_exit_after_lease_loss,
    )
    initial_renewal_time = _read_lease_renewal_time(directory)

    def is_held_by_other_job() -> bool:
        # The previous attempt of a requeued job may still be exiting.
        return not is_requeued and _read_lease_renewal_time(directory) not in (initial_renewal_time, None)

    try:
        lease.acquire(_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        log.info(f"{directory} is locked; the lock expires in {_LEASE_SECONDS} seconds unless its job is still running")
        lease.acquire(_REQUEUED_LOCK_TIMEOUT_SECONDS, _LEASE_POLL_SECONDS, cancel_check=is_held_by_other_job)
    locks.callback(lease.release)


def _read_lease_renewal_time(directory: Path) -> float | None:
    """Return the lease file's modification time, or None if there is none. Opening it bypasses NFS's cache."""
    try:
        with (directory / LEASE_FILE).open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None


def _exit_after_lease_loss(loss: LeaseCompromise) -> NoReturn:
    """Exit from the renewal thread without any cleanup, because another job may now be writing to the directory."""
    message = f"this job lost its lock {loss.lock_file} ({loss.reason}), so another job may be writing there"
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(RunError.exit_code)
