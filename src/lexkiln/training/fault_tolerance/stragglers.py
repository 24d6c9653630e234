"""Reports ranks that are steadily slower than the others.

Collectives give every rank the same step time, so two durations that do not depend on the other ranks are compared
instead: that of a fixed matrix product, and the wait for the next batch.
"""

import contextlib
import itertools
import logging
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.distributed.mesh import Mesh
from lexkiln.training.fault_tolerance.failure_reports import STRAGGLERS_FILE, format_ranks

log = logging.getLogger(__name__)

_CHECK_INTERVAL_SECONDS = 60
_MIN_STEPS_PER_CHECK = 10
_MIN_CONSECUTIVE_CHECKS = 3
_MIN_SLOWDOWN = 0.2
_MATMUL_COUNT = 9
_CAUSE_DESCRIPTIONS = {"compute": "a slow device", "data": "a slow data loader"}


class StragglerDetector:
    """Compares the ranks about once a minute. The first rank warns, and lists the stragglers in `reports_directory`."""

    def __init__(self, mesh: Mesh, hosts: Sequence[str], reports_directory: Path) -> None:
        self._mesh = mesh
        self._hosts = hosts
        self._path = reports_directory / STRAGGLERS_FILE
        self._steps_per_check = _MIN_STEPS_PER_CHECK
        self._previous_end_time: float | None = None
        self._step_seconds: list[float] = []
        self._data_wait_seconds: list[float] = []
        self._slow_check_counts = torch.zeros(mesh.world_group.size, len(_CAUSE_DESCRIPTIONS), dtype=torch.int64)
        self._stragglers: list[dict[str, Any]] = []

    def record_step(self, start_time: float) -> None:
        """Record a step that had its batch at the `perf_counter` time `start_time`. Every rank must call this."""
        if self._mesh.world_group.size == 1:
            return
        if self._previous_end_time is not None:
            self._step_seconds.append(time.perf_counter() - self._previous_end_time)
            self._data_wait_seconds.append(start_time - self._previous_end_time)
        if len(self._step_seconds) == self._steps_per_check:
            self._compare_ranks()
        self._previous_end_time = time.perf_counter()

    def _compare_ranks(self) -> None:
        device = self._mesh.device
        medians = [statistics.median(values) for values in (self._data_wait_seconds, self._step_seconds)]
        self._data_wait_seconds.clear()
        self._step_seconds.clear()
        local_seconds = torch.tensor([measure_matmul_seconds(device), *medians], device=device)
        matmul_seconds, data_wait_seconds, step_seconds = self._mesh.world_group.all_gather(local_seconds).cpu().T
        median_step_seconds = step_seconds.median().item()
        self._steps_per_check = max(_MIN_STEPS_PER_CHECK, math.ceil(_CHECK_INTERVAL_SECONDS / median_step_seconds))
        # Of two middle values, torch's median is the lower one, so the slower of two ranks is found too.
        compute_slowdowns = matmul_seconds / matmul_seconds.median() - 1
        data_slowdowns = (data_wait_seconds - data_wait_seconds.median()) / median_step_seconds
        if self._mesh.world_group.rank == 0:
            self.update_report(torch.stack([compute_slowdowns, data_slowdowns], dim=1))

    def update_report(self, slowdowns: Tensor) -> None:
        """Add one check's `slowdowns` of shape [world_size, 2], which are fractions for the device and for the data."""
        self._slow_check_counts = torch.where(slowdowns > _MIN_SLOWDOWN, self._slow_check_counts + 1, 0)
        stragglers = []
        for cause_index, (cause, description) in enumerate(_CAUSE_DESCRIPTIONS.items()):
            counts = self._slow_check_counts[:, cause_index].tolist()
            values = slowdowns[:, cause_index].tolist()
            stragglers += [
                {"rank": rank, "host": self._hosts[rank], "cause": cause, "slowdown": values[rank]}
                for rank, count in enumerate(counts)
                if count >= _MIN_CONSECUTIVE_CHECKS
            ]
            if new_ranks := [rank for rank, count in enumerate(counts) if count == _MIN_CONSECUTIVE_CHECKS]:
                log.warning(
                    f"Training is delayed by {description} on {format_ranks(new_ranks, self._hosts)}: "
                    f"{max(values[rank] for rank in new_ranks):.0%} more time than the median rank"
                )
        if stragglers != self._stragglers:
            self._stragglers = stragglers
            with contextlib.suppress(OSError):  # A diagnostic must not stop training.
                self._path.parent.mkdir(exist_ok=True)
                storage.write_json(self._path, stragglers)


def measure_matmul_seconds(device: torch.device) -> float:
    """Return the median duration of a fixed matrix product on `device`. It draws no random numbers."""
    is_cuda = device.type == "cuda"
    size, dtype = (4096, torch.float16) if is_cuda else (512, torch.float32)
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    product = torch.empty_like(matrix)
    timestamps: list[Any] = []
    for _ in range(_MATMUL_COUNT + 1):
        torch.mm(matrix, matrix, out=product)
        if is_cuda:
            timestamps.append(torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True)))
        else:
            timestamps.append(time.perf_counter())
    if is_cuda:
        timestamps[-1].synchronize()
        return statistics.median(start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(timestamps))
    return statistics.median(end - start for start, end in itertools.pairwise(timestamps))
