"""LayerNorm and RMSNorm under sequence parallelism."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterSpec, create_meta_parameter
from lexkiln.distributed.tensor_parallel_collectives import (
    all_reduce_across_tensor_parallel_region,
    copy_to_tensor_parallel_region,
)


class Norm(nn.Module):
    """Normalizes the last dimension, of size `width`: RMSNorm if `rms`, and LayerNorm otherwise.

    Every rank of `tp_group` holds a copy of the parameters but applies them to different tokens or heads, so their
    gradients are all-reduced. RMSNorm does not apply `bias`. If `is_zero_centered`, the scale is 1 + weight.
    """

    def __init__(
        self, width: int, tp_group: ParallelGroup, eps: float, rms: bool, bias: bool, is_zero_centered: bool = False
    ) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.eps = eps
        self.rms = rms
        self.is_zero_centered = is_zero_centered
        weight_spec = ParameterSpec((width,), "vector", mean=0.0 if is_zero_centered else 1.0)
        self.weight = create_meta_parameter(weight_spec, tp_group)
        self.bias = create_meta_parameter(ParameterSpec((width,), "vector"), tp_group) if bias else None

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Normalize `hidden_states` of shape [..., width], keeping their shape and dtype."""
        dtype = hidden_states.dtype
        normalized_shape = hidden_states.shape[-1:]
        weight = copy_to_tensor_parallel_region(self.weight, self.tp_group)
        weight = (1 + weight if self.is_zero_centered else weight).to(dtype)
        if self.rms:
            return F.rms_norm(hidden_states, normalized_shape, weight, self.eps)
        bias = None if self.bias is None else copy_to_tensor_parallel_region(self.bias, self.tp_group).to(dtype)
        return F.layer_norm(hidden_states, normalized_shape, weight, bias, self.eps)


class CrossHeadRmsNorm(nn.Module):
    """RMSNorm over all `width` features of a token's attention heads, which are sharded over `tp_group`.

    This is OLMo 2's QK-norm. Each rank has the weights of its own heads, and the ranks sum their squares.
    """

    def __init__(self, width: int, tp_group: ParallelGroup, eps: float) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.eps = eps
        self.weight = create_meta_parameter(ParameterSpec((width,), "vector", shard_dim=0, mean=1.0), tp_group)

    def forward(self, heads: Tensor) -> Tensor:
        """Normalize `heads` of shape [token_count, local_heads, head_dim], keeping their shape and dtype."""
        features = heads.flatten(1)
        weight = self.weight.to(heads.dtype)
        if self.tp_group.size == 1:
            return F.rms_norm(features, features.shape[-1:], weight, self.eps).view_as(heads)
        local_mean_square = features.float().square().mean(-1, keepdim=True)
        mean_square = all_reduce_across_tensor_parallel_region(local_mean_square, self.tp_group) / self.tp_group.size
        return ((features * torch.rsqrt(mean_square + self.eps)).to(heads.dtype) * weight).view_as(heads)
