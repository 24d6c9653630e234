"""Lets ZeRO 3 free a layer's gathered weights between the forward pass and the backward pass."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lexkiln.models.base import TrainableModule
from lexkiln.nn.stack import TransformerStack


class Zero3SavedTensorHooks:
    """Autograd saves a view of each weight, which would keep the whole model gathered on every rank.

    These hooks save the view's shape and strides instead, and rebuild it from the copy that ZeRO gathers for the
    backward pass. They apply to the Transformer blocks, or in a model without any, to its `nn.Linear` layers.
    """

    def __init__(self, model: TrainableModule) -> None:
        self._weights_by_address: dict[int, nn.Parameter] = {}
        linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        for layer in model.get_blocks() or linear_layers:  # These hooks run after DeepSpeed has gathered the weights.
            layer.register_forward_pre_hook(self._record_weights)
            layer.register_forward_hook(lambda *_: self._weights_by_address.clear())

    def enable_hooks(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _record_weights(self, layer: nn.Module, _: Any) -> None:
        self._weights_by_address = {weight.data_ptr(): weight for weight in layer.parameters() if weight.numel()}

    def _pack(self, tensor: Tensor) -> Any:
        weight = self._weights_by_address.get(tensor.data_ptr())
        # In a shared block, ZeRO releases each layer's weights after that layer, and an activation may get the address.
        if weight is None or weight.data_ptr() != tensor.data_ptr():
            return tensor.detach()
        return weight, tensor.shape, tensor.stride()

    @staticmethod
    def _unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        weight, shape, strides = saved
        return weight.detach().as_strided(shape, strides)


def require_stack_input_gradients(model: TrainableModule) -> None:
    """Make the input of each stack require a gradient, even if the embeddings are frozen.

    ZeRO 3 frees a block's weights once the gradient of its input exists. If the input needs none, it frees them before
    the block's backward pass.
    """

    def mark_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        hidden_states, *other_arguments = arguments
        if hidden_states.requires_grad or not torch.is_grad_enabled():
            return None
        return hidden_states.detach().requires_grad_(), *other_arguments

    for module in model.modules():
        if isinstance(module, TransformerStack):
            module.register_forward_pre_hook(mark_input)
