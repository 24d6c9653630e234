"""ZeRO 3's saved-tensor hooks replace only tensors that are weights."""

import torch
from torch import nn

from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.models.base import TrainableModule
from lexkiln.training.engine.saved_tensor_hooks import Zero3SavedTensorHooks


class ReleasingLinear(nn.Linear):
    """Releases its weight as ZeRO 3 does, and then reuses that memory for an activation as an allocator may."""

    def forward(self, inputs):
        activation = self.weight.data.fill_(3.0)
        self.weight.data = torch.empty(0)
        return inputs * activation


def test_activation_at_address_of_released_weight_is_saved():
    model = TrainableModule("model", SINGLE_RANK_GROUP, torch.float32)
    model.layer = ReleasingLinear(2, 2)
    inputs = torch.ones(2, 2, requires_grad=True)
    with Zero3SavedTensorHooks(model).enable_hooks():
        output = model.layer(inputs)
    model.layer.weight.data = torch.zeros(2, 2)  # It is gathered again for the backward pass.
    output.sum().backward()
    assert inputs.grad.tolist() == [[3, 3], [3, 3]]
