"""Gradient clipping below ZeRO 3, in a fixed number of launches and without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup

_NORM_EPSILON = 1e-6


def compute_gradient_norm(gradients: Sequence[Tensor], group: ParallelGroup) -> Tensor:
    """Return the L2 norm of `gradients` on all ranks of `group`, which must hold each element exactly once."""
    if gradients[0].is_cpu:
        squared_norms = torch.stack([_compute_squared_norm_on_cpu(gradient) for gradient in gradients])
    else:
        squared_norms = torch.stack(torch._foreach_norm(list(gradients))).square()
    return group.all_reduce_(squared_norms.sum()).sqrt()


def _compute_squared_norm_on_cpu(gradient: Tensor) -> Tensor:
    """The CPU's norm kernel drifts by 1e-4 over a large tensor, so it gets one row at a time. `sum` does not drift."""
    terms = torch.linalg.vector_norm(gradient, dim=-1) if gradient.ndim > 1 else gradient
    return terms.square().sum()


def compute_clip_divisor(grad_norm: Tensor, max_norm: float) -> Tensor:
    """Return the divisor that limits gradients of norm `grad_norm` to `max_norm`. A `max_norm` of 0 is no limit."""
    return ((grad_norm + _NORM_EPSILON) / max_norm).clamp(min=1) if max_norm else torch.ones_like(grad_norm)
