"""Splits the device time of a step by kind of kernel."""

import re
from collections import Counter
from typing import NamedTuple

import torch

# The first pattern that matches a kernel's name decides its kind.
KERNEL_KINDS = {
    "attention": r"flash|fmha|sdpa|cudnn",
    "matrix products": r"nvjet|gemm|cutlass|xmma|cublas|splitK",
    "loss": r"cross_entropy|softmax|nll_loss",
    "optimizer": r"multi_tensor",
    "other": r"",
}


class StepMeasurement(NamedTuple):
    items_per_second: float
    step_milliseconds: float
    kernel_milliseconds: dict[str, float]  # by kernel name


def start_profiler() -> torch.profiler.profile:
    torch.cuda.synchronize()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    profiler.start()
    return profiler


def stop_profiler(profiler: torch.profiler.profile) -> dict[str, float]:
    """Return the milliseconds of each kernel since `start_profiler`, in descending order."""
    torch.cuda.synchronize()
    profiler.stop()
    milliseconds = Counter({event.key: event.self_device_time_total / 1000 for event in profiler.key_averages()})
    return dict((+milliseconds).most_common())


def sum_by_kernel_kind(kernel_milliseconds: dict[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(KERNEL_KINDS, 0.0)
    for name, milliseconds in kernel_milliseconds.items():
        kind = next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, name, re.IGNORECASE))
        totals[kind] += milliseconds
    return totals
