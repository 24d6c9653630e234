"""An elementwise optimizer of your own. torch's own need no file: custom.optimizer=torch.optim:RAdam.

    lexkiln pretrain gpt2-tiny --data data --out run \\
        --set custom.optimizer=examples/custom_optimizer.py:Lion optimizer.lr=3e-4
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Lion(torch.optim.Optimizer):
    """Steps by the sign of an interpolated momentum (Chen et al., 2023)."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "betas": betas})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - beta1).sign()
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(parameter.grad, 1 - beta2)
