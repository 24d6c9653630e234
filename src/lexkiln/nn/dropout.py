"""Dropout with a faster CPU implementation.

On a CPU, torch generates one random double per element on a single thread, which takes a fifth of a BERT step. Here,
each random 64-bit integer is reinterpreted as four 16-bit integers, which decide four elements.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_INT16_VALUE_COUNT = 1 << 16
_INT16_PER_INT64 = 4


def apply_dropout(inputs: Tensor, rate: float, training: bool = True) -> Tensor:
    """Zero each element of `inputs` with probability `rate`, and scale the others to preserve the expected value.

    On a CPU, outside `torch.compile`, `rate` is rounded down to a multiple of 1/65,536.
    """
    if not training or not rate:
        return inputs
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return F.dropout(inputs, rate)
    random_int64 = torch.empty(math.ceil(inputs.numel() / _INT16_PER_INT64), dtype=torch.int64)
    random_int64.random_(torch.iinfo(torch.int64).min, None)  # Randomizes all 64 bits, including the sign.
    random_int16 = random_int64.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    dropped_value_count = int(rate * _INT16_VALUE_COUNT)
    keep_mask = random_int16.ge_(torch.iinfo(torch.int16).min + dropped_value_count).to(inputs.dtype)
    # The scale is applied separately, because storing it in a half-precision mask would round it.
    scale = _INT16_VALUE_COUNT / (_INT16_VALUE_COUNT - dropped_value_count)
    return (inputs * keep_mask).mul_(scale)
