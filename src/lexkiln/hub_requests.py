"""Lets one rank of a job make a request to the Hugging Face hub, and the other ranks use its answer.

The hub limits the rate of requests, and ranks read their model before they are connected to each other. So they
coordinate through the hub's cache: one rank asks for the job if the nodes share it, and one for each node if not.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.5
_LEASE_SECONDS = 60  # After a rank is killed, another one repeats its request within this time.


def fetch_shared_answer(request: str, fetch_answer: Callable[[], str]) -> str:
    """Return `fetch_answer()`, or the answer that another rank has fetched for `request` since this process started.

    An error is not shared, so the next rank repeats the request, unless the launcher has ended it by then.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return fetch_answer()
    import filelock
    from huggingface_hub import constants, is_offline_mode

    if is_offline_mode():
        return fetch_answer()
    # Users who share a cache may differ in what they can read. The hub's cache tools ignore `.locks`.
    key = hashlib.sha256(f"{constants.ENDPOINT} {constants.HF_HUB_CACHE} {request}".encode()).hexdigest()
    path = Path(constants.HF_HUB_CACHE).expanduser() / ".locks" / f"lexkiln-{os.getuid()}" / key
    # A lease also works on a file system without `flock`.
    lease = filelock.SoftFileLease(path.with_suffix(".lease"), lease_duration=_LEASE_SECONDS)
    with contextlib.ExitStack() as stack:
        # If the cache is read-only, each rank asks for itself.
        with contextlib.suppress(filelock.Timeout, OSError):
            lease.acquire(poll_interval=_POLL_INTERVAL_SECONDS, cancel_check=lambda: _read_answer(path) is not None)
            stack.callback(lease.release)
        answer = _read_answer(path)
        if answer is None:
            answer = fetch_answer()
            with contextlib.suppress(OSError):
                path.write_text(json.dumps({"time": time.time(), "answer": answer}))
        return answer


def _read_answer(path: Path) -> str | None:
    """Return the answer in `path`, or None if it is absent, incomplete or older than this process."""
    import psutil

    with contextlib.suppress(OSError, ValueError):
        if path in path.parent.iterdir():  # Listing the directory bypasses NFS's negative lookup cache.
            record = json.loads(path.read_text())
            if psutil.Process().create_time() < record["time"]:
                return record["answer"]
    return None
