"""The process that `srun` starts on each node of a job. It launches the node's ranks, or joins a Ray cluster.

Usage: `python -m lexkiln.launch.slurm.node_main SCRATCH_DIRECTORY cuda|cpu|ray RANKS_PER_NODE COMMAND...`
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from lexkiln import storage
from lexkiln.config import get_available_cpu_count
from lexkiln.distributed import ray_cluster
from lexkiln.distributed.environment import SUSPECT_HOST_PREFIX, DistributedEnvironment, get_host_name
from lexkiln.errors import RunError, Stopped, UserError
from lexkiln.launch.local import build_launcher_command, create_rendezvous_directory, run_launcher

# Files in the scratch directory, which all nodes share.
_RENDEZVOUS_FILE = "rendezvous"
_RAY_ADDRESS_FILE = "ray"
_FINISHED_MARKER_FILE = "finished"
_POLL_INTERVAL_SECONDS = 0.5


def main(scratch_directory: Path, launch_mode: str, ranks_per_node: int, argv: Sequence[str]) -> int:
    """Run this node's part of the lexkiln command `argv`, and return the exit code."""
    node_rank = int(os.environ["SLURM_NODEID"])
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    rendezvous_file = str(scratch_directory / _RENDEZVOUS_FILE)
    environment = DistributedEnvironment(rendezvous_file=rendezvous_file)
    # SystemExit unwinds the context managers, which shut Ray down. The default SIGTERM action would not.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Stopped.exit_code))
    try:
        if launch_mode != "ray":
            command = build_launcher_command(ranks_per_node, launch_mode, ["lexkiln", *argv], node_rank, node_count)
            with create_rendezvous_directory() as local_directory:
                if node_count == 1:  # The ranks then lock the file, which the shared file system may not support.
                    Path(rendezvous_file).symlink_to(Path(local_directory) / _RENDEZVOUS_FILE)
                exit_code = run_launcher(command, launch_mode, rendezvous_file)
            # A killed rank cannot report itself. NCCL also aborts ranks after another host has failed.
            if _is_signal_exit_code(exit_code) and not any(scratch_directory.glob(f"{SUSPECT_HOST_PREFIX}*")):
                environment.report_suspect_host(get_host_name())
        elif node_rank == 0:
            exit_code = _run_ray_head(scratch_directory, node_count, argv)
        else:
            exit_code = _run_ray_worker(scratch_directory)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        exit_code = error.exit_code
    if exit_code:
        environment.write_job_marker("status", str(exit_code))
    return exit_code


def _is_signal_exit_code(exit_code: int) -> bool:
    """Return True if a signal killed the launcher or a rank. For a rank, the launcher exits with 256 - signal."""
    return -exit_code % 256 in signal.valid_signals()


def _run_ray_head(scratch_directory: Path, node_count: int, argv: Sequence[str]) -> int:
    """Start a Ray head node, wait for the other nodes to join, run `argv` on the cluster and return its exit code."""
    with ray_cluster.start_local_cluster(get_available_cpu_count(), socket.gethostbyname(socket.gethostname())):
        address = ray_cluster.get_cluster_address()
        storage.write_text(scratch_directory / _RAY_ADDRESS_FILE, address)
        joined_count, cpu_count = ray_cluster.wait_for_nodes(node_count)
        print(f"Ray has {cpu_count} cores on {joined_count} of {node_count} nodes", file=sys.stderr)
        try:
            command = [sys.executable, "-P", "-m", "lexkiln", argv[0], f"--ray-address={address}", *argv[1:]]
            return subprocess.run(command, check=False).returncode
        finally:
            (scratch_directory / _FINISHED_MARKER_FILE).touch()


def _run_ray_worker(scratch_directory: Path) -> int:
    """Run a Ray worker node until the head has finished.

    The exit code is 0 even if the worker dies, because Ray retries its tasks on other nodes.
    """
    address = storage.wait_for_text_file(scratch_directory / _RAY_ADDRESS_FILE)
    finished_marker = scratch_directory / _FINISHED_MARKER_FILE
    with ray_cluster.start_worker_node(address, get_available_cpu_count()) as process:
        # Listing the directory bypasses NFS's negative lookup cache.
        while process.poll() is None and finished_marker not in scratch_directory.iterdir():
            time.sleep(_POLL_INTERVAL_SECONDS)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:]))
