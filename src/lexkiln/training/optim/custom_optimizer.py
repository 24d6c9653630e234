"""Runs a user's `torch.optim` optimizer on sharded master weights.

ZeRO hands the optimizer flat slices that ignore parameter boundaries, and a resume may slice them differently. That is
only correct for an elementwise optimizer, which `probe_optimizer_state` checks by experiment.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lexkiln.distributed.parameter_shard import ParameterShard
from lexkiln.distributed.parameter_spec import ParameterRole
from lexkiln.errors import UserError
from lexkiln.training.extensions import CustomFactory
from lexkiln.training.optim.config import OptimizerConfig
from lexkiln.training.optim.optimizer import ShardedOptimizer

_PROBE_SHAPE = (4, 6)
_PROBE_SLICE_SIZES = [10, 14]
_PROBE_STEP_COUNT = 8  # RAdam and ASGD change their update rule after a few steps.
_PROBE_LR = 0.01


class CustomShardedOptimizer(ShardedOptimizer):
    """Delegates each parameter role to its own instance of the user's optimizer."""

    def __init__(
        self, parameter_groups: Sequence[Sequence[nn.Parameter]], config: OptimizerConfig, factory: CustomFactory
    ) -> None:
        super().__init__(parameter_groups, config)
        self._factory = factory
        self._example_state = probe_optimizer_state(factory)
        self._tensor_names = [name for name, value in self._example_state.items() if _is_elementwise(value)]

    def _create_moments(self, shards: Sequence[ParameterShard]) -> None:
        self._master_weights: dict[ParameterRole, dict[Tensor, None]] = defaultdict(dict)  # ordered sets
        for shard in shards:
            self._master_weights[shard.spec.role][shard.master_weights] = None
        self._optimizers = {
            role: self._factory.create(list(weights), lr=self.config.lr, weight_decay=self._get_weight_decay(role))
            for role, weights in self._master_weights.items()
        }

    def _get_moments(self, shard: ParameterShard) -> dict[str, Tensor]:
        state = self._optimizers[shard.spec.role].state[shard.master_weights]
        return {name: state[name] for name in self._tensor_names if name in state}

    def get_scalar_state(self) -> dict[str, Any]:
        """Return the scalars, such as step counts, of each role whose optimizer has created its state."""
        states = {
            role: self._optimizers[role].state[next(iter(weights))] for role, weights in self._master_weights.items()
        }
        return super().get_scalar_state() | {
            role: {name: _to_json(value) for name, value in state.items() if name not in self._tensor_names}
            for role, state in states.items()
            if state
        }

    def restore_scalar_state(self, update_count: int, scalar_state: Mapping[str, Any]) -> None:
        super().restore_scalar_state(update_count, scalar_state)
        for role in self._master_weights.keys() & scalar_state.keys():
            for weights in self._master_weights[role]:
                state = self._optimizers[role].state[weights]
                state |= {name: torch.zeros_like(weights) for name in self._tensor_names}
                for name, value in scalar_state[role].items():
                    example = self._example_state[name]
                    state[name] = example.new_tensor(value) if isinstance(example, Tensor) else value

    def _step_role(self, master_weights: list[Tensor], role: ParameterRole) -> None:
        # A ZeRO partition can consist of padding alone.
        master_weights = [weights for weights in master_weights if weights in self._master_weights.get(role, {})]
        if not master_weights or self.found_inf:  # Unlike the built-in optimizers, this waits for the device.
            return
        if self.grad_scale is not None:
            torch._foreach_div_(
                [weights.grad for weights in master_weights if weights.grad is not None], self.grad_scale
            )
        optimizer = self._optimizers[role]
        optimizer.param_groups[0] |= {"params": master_weights, "lr": self.lr * self._get_lr_scale(role)}
        optimizer.step()


def probe_optimizer_state(factory: CustomFactory) -> dict[str, Any]:
    """Return the state of a small test parameter, after checking that the optimizer supports sharding and resuming.

    It must give the same weights for one matrix as for flat slices of it, whose optimizer is rebuilt from its
    per-parameter state before every step.
    """
    generator = torch.Generator().manual_seed(0)
    initial_weights, *gradients = torch.randn(1 + _PROBE_STEP_COUNT, *_PROBE_SHAPE, generator=generator)
    matrix = nn.Parameter(initial_weights.clone())
    slices = [nn.Parameter(part.clone()) for part in initial_weights.flatten().split(_PROBE_SLICE_SIZES)]
    optimizer = factory.create([matrix], lr=_PROBE_LR, weight_decay=0.1)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"{factory.description} should give a torch.optim.Optimizer, got {type(optimizer).__name__}")
    requirement = "ZeRO needs an optimizer that updates each element separately, and keeps all its state per parameter"
    slice_state: dict[Tensor, Any] = {}
    try:
        for gradient in gradients:
            matrix.grad = gradient.clone()
            optimizer.step()
            slice_optimizer = factory.create(slices, lr=_PROBE_LR, weight_decay=0.1)
            slice_optimizer.state |= slice_state
            for parameter, part in zip(slices, gradient.flatten().split(_PROBE_SLICE_SIZES), strict=True):
                parameter.grad = part.clone()
            slice_optimizer.step()
            slice_state = {parameter: copy.deepcopy(slice_optimizer.state[parameter]) for parameter in slices}
    except Exception as error:  # The user's optimizer can raise anything.
        raise UserError(f"{factory.description} failed a trial step ({error}). {requirement}") from error
    state = optimizer.state[matrix]
    has_storable_state = all(_is_elementwise(value) or _is_scalar(value) for value in state.values())
    if not has_storable_state or not torch.allclose(matrix.flatten(), torch.cat(list(slices)), atol=1e-6):
        raise UserError(f"{factory.description} gives other weights when its parameters are sharded. {requirement}")
    return state


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == _PROBE_SHAPE and value.dtype == torch.float32


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _to_json(scalar: Any) -> Any:
    return scalar.item() if isinstance(scalar, Tensor) else scalar
