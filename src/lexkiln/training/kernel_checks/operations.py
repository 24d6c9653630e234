"""The operations that have several kernels, each as a forward and backward pass over random inputs of a run's shapes.

None of them communicates, so a kernel that raises on one rank cannot leave the others waiting.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.nn import fp8
from lexkiln.nn.attention import AttentionMaskSpec, PackedSequences, round_up_to_bucket
from lexkiln.nn.kernels import OPTIONAL_FLASH_VERSIONS, REFERENCE, REFERENCE_KERNELS, KernelChoices, use_kernels
from lexkiln.nn.loss import ShardedVocabulary, build_label_target, compute_linear_cross_entropy
from lexkiln.training.data_loader import move_to_device

# (kernel, dtype, is_timed) -> the operation's outputs and gradients, which may be random only if is_timed.
type KernelRunner = Callable[[str, torch.dtype, bool], list[Tensor]]
_LABEL_SMOOTHING = 0.1


class CheckedOperation(ABC):
    name: str
    # The limit on the relative L2 error against the reference kernel in fp32. Rounding to bf16 causes about 0.004.
    tolerance: ClassVar[float] = 0.02

    @property
    def is_reference_only_a_fallback(self) -> bool:
        """True if any other kernel that passes is preferred to the reference one, whatever their times."""
        return True

    @abstractmethod
    def get_kernels(self) -> list[str]:
        """Return the candidates, including the reference kernel."""

    @abstractmethod
    def describe_shapes(self) -> str:
        """Return the shapes, rounded so that a resumed run, which starts with another batch, finds cached results."""

    @abstractmethod
    def build_runner(self, device: torch.device) -> KernelRunner:
        """Draw the inputs, and return the function that runs a kernel on them."""


def _draw_inputs(shapes: Sequence[tuple[int, ...]], device: torch.device) -> list[Tensor]:
    """Return standard normal tensors whose values bf16 represents exactly, so that every dtype sees the same ones."""
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device).bfloat16() for shape in shapes]


def _create_leaves(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


@dataclass(frozen=True)
class AttentionShape:
    """One kind of attention layer on one rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    mask_spec: AttentionMaskSpec
    dropout: float

    def __str__(self) -> str:
        details = [
            f"{self.num_heads}/{self.num_kv_heads} heads of {self.head_dim}",
            "causal" if self.mask_spec.is_causal else "",
            f"window {self.mask_spec.window_size}" if self.mask_spec.window_size else "",
            f"dropout {self.dropout}" if self.dropout else "",
        ]
        return ", ".join(filter(None, details))


@dataclass(frozen=True)
class AttentionOperation(CheckedOperation):
    name: str
    shapes: Sequence[AttentionShape]
    lengths: Sequence[int]
    allowed_kernels: Sequence[str] = ("cudnn", *OPTIONAL_FLASH_VERSIONS)

    @property
    def is_reference_only_a_fallback(self) -> bool:
        """With mixed lengths, the reference kernel's shapes change in every step, at a cost that one timing misses."""
        return len(set(self.lengths)) > 1

    def get_kernels(self) -> list[str]:
        # varlen_attn has no dropout, and in older versions of torch it cannot select a backend.
        can_use_varlen_attn = not any(shape.dropout for shape in self.shapes) and torch.__version__ >= "2.16"
        return [REFERENCE, "flash2", *(self.allowed_kernels if can_use_varlen_attn else [])]

    def describe_shapes(self) -> str:
        token_count, max_length = (round_up_to_bucket(size, 1, 1) for size in (sum(self.lengths), max(self.lengths)))
        return "; ".join([f"up to {token_count} tokens in sequences of up to {max_length}", *map(str, self.shapes)])

    def build_runner(self, device: torch.device) -> KernelRunner:
        packing = move_to_device(PackedSequences.from_lengths(self.lengths), device)
        inputs_by_shape = {}
        for shape in self.shapes:
            head_counts = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads, shape.num_heads)
            tensor_shapes = [(sum(self.lengths), head_count, shape.head_dim) for head_count in head_counts]
            inputs_by_shape[shape] = _draw_inputs(tensor_shapes, device)

        def run_attention(kernel: str, dtype: torch.dtype, is_timed: bool) -> list[Tensor]:
            results = []
            with use_kernels(KernelChoices(kernel, kernel)):
                for shape, (*qkv, grad_output) in inputs_by_shape.items():
                    leaves = _create_leaves(qkv, dtype)
                    output = packing.attend(0, *leaves, shape.mask_spec, shape.dropout if is_timed else 0.0)
                    results += [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(dtype))]
            return results

        return run_attention


