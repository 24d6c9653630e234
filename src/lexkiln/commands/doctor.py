"""The `doctor` command. Its checks are in `lexkiln.launch.doctor`."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from lexkiln.commands.results import DoctorResult
from lexkiln.config import parse_overrides
from lexkiln.launch.slurm.cluster_config import ClusterConfig, read_cluster_config


def validate_doctor(*, cluster: Path | None, overrides: Sequence[str]) -> ClusterConfig | None:
    """Return the cluster config to test against Slurm, or None if the user gave no cluster settings."""
    return read_cluster_config(cluster, parse_overrides(overrides)) if cluster or overrides else None


def run_doctor(*, directory: Path, cluster: Path | None, overrides: Sequence[str]) -> DoctorResult:
    cluster_config = validate_doctor(cluster=cluster, overrides=overrides)
    from lexkiln.launch.doctor import run_environment_checks

    return cast(DoctorResult, run_environment_checks(directory, cluster_config))
