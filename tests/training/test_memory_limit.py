"""A rank's memory is its share of the job's limit, not of the node's RAM."""

import psutil
import pytest
import torch

from lexkiln.training import memory_limit
from lexkiln.training.device import get_memory_per_rank

MEBIBYTE = 1 << 20
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "limits", "slurm_mebibytes", "expected_bytes"),
    [
        pytest.param(
            "0::/slurm/job_1/task_0",
            {"slurm/job_1/task_0/memory.max": "max", "slurm/job_1/memory.max": 8000, "slurm/job_2/memory.max": 40},
            0,
            8000,
            id="v2 ancestor",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/job_1\n0::/",
            {"memory/job_1/memory.limit_in_bytes": 4000, "memory/other/memory.limit_in_bytes": 40},
            0,
            4000,
            id="v1",
        ),
        pytest.param("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2000}, 0, 2000, id="container"),
        pytest.param("0::/", {"memory.max": "max"}, 3, 3 * MEBIBYTE, id="Slurm without a cgroup"),
        pytest.param("4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, 0, None, id="unlimited"),
    ],
)
def test_memory_per_rank_follows_job_limit(membership, limits, slurm_mebibytes, expected_bytes, tmp_path, monkeypatch):
    for name, content in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory_limit, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory_limit, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(slurm_mebibytes))
    assert get_memory_per_rank(torch.device("cpu"), 4) == (expected_bytes or psutil.virtual_memory().total) // 4
