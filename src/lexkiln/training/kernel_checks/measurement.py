"""Measures the error and the time of each kernel of an operation, and caches them for this hardware and software."""

import contextlib
import functools
import importlib.metadata
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import platformdirs
import torch
import xxhash
from torch import Tensor

from lexkiln import nn, storage
from lexkiln.distributed.environment import DistributedEnvironment, get_host_name
from lexkiln.errors import UserError
from lexkiln.nn.kernels import REFERENCE
from lexkiln.training.kernel_checks.operations import CheckedOperation, KernelRunner

_TIMED_CALL_COUNT = 5
_MAX_PROBLEM_LENGTH = 200
_KERNEL_PACKAGES = ("torch", "triton", "flash-attn-3", "flash-attn-4")


@dataclass(frozen=True)
class KernelResult:
    operation: str
    kernel: str
    shapes: str
    error: float | None = None  # relative to the reference kernel in fp32; None if there is no finite result
    milliseconds: float | None = None  # of one forward and backward pass
    problem: str | None = None  # why the kernel must not be used


def measure_kernels(operation: CheckedOperation, device: torch.device, dtype: torch.dtype) -> list[KernelResult]:
    """Return a result for each installed kernel of `operation`. Only passes are cached, as a failure may be brief."""

    @functools.cache
    def get_runner() -> KernelRunner:
        return operation.build_runner(device)

    @functools.cache
    def get_reference() -> list[Tensor]:
        return get_runner()(REFERENCE, torch.float32, False)

    def measure_kernel(kernel: str) -> KernelResult:
        create_result = functools.partial(KernelResult, operation.name, kernel, operation.describe_shapes())
        try:
            error = compute_relative_error(get_runner()(kernel, dtype, False), get_reference())
            if not error <= operation.tolerance:
                return create_result(problem=f"its relative error is {error:.2g}, above {operation.tolerance}")
            return create_result(error, _measure_milliseconds(get_runner(), kernel, dtype, device))
        except ModuleNotFoundError:
            raise
        except Exception as exception:  # Compilers and vendor libraries raise all kinds.
            return create_result(problem=describe_exception(exception))

    results = []
    for kernel in operation.get_kernels():
        cache_path = _get_cache_path(operation, kernel, device, dtype)
        with contextlib.suppress(ModuleNotFoundError):
            result = _read_cached_result(cache_path)
            if result is None:
                result = measure_kernel(kernel)
                if result.problem is None:
                    with contextlib.suppress(OSError):  # A compute node's home directory may be read-only.
                        cache_path.parent.mkdir(parents=True, exist_ok=True)
                        storage.write_json(cache_path, asdict(result))
            results.append(result)
    return results


def compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative L2 error of any tensor, which is NaN if any value is."""
    errors = [(left.float() - right).norm() / right.norm() for left, right in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def describe_exception(exception: Exception) -> str:
    return " ".join(f"{type(exception).__name__}: {exception}".split())[:_MAX_PROBLEM_LENGTH]


def _measure_milliseconds(run_kernel: KernelRunner, kernel: str, dtype: torch.dtype, device: torch.device) -> float:
    """Return the mean time of back-to-back calls, which includes the host's time only where the host is slower."""
    synchronize = torch.get_device_module(device).synchronize
    run_kernel(kernel, dtype, True)
    synchronize()
    start_time = time.perf_counter()
    for _ in range(_TIMED_CALL_COUNT):
        run_kernel(kernel, dtype, True)
    synchronize()
    return 1000 * (time.perf_counter() - start_time) / _TIMED_CALL_COUNT


def _read_cached_result(cache_path: Path) -> KernelResult | None:
    try:
        return KernelResult(**storage.read_json(cache_path))
    except OSError, UserError, TypeError:
        return None


def _get_cache_path(operation: CheckedOperation, kernel: str, device: torch.device, dtype: torch.dtype) -> Path:
    # Ranks share a home directory, and one rank's pass must not stand for another rank's faulty device.
    rank_identity = (get_host_name(), DistributedEnvironment.from_environment().local_rank)
    key = (operation.name, operation.describe_shapes(), kernel, dtype, rank_identity, _describe_platform(device))
    return platformdirs.user_cache_path("lexkiln") / "kernel-checks" / xxhash.xxh3_128_hexdigest(repr(key).encode())


@functools.cache
def _describe_platform(device: torch.device) -> str:
    """Return what a kernel's behavior depends on: the device, the libraries, and lexkiln's own source."""
    versions = [
        distribution.version
        for name in _KERNEL_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    ]
    if device.type == "cuda":
        versions += map(
            str, [torch.cuda.get_device_properties(device).uuid, torch.version.cuda, torch.backends.cudnn.version()]
        )
    source_paths = sorted([*Path(nn.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return " ".join([*versions, xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in source_paths))])
