"""Selects the device and the precision, and configures the process's threads and memory allocator for them."""

import ctypes
import os
import platform
import shutil

import torch

from lexkiln.config import get_available_cpu_count
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import RunError, UserError
from lexkiln.training.config import DeviceType, Precision
from lexkiln.training.memory_limit import get_host_memory_limit

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_BF16_COMPUTE_CAPABILITY = (8, 0)  # Ampere
_MAX_LOADER_THREAD_COUNT = 8
_MAX_IMAGE_WORKER_COUNT = 24

# Parameters of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1  # Free bytes at the top of the heap above which they are returned to the kernel.
_M_MMAP_THRESHOLD = -3  # The size from which an allocation uses mmap instead of the heap.
_M_MMAP_MAX = -4  # The maximum number of mmap allocations.


def choose_device(requested_device: DeviceType, environment: DistributedEnvironment) -> torch.device:
    """Return the CPU, or the GPU whose index is the local rank. Raise if there are fewer GPUs than local ranks."""
    if requested_device == "cpu":
        return torch.device("cpu")
    # Users of the `deepspeed` launcher request CPU ranks with DS_ACCELERATOR.
    if requested_device == "auto" and (os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if gpu_count < environment.local_world_size:
        # lexkiln checks the GPU count before it starts ranks itself, so in that case a GPU has failed since.
        error_class = RunError if environment.rendezvous_file else UserError
        raise error_class(
            f"{environment.local_world_size} rank(s) on this node need as many GPUs, and {gpu_count} are visible; "
            "use fewer ranks, or set train.device=cpu"
        )
    return torch.device("cuda", environment.local_rank)


def choose_precision(requested_precision: Precision, device: torch.device) -> Precision:
    """Resolve `auto` to bf16 if `device` supports it natively, or else fp32. Emulated bf16 is ten times slower."""
    if requested_precision != "auto":
        return requested_precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= _MIN_BF16_COMPUTE_CAPABILITY else "fp32"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def find_cxx_compiler() -> str | None:
    """Return the path of the C++ compiler that `torch.compile` would call, or None if it is not installed."""
    return shutil.which(os.environ.get("CXX", "g++"))


def get_cpu_count_per_rank(environment: DistributedEnvironment) -> int:
    return max(1, get_available_cpu_count() // environment.local_world_size)


def get_memory_per_rank(device: torch.device, local_world_size: int) -> int:
    """Return the bytes available to one rank: its GPU's memory, or an equal fraction of the job's RAM on this node."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_host_memory_limit() // local_world_size


def configure_process(device: torch.device, environment: DistributedEnvironment) -> None:
    """Select the GPU or tune the CPU allocator, and limit torch's threads unless OMP_NUM_THREADS is set."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        # Keep freed memory in the heap. Page faults on new mappings would cost up to 40% of a small model's step.
        _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(get_cpu_count_per_rank(environment), torch.get_num_threads()))


def setup_inference_device(requested_device: DeviceType) -> torch.device:
    """Choose, configure and return the device of a single-process command that does not train."""
    environment = DistributedEnvironment()
    device = choose_device(requested_device, environment)
    configure_process(device, environment)
    return device


def enable_malloc_trimming() -> None:
    """Return large freed blocks to the kernel, which reverses the allocator settings of `configure_process`.

    This is slower, but the buffers that ZeRO gathers and frees would otherwise fragment the heap by as much memory as
    ZeRO saves.
    """
    _set_malloc_options({_M_MMAP_MAX: 1 << 16, _M_MMAP_THRESHOLD: 1 << 18, _M_TRIM_THRESHOLD: 1 << 17})


def _set_malloc_options(options: dict[int, int]) -> None:
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        for parameter, value in options.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def choose_loader_thread_count(device: torch.device) -> int:
    """Return 1 for a CPU, whose cores run the model, and up to 8 for a GPU, which slow reads could stall."""
    return max(1, min(_count_spare_cpus(device), _MAX_LOADER_THREAD_COUNT))


def choose_image_worker_count(device: torch.device) -> int:
    """Return the number of processes that decode and augment images: none for a CPU, and one for each core of a GPU."""
    return min(_count_spare_cpus(device), _MAX_IMAGE_WORKER_COUNT)


def _count_spare_cpus(device: torch.device) -> int:
    return get_cpu_count_per_rank(DistributedEnvironment.from_environment()) if device.type == "cuda" else 0
