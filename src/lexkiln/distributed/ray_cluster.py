"""The only module that imports Ray. It maps a function over items, on a private cluster or on the user's."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from lexkiln.distributed.environment import patch_environment
from lexkiln.errors import RunError, UserError

# Without these variables, Ray posts usage reports and contacts a public DNS server to find its own address.
_DISABLE_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled://"}
_LOOPBACK_ONLY = _DISABLE_USAGE_STATS | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_USER_HOME_VARIABLE = "LEXKILN_HOME"
_CONNECT_TIMEOUT_SECONDS = 10
_JOIN_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.2
_OBJECT_STORE_BYTES = 128 << 20  # Tasks return only small results, and write their shards directly to disk.
# Ray keeps the first token that a process sees, so every cluster of this process has to use the same one.
_AUTH_TOKEN = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
_MAX_TEMP_ROOT_LENGTH = 27  # Ray creates Unix sockets below this directory, and their path length is limited.


@contextlib.contextmanager
def start_local_cluster(workers: int, host: str | None = None) -> Iterator[None]:
    """Start Ray with `workers` CPUs on free ports, unless the calling program has already started it.

    If `host` is this machine's address, other nodes that have the authentication token can join the cluster.
    """
    network_variables = _DISABLE_USAGE_STATS if host else _LOOPBACK_ONLY
    with patch_environment(network_variables):
        import ray

    if ray.is_initialized():
        yield
        return
    with (
        _create_temporary_home() as home_variables,
        patch_environment(network_variables | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _AUTH_TOKEN}),
    ):
        try:
            with patch_environment(home_variables):
                ray.init(
                    address="local",
                    num_cpus=workers,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    _temp_dir=home_variables["HOME"],
                    _node_ip_address=host,
                )
            yield
        finally:
            ray.shutdown()


def get_cluster_address() -> str:
    import ray

    return ray.get_runtime_context().gcs_address


def wait_for_nodes(count: int) -> tuple[int, int]:
    """Wait until `count` nodes have joined or the timeout expires, and return the node count and the CPU count."""
    import ray

    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    while len(ray.nodes()) < count and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return len(ray.nodes()), int(ray.cluster_resources()["CPU"])


@contextlib.contextmanager
def start_worker_node(address: str, workers: int) -> Iterator[subprocess.Popen[bytes]]:
    """Add this machine to the cluster at `address`, and on exit kill only the processes that this started.

    `ray stop` would also end other jobs' processes, and after SIGTERM some wait a minute for a head node that is gone.
    """
    with _create_temporary_home() as home_variables:
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *(f"--num-cpus={workers}", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"),
            f"--temp-dir={home_variables['HOME']}",
        ]
        environment = os.environ | _DISABLE_USAGE_STATS | home_variables
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                process.kill()
                for child in children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()


@contextlib.contextmanager
def _create_temporary_home() -> Iterator[dict[str, str]]:
    """Yield environment variables that give Ray's processes a temporary HOME, and that record the user's.

    Ray probes cloud metadata addresses unless its HOME contains ray_bootstrap_config.yaml.
    """
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lk-", dir=parent, ignore_cleanup_errors=True) as directory:
        (Path(directory) / "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": directory, _USER_HOME_VARIABLE: str(Path.home())}


@contextlib.contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the cluster at `address`, and leave it running. Ray reads any token from its environment variables."""
    with patch_environment(_DISABLE_USAGE_STATS):
        import ray

        if ray.is_initialized():
            raise UserError("this program has already called ray.init, so omit ray_address")
        try:
            if address != "auto":  # Ray itself would retry an unreachable address for minutes.
                url = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((url.hostname, url.port or 0), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address=address, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"cannot join a Ray cluster at {address} (HOST:PORT, or auto): {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def map_on_cluster[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, so the error that is raised is that of the first invalid item.

    Ray retries an item up to three times if its worker or its node is lost.
    """
    import ray

    function_ref = ray.put(function)
    task = ray.remote(_run_task)
    for future in [task.remote(function_ref, item) for item in items]:
        try:
            result = ray.get(future)
        except ray.exceptions.RayError as error:
            raise RunError(f"a task failed on Ray: {error}") from None
        if isinstance(result, Exception):
            raise result
        yield result


def _run_task(function: Callable[[Any], Any], item: Any) -> Any:
    # Tasks need the user's caches and credentials. They use one thread, because there is already one worker per CPU.
    with patch_environment({"HOME": os.environ.get(_USER_HOME_VARIABLE, str(Path.home())), "RAYON_NUM_THREADS": "1"}):
        try:
            return function(item)
        except (UserError, RunError, OSError) as error:  # Ray would wrap a raised error in a traceback.
            return error
