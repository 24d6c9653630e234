"""Selective activation checkpointing: cheap operations are repeated in the backward pass, and expensive ones are not.

A matrix product saves its input, which is usually the output of a norm or an activation. That operation has saved its
own input, from which the output follows in one pass over memory:

    hidden_states --norm--> normalized --linear--> ...
    (kept)                  (freed, and recomputed when the linear layer's backward pass needs it)

Recomputing one element of such an output takes a few FLOPs, and one of a product's takes twice the layer's input width.
Dropout masks are small, and are kept, so no random numbers are drawn again.

`torch.utils.checkpoint` around the norm alone would not free `normalized`, and around both it would repeat the product.
Its policies by operator have to name every attention kernel, and keep outputs that the backward pass never reads.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

type _Tensors = Tensor | tuple[Tensor, ...]


def call_with_recomputed_input[InputT: _Tensors, OutputT](
    consume: Callable[[InputT], OutputT], produce: Callable[[], InputT]
) -> OutputT:
    """Return `consume(produce())`, but keep neither the result of `produce` nor the tensors that it saves.

    The backward pass calls `produce` once more, so it must be deterministic. The tensors in its closure are kept.
    """
    if torch.compiler.is_compiling():  # The compiler recomputes a checkpoint's output too, wherever it is needed.
        return consume(checkpoint(produce, use_reentrant=False, preserve_rng_state=False))
    recomputation = _Recomputation(produce)
    with saved_tensors_hooks(recomputation.pack_intermediate, _unpack):
        inputs = produce()
    storages = [tensor.untyped_storage() for tensor in _as_tuple(inputs)]
    # Only the innermost hooks apply, so other tensors are passed on to the enclosing ones, such as ZeRO 3's.
    outer_pack, outer_unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach, _identity)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for index, storage in enumerate(storages):
            if tensor.untyped_storage() is storage:
                return recomputation.pack_output_view(index, tensor)
        return functools.partial(outer_unpack, outer_pack(tensor))

    with saved_tensors_hooks(pack, _unpack):
        output = consume(inputs)
    storages.clear()  # Autograd keeps `pack`, and with it this list.
    return output


class _Recomputation:
    """Packs saved tensors as functions that return them. The first of these to be called runs `produce` again."""

    def __init__(self, produce: Callable[[], _Tensors]) -> None:
        self._produce = produce
        self._intermediate_count = 0

    def pack_intermediate(self, _: Tensor) -> Callable[[], Tensor]:
        """Pack the next tensor that `produce` saves for its own backward pass."""
        index = self._intermediate_count
        self._intermediate_count += 1
        return lambda: self._results[0][index]

    def pack_output_view(self, index: int, view: Tensor) -> Callable[[], Tensor]:
        """Pack `view`, which shares its storage with output number `index` of `produce`."""
        layout = (view.shape, view.stride(), view.storage_offset())
        return lambda: self._results[1][index].as_strided(*layout)

    @functools.cached_property
    def _results(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that `produce` saves, in order, and its outputs."""
        intermediates: list[Tensor] = []
        with torch.enable_grad(), saved_tensors_hooks(lambda tensor: intermediates.append(tensor.detach()), _identity):
            outputs = _as_tuple(self._produce())
        return intermediates, [output.detach() for output in outputs]


def _unpack(get_tensor: Callable[[], Tensor]) -> Tensor:
    return get_tensor()


def _identity(value: Any) -> Any:
    return value


def _as_tuple(tensors: _Tensors) -> tuple[Tensor, ...]:
    return tensors if isinstance(tensors, tuple) else (tensors,)
