"""A CPU stand-in for `CapturedGraph` with a CUDA graph's semantics.

Capturing changes no tensor. A replay runs no Python of the captured function: it repeats the recorded operators on the
same tensors, with the Python numbers that they had during the capture.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten_values = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        schema_arguments = operator._schema.arguments
        values = dict(zip((argument.name for argument in schema_arguments), args, strict=False)) | kwargs
        for argument in schema_arguments:
            if argument.is_write:
                written_tensors = (leaf for leaf in tree_leaves(values.get(argument.name)) if leaf is not None)
                self.overwritten_values += [(tensor.data, tensor.clone()) for tensor in written_tensors]
        result = operator(*args, **kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            self.calls.append((operator, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs, result))))
        return result


class EmulatedGraph:
    def __init__(self, function, device, shared_with=None):
        recorder = _OperatorRecorder()
        try:
            with recorder, torch.random.fork_rng(devices=[]):
                self._output = function()
        finally:
            for tensor, values in reversed(recorder.overwritten_values):
                tensor.copy_(values)
        self._calls = recorder.calls

    def replay(self):
        for operator, args, kwargs, recorded_result in self._calls:
            results = zip(tree_leaves(recorded_result), tree_leaves(operator(*args, **kwargs)), strict=True)
            for recorded, actual in results:
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(actual)
        return self._output
