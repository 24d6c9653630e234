"""The differentiable collectives of tensor parallelism with sequence parallelism (Korthikanti et al., 2022).

Between the attention and MLP sublayers, each rank holds a contiguous shard of the tokens. One sublayer runs as:

    [token_count / tp_size, hidden_size]    norm, on this rank's tokens
      all-gather
    [token_count, hidden_size]              column-parallel matmul
    [token_count, inner_size / tp_size]     attention or activation, then the row-parallel matmul
    [token_count, hidden_size]              this rank's partial sum
      reduce-scatter
    [token_count / tp_size, hidden_size]    dropout and residual, on this rank's tokens

A reduce-scatter followed by an all-gather is an all-reduce. This layout therefore communicates as much as plain tensor
parallelism, but does not replicate the activations between sublayers.

The loss is the sum of the ranks' partial losses, so every gradient is partial until one of these collectives sums it.
The first three have Megatron-LM's names.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup

# torch 2.13 renames these two functions and deprecates the old names, which are the only ones in 2.11.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def gather_from_sequence_parallel_region(shard: Tensor, tp_group: ParallelGroup) -> Tensor:
    """All-gather `shard`, [token_count / tp_size, ...], to [token_count, ...]. The backward pass reduce-scatters."""
    return shard if tp_group.size == 1 else _GatherFromSequenceParallelRegion.apply(shard, tp_group)


def reduce_scatter_to_sequence_parallel_region(partial_sum: Tensor, tp_group: ParallelGroup) -> Tensor:
    """Sum `partial_sum`, [token_count, ...], over `tp_group`, and return this rank's [token_count / tp_size, ...].

    The backward pass all-gathers.
    """
    return partial_sum if tp_group.size == 1 else _ReduceScatterToSequenceParallelRegion.apply(partial_sum, tp_group)


def copy_to_tensor_parallel_region(parameter: Tensor, tp_group: ParallelGroup) -> Tensor:
    """Return the replicated `parameter` unchanged, and all-reduce its gradient in the backward pass.

    The replicas stay identical because every rank applies the same summed gradient.
    """
    return parameter if tp_group.size == 1 else _CopyToTensorParallelRegion.apply(parameter, tp_group)


def all_reduce_across_tensor_parallel_region(partial_sum: Tensor, tp_group: ParallelGroup) -> Tensor:
    """Sum `partial_sum` over `tp_group`. Every rank uses the result, so the backward pass all-reduces too."""
    return partial_sum if tp_group.size == 1 else _AllReduceAcrossTensorParallelRegion.apply(partial_sum, tp_group)


def all_gather_tokens(shard: Tensor, tp_group: ParallelGroup) -> Tensor:
    """Concatenate the ranks' `shard` along dimension 0. It is not differentiable."""
    gathered = shard.new_empty(shard.shape[0] * tp_group.size, *shard.shape[1:])
    all_gather_single(gathered, shard.contiguous(), group=tp_group.process_group)
    return gathered


def reduce_scatter_tokens(partial_sum: Tensor, tp_group: ParallelGroup, async_op: bool = False) -> tuple[Tensor, Any]:
    """Return this rank's slice of the sum and, if `async_op`, the `Work` to wait for. It is not differentiable."""
    shard = partial_sum.new_empty(partial_sum.shape[0] // tp_group.size, *partial_sum.shape[1:])
    work = reduce_scatter_single(shard, partial_sum.contiguous(), group=tp_group.process_group, async_op=async_op)
    return shard, work


def _alias_output(output: Tensor) -> Tensor:
    """Return a new tensor object with the storage of `output`, which a collective has written in place.

    If a compiled autograd function returns `output` itself, torch 2.11 silently passes zeros to its backward pass.
    """
    return output.detach()


class _GatherFromSequenceParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, tp_group: ParallelGroup) -> Tensor:
        ctx.tp_group = tp_group
        return _alias_output(all_gather_tokens(shard, tp_group))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        grad_shard, _ = reduce_scatter_tokens(grad_output, ctx.tp_group)
        return grad_shard, None


class _ReduceScatterToSequenceParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial_sum: Tensor, tp_group: ParallelGroup) -> Tensor:
        ctx.tp_group = tp_group
        shard, _ = reduce_scatter_tokens(partial_sum, tp_group)
        return _alias_output(shard)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return all_gather_tokens(grad_output, ctx.tp_group), None


class _AllReduceAcrossTensorParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial_sum: Tensor, tp_group: ParallelGroup) -> Tensor:
        ctx.tp_group = tp_group
        return _alias_output(tp_group.all_reduce_(partial_sum.clone(memory_format=torch.contiguous_format)))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.tp_group.all_reduce_(grad_output.clone(memory_format=torch.contiguous_format)), None


class _CopyToTensorParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, tp_group: ParallelGroup) -> Tensor:
        ctx.tp_group = tp_group
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        # The all-reduce is in place, and autograd may share `grad_output` with other nodes.
        return ctx.tp_group.all_reduce_(grad_output.clone(memory_format=torch.contiguous_format)), None
