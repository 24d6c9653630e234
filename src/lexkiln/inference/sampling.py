"""Selects the next tokens from their logits, on the device and without a random number generator."""

import torch
from torch import Tensor

from lexkiln.inference.config import GenerationConfig

INVALID_TOKEN_ID = -1
_MIN_TEMPERATURE = 1e-30  # Both it and its reciprocal are finite and nonzero in fp32.


def sample_next_tokens(logits: Tensor, uniforms: Tensor, config: GenerationConfig) -> Tensor:
    """Return a token id for each row of `logits`, [batch_size, vocab_size], after top-k and then top-p filtering.

    Row i takes the token at the quantile `uniforms[i]`, which is in [0, 1), of its distribution (inverse transform
    sampling). A row whose maximum logit is NaN or infinite gives `INVALID_TOKEN_ID`.
    """
    if config.temperature == 0:
        max_logits, token_ids = logits.max(1, keepdim=True)
    else:
        max_logits = logits.amax(1, keepdim=True)
        scaled_logits = (logits - max_logits) / max(config.temperature, _MIN_TEMPERATURE)
        token_ids = _sample_filtered(scaled_logits, uniforms.unsqueeze(1), config.top_k, config.top_p)
    is_invalid = (max_logits - max_logits).isnan()  # This is `~isfinite()` in two kernels instead of five.
    return token_ids.masked_fill_(is_invalid, INVALID_TOKEN_ID).squeeze(1)


def _sample_filtered(logits: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> Tensor:
    """Return token ids of shape [batch_size, 1], which is also the shape of `uniforms`."""
    vocab_size = logits.shape[1]
    if top_k == 0 and top_p == 1:  # Without a filter, the vocabulary need not be sorted.
        cumulative = logits.softmax(1).cumsum(1)
        return _find_quantile_indices(cumulative, uniforms * cumulative.narrow(1, -1, 1))
    top_logits, top_ids = logits.topk(min(top_k or vocab_size, vocab_size))
    cumulative = top_logits.softmax(1).cumsum(1)
    nucleus_mass = cumulative.narrow(1, -1, 1)
    if top_p < 1:  # The nucleus ends with the first token at which the cumulative probability reaches `top_p`.
        last_indices = (cumulative < top_p).sum(1, keepdim=True).clamp_max(cumulative.shape[1] - 1)
        nucleus_mass = cumulative.gather(1, last_indices)
    return top_ids.gather(1, _find_quantile_indices(cumulative, uniforms * nucleus_mass))


def _find_quantile_indices(cumulative: Tensor, thresholds: Tensor) -> Tensor:
    """Return, for each row of `cumulative`, the first index that exceeds its threshold. NaN gives the last index."""
    return torch.searchsorted(cumulative, thresholds, right=True).clamp_max(cumulative.shape[1] - 1)
