"""Records the operators that torch dispatches, from which launches, memory traffic and host reads follow.

It needs no GPU: the tensors may be fake, or on a CPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ALLOCATION_NAMES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_METADATA_NAMES = {"_unsafe_view", "device", "lift_fresh"}
# The host has to wait for the device to learn these operators' results, or the shapes of their results.
_HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: str  # each tensor's dtype, shape and strides, and every other argument's value
    is_launch: bool  # False for views and allocations, which run no kernel
    byte_count: int  # the size of the operands and of the results that are not operands
    is_host_read: bool


class OperationTrace(TorchDispatchMode):
    """A context manager that collects `operations`. Two steps can share a CUDA graph only if theirs are equal."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @property
    def launch_count(self) -> int:
        """The number of operators that run a kernel. A few, such as sorting, run several."""
        return sum(operation.is_launch for operation in self.operations)

    @property
    def byte_count(self) -> int:
        return sum(operation.byte_count for operation in self.operations)

    @property
    def host_reads(self) -> list[str]:
        return [operation.name for operation in self.operations if operation.is_host_read]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "profiler":
            return result
        name = operator.overloadpacket.__name__
        is_launch = not operator.is_view and name not in _ALLOCATION_NAMES | _METADATA_NAMES
        tensors = {id(leaf): leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)}
        byte_count = sum(map(_count_bytes, tensors.values())) if is_launch else 0
        arguments = str(tree_map_only(Tensor, _describe_tensor, (args, kwargs)))
        self.operations.append(Operation(name, arguments, is_launch, byte_count, _is_host_read(operator, args)))
        return result


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {tensor.stride()}"


def _count_bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())  # It may be a broadcast.


def _is_host_read(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # Only a mask makes its result's shape depend on the data.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_HOST_READ_TAGS & set(operator.tags))
