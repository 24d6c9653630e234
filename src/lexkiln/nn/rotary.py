"""Rotary position embedding (RoPE; Su et al., 2021).

Each pair of a head's features is rotated by an angle that is proportional to the token's position, with a different
frequency for each pair. The dot product of a rotated query and key then depends only on their relative position.

To extend a trained model's context, frequencies are divided by a factor, so that the longer distances give angles that
the model has seen. Linear scaling (Chen et al., 2023) divides all of them, which blurs neighboring positions. Llama 3's
scaling and YaRN (Peng et al., 2023) keep the high frequencies, which already completed many rotations in training.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

RotaryCosSin = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class RopeConfig:
    dim: int  # RoPE rotates this many leading features of a head.
    theta: float
    scaling: str | None = None  # "linear", "llama3" or "yarn"
    factor: float = 1.0
    original_context: int = 0
    # Pairs with fewer than `beta_slow` rotations in `original_context` are scaled, and those with over `beta_fast` not.
    beta_slow: float = 0.0
    beta_fast: float = 0.0
    attention_factor: float | None = None  # YaRN multiplies queries and keys by it, which sharpens the softmax.


def compute_rotary_cos_sin(position_ids: Tensor, config: RopeConfig, dtype: torch.dtype) -> RotaryCosSin:
    """Return the cosines and sines for `position_ids`, each of shape [token_count, 1, config.dim / 2].

    Before scaling, pair i has the frequency theta ** (-2i / dim). The angles are computed in fp32 before the cast to
    `dtype`, because bf16 cannot distinguish position 257 from 256.
    """
    exponents = torch.arange(0, config.dim, 2, device=position_ids.device).float() / config.dim
    inv_freq = 1.0 / config.theta**exponents
    if config.scaling:
        inv_freq = torch.lerp(inv_freq, inv_freq / config.factor, _compute_scaling_weights(inv_freq, config))
    angles = position_ids[:, None, None].float() * inv_freq
    if config.scaling != "yarn":
        return angles.cos().to(dtype), angles.sin().to(dtype)
    amplitude = config.attention_factor or compute_yarn_attention_factor(config.factor)
    return (angles.cos() * amplitude).to(dtype), (angles.sin() * amplitude).to(dtype)


def compute_yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(factor)


def _compute_scaling_weights(inv_freq: Tensor, config: RopeConfig) -> Tensor:
    """Return a weight for each pair, from 0 to keep its frequency to 1 to divide it by `config.factor`."""
    if config.scaling == "linear":
        return torch.ones_like(inv_freq)
    if config.scaling == "llama3":  # The ramp is linear in the number of rotations.
        rotation_counts = inv_freq * (config.original_context / math.tau)
        return ((config.beta_fast - rotation_counts) / (config.beta_fast - config.beta_slow)).clamp(0, 1)
    # YaRN's ramp is linear in the pair's index.
    fast_index, slow_index = (
        config.dim / 2 * math.log(config.original_context / (rotation_count * math.tau), config.theta)
        for rotation_count in (config.beta_fast, config.beta_slow)
    )
    start = max(math.floor(fast_index), 0)
    stop = min(math.ceil(slow_index), config.dim - 1)
    pair_indices = torch.arange(len(inv_freq), device=inv_freq.device)
    return ((pair_indices - start) / (stop - start or 1)).clamp(0, 1)


def apply_rotary_embedding(states: Tensor, cos_sin: RotaryCosSin) -> Tensor:
    """Rotate queries or keys of shape [token_count, num_heads, head_dim].

    Of the `dim` rotated features, feature i is paired with feature i + dim / 2, as in transformers, and not with its
    neighbor. Any further features pass through.
    """
    cos, sin = cos_sin
    pair_count = cos.shape[-1]
    unrotated_count = states.shape[-1] - 2 * pair_count
    split_sizes = [pair_count, pair_count, unrotated_count] if unrotated_count else [pair_count, pair_count]
    first_half, second_half, *unrotated = states.split(split_sizes, -1)
    return torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin, *unrotated], -1)
