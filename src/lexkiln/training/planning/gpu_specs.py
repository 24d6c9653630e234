"""GPU specifications from NVIDIA's data sheets, for the parallelism planner and for reporting MFU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuSpec:
    """The capacity of one GPU. Bandwidths are in GB/s, and those between GPUs are per direction, as in a DGX node."""

    memory_gb: float
    peak_tflops: float  # Dense matmuls in half precision.
    memory_bandwidth: float
    intra_node_bandwidth: float  # To a GPU in the same node, over NVLink or PCIe.
    inter_node_bandwidth: float  # To a GPU in another node.
    has_fp8: bool = True
    has_bf16: bool = True


# A key lists the words that a device's name must contain. The first match is used, so variants precede their base.
GPU_SPECS = {
    "h100-pcie": GpuSpec(80, 756, 2000, 64, 25),
    "h100-nvl": GpuSpec(94, 835, 3900, 64, 25),
    "h200-nvl": GpuSpec(141, 835, 4800, 64, 25),
    "h100": GpuSpec(80, 989, 3350, 450, 50),
    "h200": GpuSpec(141, 989, 4800, 450, 50),
    "b200": GpuSpec(180, 2250, 8000, 900, 50),
    "a100-40gb": GpuSpec(40, 312, 1555, 300, 25, has_fp8=False),
    "a100": GpuSpec(80, 312, 2039, 300, 25, has_fp8=False),
    "l40s": GpuSpec(48, 362, 864, 32, 12.5),
    "v100-16gb": GpuSpec(16, 125, 900, 150, 6.25, has_fp8=False, has_bf16=False),
    "v100": GpuSpec(32, 125, 900, 150, 6.25, has_fp8=False, has_bf16=False),
}


def find_gpu_spec(device_name: str) -> GpuSpec | None:
    """Return the specification for a `device_name` such as "NVIDIA H100 PCIe", or None if it is unknown."""
    words = set(device_name.lower().replace("-", " ").split())
    return next((spec for key, spec in GPU_SPECS.items() if set(key.split("-")) <= words), None)
