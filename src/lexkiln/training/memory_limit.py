"""The host memory that this job may use, which under Slurm or in a container is less than the node has."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEBIBYTE = 1 << 20


def get_host_memory_limit() -> int:
    """Return the least of the node's RAM, the limits of this process's cgroups and its Slurm allocation, in bytes."""
    limits = [psutil.virtual_memory().total, *_iter_cgroup_limits()]
    # Not every Slurm installation enforces the allocation with a cgroup. `--mem=0` requests all of the node's memory.
    if allocated_mebibytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(allocated_mebibytes * _MEBIBYTE)
    return min(limits)


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors. Slurm sets one above the task's cgroup."""
    for line in _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            path = root / ancestor / file_name
            # A container may see only the last of these directories, and no limit is written as "max".
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                yield int(text)
