"""Overlaps the reduce-scatter of a column-parallel layer's input gradient with the product for its weight gradient.

The backward pass of a linear layer has two products, and the earlier layers need only the first. As in Megatron-LM, the
second runs while the ranks communicate:

    computation      grad_output @ weight | grad_output.T @ gathered | wait | the norm's backward pass
    communication                         | reduce-scatter           |

Megatron-LM fuses the all-gather and one linear layer into an autograd function. Here several layers share an all-gather
(query, key and value, or gate and up), so each product, the launch and the wait are autograd nodes of their own. Of the
nodes that are ready, autograd runs the one with the highest sequence number, which is normally the one created last.
The weight gradients are given a number between those of the launch and the wait. The order changes no result.

In compiled code, Inductor orders the kernels instead, as `INDUCTOR_OVERLAP_OPTIONS` instructs it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_collectives import (
    all_gather_tokens,
    gather_from_sequence_parallel_region,
    reduce_scatter_tokens,
)

# Launch each collective as early as its inputs allow, and wait for it as late as possible. Neither pass depends on
# timings or changes the order of the collectives, so the ranks cannot disagree.
INDUCTOR_OVERLAP_OPTIONS: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def gather_column_parallel_input(shard: Tensor, tp_group: ParallelGroup) -> Tensor:
    """Return `gather_from_sequence_parallel_region(shard, tp_group)`, with an asynchronous reduce-scatter backward."""
    if tp_group.size == 1 or torch.compiler.is_compiling() or not (torch.is_grad_enabled() and shard.requires_grad):
        return gather_from_sequence_parallel_region(shard, tp_group)
    gathered = _LaunchReduceScatter.apply(_WaitForReduceScatter.apply(shard), tp_group)
    launch_node = gathered.grad_fn
    launch_node.weight_gradient_sequence_nr = launch_node._sequence_nr()
    launch_node._set_sequence_nr(launch_node.weight_gradient_sequence_nr + 1)
    return gathered


def compute_overlapped_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(inputs, weight, bias)`.

    If `inputs` comes directly from `gather_column_parallel_input`, the gradients of `weight` and `bias` are computed
    during its reduce-scatter. Where ZeRO 3 gathers one layer at a time, its hook is in between, so they are not
    deferred until after it has freed the weight.
    """
    launch_node: Any = None if torch.compiler.is_compiling() else inputs.grad_fn
    if not (hasattr(launch_node, "weight_gradient_sequence_nr") and weight.requires_grad and torch.is_grad_enabled()):
        return F.linear(inputs, weight, bias)
    output: Any = F.linear(inputs.detach(), weight, bias)  # Its node computes only the parameters' gradients.
    output.grad_fn._set_sequence_nr(launch_node.weight_gradient_sequence_nr)
    return _ComputeInputGradient.apply(output, inputs, weight.detach())


class _ComputeInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        # Selective checkpointing all-gathers `inputs` again when they are first unpacked. If the weight gradient were
        # the first to unpack them, that all-gather would wait for the reduce-scatter.
        ctx.save_for_backward(inputs, weight)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        _, weight = ctx.saved_tensors
        return grad_output, grad_output @ weight, None


class _LaunchReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, tp_group: ParallelGroup) -> Tensor:
        ctx.tp_group = tp_group
        ctx.wait_node = shard.grad_fn
        return all_gather_tokens(shard, tp_group)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None]:
        # The result bypasses autograd, which must not read it before the wait.
        ctx.wait_node.pending = reduce_scatter_tokens(grad_output, ctx.tp_group, async_op=True)
        return None, None


class _WaitForReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor:
        grad_shard, work = vars(ctx).pop("pending")
        work.wait()  # With NCCL, the stream waits and the host does not.
        return grad_shard
