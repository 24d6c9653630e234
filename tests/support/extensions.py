"""Users' models, tasks and optimizers for the extension tests. They are referred to as `support.extensions:Name`."""

import torch
from torch import nn

from lexkiln.extend import CausalLMTask


class ConvNet(nn.Module):
    """It has a convolution, a scalar parameter, a constant buffer and an unused layer."""

    def __init__(self, channels, class_count):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(channels, 8, 3), nn.GroupNorm(2, 8), nn.GELU())
        self.hidden = nn.Linear(8, 6)
        self.unused = nn.Linear(5, 5)
        self.head = nn.Linear(6, class_count)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.tensor(1.001))

    def forward(self, pixels):
        assert self.offset.dtype == torch.float32
        return self.head(self.hidden(self.features(pixels).mean((2, 3)) + self.offset)) * self.temperature


class TokenTable(nn.Embedding):
    def __init__(self, vocab_size, fault=None):
        super().__init__(vocab_size, vocab_size + (fault == "shape"))
        self.fault = fault
        self.register_buffer("call_count", torch.zeros(()))
        if fault == "batch_norm":
            self.norm = nn.BatchNorm1d(4)
        self.weight.requires_grad_(fault != "frozen")

    def forward(self, input_ids):
        if self.fault == "buffer":
            self.call_count += 1
        return super().forward(input_ids)


class FusedLossTask(CausalLMTask):
    """The built-in loss, through an override."""

    def compute_loss_sums(self, model, inputs):
        return model(**inputs)


class FaultyTask(CausalLMTask):
    def __init__(self, recipe, data, fault):
        super().__init__(recipe, data)
        self.fault = fault
        if fault == "weight":
            self.loss_weights = {"loss": 1.0, "z_loss": 1e-4}
        if fault == "no_weights":
            self.loss_weights = {}

    def compute_loss_sums(self, model, inputs):
        loss = model(**inputs)["loss"]
        faulty_results = {
            "tensor": loss,
            "vector": {"loss": loss.expand(3)},
            "name": {"nll": loss},
            "detached": {"loss": loss.detach()},
        }
        return faulty_results.get(self.fault, {"loss": loss, "z_loss": loss})


class ScheduledSgd(torch.optim.SGD):
    """It keeps a step count outside its per-parameter state, which a checkpoint would lose."""

    step_count = 0

    def step(self, closure=None):
        self.step_count += 1
        self.param_groups[0]["lr"] = 0.01 / self.step_count
        super().step()
