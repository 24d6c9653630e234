"""Runs the code that chooses and calls GPU kernels on a CPU.

torch's FlashAttention operators get a CPU implementation that reads their arguments as the CUDA kernels do, and CUDA
graphs are emulated. Everything above those two is the real code, including torch's `varlen_attn`.
"""

import contextlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lexkiln import api
from lexkiln.extend import Callback
from lexkiln.nn import cuda_graph, varlen_attention
from lexkiln.nn.kernels import get_active_kernels
from lexkiln.training.kernel_checks import selection
from support.graph_emulation import EmulatedGraph


def _compute_probabilities(query, key, cu_seqlens, max_seqlen, is_causal, window_size_left, window_size_right):
    assert cu_seqlens.dtype == torch.int32
    assert cu_seqlens[-1] == len(query)
    assert cu_seqlens.diff().max() <= max_seqlen
    token_indices = torch.arange(len(query))
    sequence_indices = torch.searchsorted(cu_seqlens, token_indices.int(), right=True)
    distances = token_indices[:, None] - token_indices
    is_visible = sequence_indices[:, None] == sequence_indices
    if window_size_left not in (None, -1):
        is_visible &= distances <= window_size_left
    if is_causal or window_size_right not in (None, -1):
        is_visible &= -distances <= (0 if is_causal else window_size_right)
    scores = torch.einsum("qhd,khd->hqk", query.float(), _repeat_heads(key, query)) / query.shape[2] ** 0.5
    return scores.masked_fill(~is_visible, -torch.inf).softmax(2)


def _repeat_heads(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1)


def compute_flash_forward(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout, is_causal, return_debug_mask, **options
):
    window = (options.get("window_size_left"), options.get("window_size_right"))
    probabilities = _compute_probabilities(query, key, cu_seq_q, max_q, is_causal, *window)
    output = torch.einsum("hqk,khd->qhd", probabilities, _repeat_heads(value, query)).to(query.dtype).contiguous()
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def compute_flash_backward(
    grad_output, query, key, value, output, lse, cu_seq_q, cu_seq_k, max_q, max_k, dropout, is_causal, *_, **options
):
    window = (options.get("window_size_left"), options.get("window_size_right"))
    probabilities = _compute_probabilities(query, key, cu_seq_q, max_q, is_causal, *window)
    grad_output = grad_output.float()
    grad_probabilities = torch.einsum("qhd,khd->hqk", grad_output, _repeat_heads(value, query))
    grad_scores = probabilities * (grad_probabilities - (probabilities * grad_probabilities).sum(2, keepdim=True))
    grad_scores /= query.shape[2] ** 0.5
    grad_query = torch.einsum("hqk,khd->qhd", grad_scores, _repeat_heads(key, query))
    grad_key = torch.einsum("hqk,qhd->khd", grad_scores, query.float()).unflatten(1, (key.shape[1], -1)).sum(2)
    grad_value = torch.einsum("hqk,qhd->khd", probabilities, grad_output).unflatten(1, (key.shape[1], -1)).sum(2)
    return tuple(gradient.to(query.dtype).contiguous() for gradient in (grad_query, grad_key, grad_value))


class ArgumentRecorder(TorchDispatchMode):
    """Records the `arguments` of the last call to any of `operator_names`, under the names in its schema."""

    def __init__(self, *operator_names):
        super().__init__()
        self._operator_names = operator_names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket.__name__ in self._operator_names:
            defaults = {parameter.name: parameter.default_value for parameter in operator._schema.arguments}
            self.arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        return operator(*args, **kwargs)


@contextlib.contextmanager
def emulate_gpu(flash_backward=compute_flash_backward):
    """Make a CPU count as a GPU with FlashAttention-2 and CUDA graphs. Pass `flash_backward` to plant a fault."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(varlen_attention, "supports_varlen_attention", lambda _, dtype, __: dtype != torch.float32),
        mock.patch.object(selection, "has_fast_kernels", lambda _: True),
        mock.patch.object(cuda_graph, "CapturedGraph", EmulatedGraph),
    ):
        library.impl("_flash_attention_forward", compute_flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


def compute_halved_key_gradient(*arguments, **options):
    """A faulty backward kernel. Its forward pass, and so the first loss, is correct."""
    grad_query, grad_key, grad_value = compute_flash_backward(*arguments, **options)
    return grad_query, grad_key / 2, grad_value


def pretrain_with_faulty_rank(job, faulty_rank, cache_directory):
    """Pre-train on an emulated GPU whose attention is wrong on one rank, and return this rank's kernel choices."""
    rank = int(os.environ["RANK"])
    os.environ["XDG_CACHE_HOME"] = str(cache_directory)
    with emulate_gpu(compute_halved_key_gradient if rank == faulty_rank else compute_flash_backward):
        api.pretrain(**job | {"set": [*job["set"], f"custom.callbacks={__name__}:KernelProbe"]})
    return KernelProbe.kernels


class KernelProbe(Callback):
    def on_step_begin(self, context):
        KernelProbe.kernels = get_active_kernels()
