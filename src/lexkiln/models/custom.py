"""Adapts a user's plain `nn.Module` to the trainer, by giving each of its parameters a `ParameterSpec`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterRole, ParameterSpec, has_parameter_spec, set_parameter_spec
from lexkiln.errors import UserError
from lexkiln.models.base import TrainableModule


class CustomModel(TrainableModule):
    """Wraps the module that `create_module` returns. `description` names it in errors.

    A plain parameter is replicated over the tensor-parallel group, and starts from the value that the module's
    constructor gave it under `seed`. Parameters of lexkiln's own layers keep their specs. A linear layer with
    `output_size` outputs is taken for the model's head.
    """

    def __init__(
        self,
        create_module: Callable[[], Any],
        description: str,
        seed: int,
        output_size: int,
        tp_group: ParallelGroup,
        dtype: torch.dtype,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = create_module()
        _validate_module(module, description)
        super().__init__(type(module).__name__, tp_group, dtype)
        self.module = module
        self._description = description
        self._device_type = "cpu"
        self._plain_parameters = [parameter for parameter in module.parameters() if not has_parameter_spec(parameter)]
        for layer in module.modules():
            for parameter in layer.parameters(recurse=False):
                if not has_parameter_spec(parameter):
                    set_parameter_spec(parameter, _infer_spec(layer, parameter, output_size))
        # DeepSpeed would round the buffers to half precision, which ruins constants such as RoPE's frequencies.
        self._initial_buffers = {name: buffer.clone() for name, buffer in module.named_buffers(remove_duplicate=False)}

    @property
    def user_module(self) -> nn.Module:
        return self.module

    def enable_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device_type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def setup(self, device: torch.device) -> None:
        self._device_type = device.type
        for name, buffer in self._initial_buffers.items():
            layer_name, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(layer_name), attribute, buffer.to(device))
        self._initial_buffers.clear()
        self.module.register_forward_hook(functools.partial(self._reject_changed_buffers, self._get_buffer_versions()))
        if self.tp_group.size > 1:  # Each rank computes its share of a replicated parameter's gradient.
            for parameter in self._plain_parameters:
                parameter.register_hook(lambda gradient: self.tp_group.all_reduce_(gradient.contiguous().clone()))

    def _get_buffer_versions(self) -> dict[str, tuple[int, int]]:
        """Return the identity and the in-place modification count of each persistent buffer."""
        return {
            f"{layer_name}.{name}".lstrip("."): (id(buffer), buffer._version)
            for layer_name, layer in self.module.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set
        }

    def _reject_changed_buffers(self, initial_versions: dict[str, tuple[int, int]], *_: Any) -> None:
        if not initial_versions:
            return
        for name, version in self._get_buffer_versions().items():
            if version != initial_versions.get(name):
                raise UserError(
                    f"{self._description} changes its buffer {name} in a forward pass, and checkpoints do not store "
                    "buffers. If it is only a cache, register it with persistent=False"
                )


def _validate_module(module: Any, description: str) -> None:
    if not isinstance(module, nn.Module) or not list(module.parameters()):
        raise UserError(f"{description} should give an nn.Module with parameters, got {type(module).__name__}")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise UserError(
                f"{description} has the BatchNorm layer {name}, whose output would depend on how the batch is split "
                "over ranks and micro-batches; use GroupNorm or LayerNorm"
            )
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            raise UserError(f"{description} has the frozen parameter {name}; register it as a buffer instead")
        if isinstance(parameter, nn.UninitializedParameter):
            raise UserError(f"{description} has the lazy parameter {name}; give its layer explicit sizes")


def _infer_spec(layer: nn.Module, parameter: nn.Parameter, output_size: int) -> ParameterSpec:
    role: ParameterRole = "head"  # AdamW with weight decay, which also suits convolution kernels
    if parameter.ndim < 2:
        role = "vector"
    elif isinstance(layer, nn.Embedding):
        role = "embedding"
    elif parameter.ndim == 2 and len(parameter) != output_size:
        role = "matrix"
    shape = tuple(parameter.shape) or (1,)
    # Materialization replaces the parameter's storage, so the closure holds the constructor's values by themselves.
    initial_values: Tensor = parameter.data.float().reshape(shape)
    return ParameterSpec(shape, role, mean=lambda: initial_values)
