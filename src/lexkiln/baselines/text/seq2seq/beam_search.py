"""Batched beam search over any decoder that implements `BeamDecoderState`."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lexkiln.baselines.text.config import BeamSearchConfig
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, UNK_ID


class BeamDecoderState(Protocol):
    """A decoder's cache for `batch_size * beam_width` hypotheses. Those of one input are consecutive."""

    def decode_step(self, token_ids: Tensor) -> Tensor:
        """Append one token to each hypothesis, and return the next log probabilities [hypothesis_count, vocab_size]."""

    def reorder_cache(self, beam_indices: Tensor) -> None:
        """Replace hypothesis `i` with a copy of hypothesis `beam_indices[i]`, which belongs to the same input."""


class Hypothesis(NamedTuple):
    """A generated sentence. `token_ids` excludes BOS and EOS, and `log_probability` has no length penalty."""

    token_ids: list[int]
    log_probability: float


def run_beam_search(state: BeamDecoderState, max_lengths: Tensor, config: BeamSearchConfig) -> list[Hypothesis]:
    """Return the best hypothesis for each input, with at most `max_lengths` [batch_size] words.

    A finished hypothesis stays in the beam until others outscore it. The inputs do not affect each other.
    """
    batch_size = len(max_lengths)
    beam_width = config.width
    device = max_lengths.device
    sequences = torch.full((batch_size * beam_width, 1), BOS_ID, device=device)
    # The hypotheses of an input start out identical, so only the first one is active.
    scores = torch.full((batch_size * beam_width,), -torch.inf, device=device)
    scores[::beam_width] = 0
    lengths = torch.zeros_like(scores)
    max_lengths = max_lengths.repeat_interleave(beam_width)
    beam_offsets = beam_width * torch.arange(batch_size, device=device)[:, None]
    while True:
        is_finished = (sequences[:, -1] == EOS_ID) | scores.isinf()
        if is_finished.all():
            break
        log_probs = state.decode_step(sequences[:, -1])
        _mask_invalid_tokens(log_probs, is_finished, is_at_max_length=lengths >= max_lengths)
        lengths = lengths + ~is_finished

        candidates_per_beam = min(beam_width, log_probs.shape[1])
        candidate_log_probs, candidate_ids = log_probs.topk(candidates_per_beam)
        candidate_scores = scores[:, None] + candidate_log_probs
        penalized_scores = candidate_scores / _compute_length_penalty(lengths[:, None], config.length_penalty)
        top_indices = penalized_scores.view(batch_size, -1).topk(beam_width).indices
        candidate_indices = (top_indices + beam_offsets * candidates_per_beam).flatten()

        beam_indices = candidate_indices // candidates_per_beam
        scores = candidate_scores.flatten()[candidate_indices]
        lengths = lengths[beam_indices]
        sequences = torch.cat([sequences[beam_indices], candidate_ids.flatten()[candidate_indices, None]], 1)
        state.reorder_cache(beam_indices)
    return [
        Hypothesis(sequence[1 : sequence.index(EOS_ID)], score)
        for sequence, score in zip(sequences[::beam_width].tolist(), scores[::beam_width].tolist(), strict=True)
    ]


def _mask_invalid_tokens(log_probs: Tensor, is_finished: Tensor, is_at_max_length: Tensor) -> None:
    """Mask `log_probs` [hypothesis_count, vocab_size] in place.

    BOS and <unk> are never generated. A hypothesis at its maximum length can only continue with EOS, and a finished one
    repeats EOS at no cost.
    """
    eos_log_probs = log_probs[:, EOS_ID].masked_fill(is_finished, 0)
    log_probs[:, [BOS_ID, UNK_ID]] = -torch.inf
    log_probs[is_finished | is_at_max_length] = -torch.inf
    log_probs[:, EOS_ID] = eos_log_probs


def _compute_length_penalty(lengths: Tensor, exponent: float) -> Tensor:
    """Return the length normalization of Wu et al. (2016)."""
    return ((5 + lengths) / 6) ** exponent
