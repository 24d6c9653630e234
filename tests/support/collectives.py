"""Functions that the tests of the tensor-parallel collectives run on each rank."""

import torch

from lexkiln.distributed import tensor_parallel_collectives
from support.ranks import init_cpu_mesh


def compute_eager_and_compiled_gradients(collective_names):
    """Return for each named collective the gradient of its input as a list, in eager code and in compiled code."""
    tp_group = init_cpu_mesh(2).tp_group
    inputs = torch.arange(4.0).add(tp_group.rank).requires_grad_()

    def compute_loss(collective, values):
        return collective(2 * values, tp_group).square().sum()

    functions = [compute_loss, torch.compile(compute_loss, backend="aot_eager", fullgraph=True)]
    gradients = {}
    for name in collective_names:
        losses = [function(getattr(tensor_parallel_collectives, name), inputs) for function in functions]
        gradients[name] = [torch.autograd.grad(loss, inputs)[0].tolist() for loss in losses]
    return gradients