class _MirroredGroup(ParallelGroup):
    """A tensor-parallel group whose other ranks are simulated as copies of this one."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.size, *tensor.shape)


@dataclass(frozen=True)
class LossOperation(CheckedOperation):
    token_count: int
    hidden_size: int
    vocabulary: ShardedVocabulary
    has_bias: bool
    name: str = field(default="loss", init=False)

    def get_kernels(self) -> list[str]:
        return [REFERENCE, "triton"]

    def describe_shapes(self) -> str:
        return (
            f"up to {round_up_to_bucket(self.token_count, 1, 1)} tokens of width {self.hidden_size}, "
            f"{len(self.vocabulary.shard_range)} of {self.vocabulary.size} ids{', bias' if self.has_bias else ''}"
        )

    def build_runner(self, device: torch.device) -> KernelRunner:
        tp_group = self.vocabulary.tp_group
        vocabulary = ShardedVocabulary(self.vocabulary.size, _MirroredGroup(None, tp_group.rank, tp_group.size))
        local_size = len(vocabulary.shard_range)
        shapes = [(self.token_count, self.hidden_size), (local_size, self.hidden_size), (local_size,)]
        noise, weight, bias = _draw_inputs(shapes, device)
        # Each token gives one id about half of the probability. Under a flat softmax, the labels alone would decide
        # the gradients, and a wrong softmax would pass.
        token_indices = torch.arange(self.token_count, device=device)
        hidden_states = (noise + weight[token_indices % local_size] * math.log(local_size)) / self.hidden_size
        inputs = [hidden_states, weight, bias] if self.has_bias else [hidden_states, weight]
        labels = token_indices * vocabulary.size // self.token_count
        target = build_label_target(labels, vocabulary, _LABEL_SMOOTHING)

        def run_loss(kernel: str, dtype: torch.dtype, is_timed: bool) -> list[Tensor]:
            leaves = _create_leaves(inputs, dtype)
            with use_kernels(replace(REFERENCE_KERNELS, loss=kernel)):
                bias_leaf = leaves[2] if self.has_bias else None
                loss = compute_linear_cross_entropy(leaves[0], leaves[1], bias_leaf, target, vocabulary)
                return [loss.detach(), *torch.autograd.grad(loss, leaves)]

        return run_loss


@dataclass(frozen=True)
class Fp8Operation(CheckedOperation):
    """Its times are without the compiler, which fuses the conversions, so they overstate the cost of FP8."""

    token_count: int
    weight_shapes: Sequence[tuple[int, ...]]
    name: str = field(default="linear", init=False)
    tolerance: ClassVar = 0.1  # Rounding to FP8 causes about 0.06.

    def get_kernels(self) -> list[str]:
        return [REFERENCE, "fp8"]

    def describe_shapes(self) -> str:
        weights = ", ".join(f"{rows} x {columns}" for rows, columns in self.weight_shapes)
        return f"up to {round_up_to_bucket(self.token_count, 1, 1)} tokens; weights {weights}"

    def build_runner(self, device: torch.device) -> KernelRunner:
        all_inputs = [
            _draw_inputs([(self.token_count, columns), (rows, columns), (self.token_count, rows)], device)
            for rows, columns in self.weight_shapes
        ]

        def run_linear(kernel: str, dtype: torch.dtype, is_timed: bool) -> list[Tensor]:
            results = []
            for *operands, grad_output in all_inputs:
                inputs, weight = _create_leaves(operands, dtype)
                output = F.linear(inputs, weight) if kernel == REFERENCE else fp8.compute_fp8_linear(inputs, weight)
                results += [output.detach(), *torch.autograd.grad(output, [inputs, weight], grad_output.to(dtype))]
            return results

        return run_linear
