"""Self-attention and cross-attention over padded batches, for encoder-decoder models.

A block still receives one flat token dimension: a [batch_size, seq_len] batch is flattened in row-major order, with
its padding, to [batch_size * seq_len].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lexkiln.nn.attention import AttentionMaskSpec, compute_batched_attention


@dataclass(frozen=True)
class PaddedSequences:
    """The `AttentionBackend` for self-attention over a right-padded batch."""

    attention_mask: Tensor  # [batch_size, seq_len], False at padding

    @property
    def position_ids(self) -> Tensor:
        batch_size, seq_len = self.attention_mask.shape
        return torch.arange(seq_len, device=self.attention_mask.device).repeat(batch_size)

    def attend(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, dropout: float
    ) -> Tensor:
        """Attend within each sequence, and return [batch_size * seq_len, num_heads, head_dim]."""
        query, key, value = (states.unflatten(0, self.attention_mask.shape) for states in (query, key, value))
        # Padding comes last, so a causal mask already hides it from every real token.
        attention_mask = None if mask_spec.is_causal else self.attention_mask
        return compute_batched_attention(query, key, value, mask_spec, dropout, attention_mask).flatten(0, 1)


class EncoderOutput:
    """The encoder's hidden states, to which the decoder cross-attends.

    `hidden_states` has shape [batch_size * source_length, hidden_size], and `attention_mask`
    [batch_size, source_length]. If `output_attentions`, then `attention_weights` collects each layer's attention
    probabilities, of shape [batch_size, num_heads, query_length, source_length].
    """

    def __init__(self, hidden_states: Tensor, attention_mask: Tensor, output_attentions: bool = False) -> None:
        self._hidden_states = hidden_states
        self._attention_mask = attention_mask
        self._key_value_cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.attention_weights: list[Tensor] | None = [] if output_attentions else None

    def cross_attend(
        self,
        layer_index: int,
        query: Tensor,
        project_key_value: Callable[[Tensor], tuple[Tensor, Tensor]],
        dropout: float,
    ) -> Tensor:
        """Attend from `query` to the keys and values that `project_key_value` computes from the encoder's states.

        `query` and the result have shape [batch_size * query_length, num_heads, head_dim]. The queries of one source
        sequence are its target's tokens in training, and the latest token of each of its beams in beam search.
        """
        key_value = self._key_value_cache.get(layer_index) or project_key_value(self._hidden_states)
        # Decoding reuses the projections for every token. Training must not cache them, because activation
        # checkpointing requires a recomputed block to repeat all of its operations.
        if not torch.is_grad_enabled():
            self._key_value_cache[layer_index] = key_value
        batch_size = len(self._attention_mask)
        query, key, value = (states.unflatten(0, (batch_size, -1)) for states in (query, *key_value))
        if self.attention_weights is not None:
            scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
            scores = scores.masked_fill(~self._attention_mask[:, None, None], -torch.inf)
            self.attention_weights.append(scores.softmax(-1))
        output = compute_batched_attention(query, key, value, AttentionMaskSpec(), dropout, self._attention_mask)
        return output.flatten(0, 1)
