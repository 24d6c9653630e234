"""What the sequence-to-sequence models share: their interface, their batches, and the BLEU and chrF metrics."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lexkiln.baselines.batching import pad_sequences
from lexkiln.baselines.text.config import BeamSearchConfig
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, WordSequence
from lexkiln.baselines.text.seq2seq.beam_search import BeamDecoderState, Hypothesis, run_beam_search
from lexkiln.baselines.training import BaselineModel
from lexkiln.training.task import Batch


class Seq2SeqModel(BaselineModel):
    """Base class of the encoder-decoder models.

    In all methods, `source` has token ids [batch_size, source_length] or features [batch_size, source_length, size].
    `attention_mask` [batch_size, source_length] is True at its non-padding positions. `decoder_input_ids`
    [batch_size, target_length] is right-padded, and each of its rows starts with `BOS_ID`.
    """

    def forward(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor, label_indices: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return the summed loss of `labels`, the tokens that follow `decoder_input_ids.flatten()[label_indices]`."""
        raise NotImplementedError

    def init_decoder_state(self, source: Tensor, attention_mask: Tensor, beam_width: int) -> BeamDecoderState:
        """Encode `source`, and return the decoder state for `beam_width` empty hypotheses per input."""
        raise NotImplementedError

    def compute_cross_attention_weights(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor
    ) -> Tensor:
        """Return the decoder's attention over `source`, of shape [batch_size, target_length, source_length]."""
        raise NotImplementedError

    def generate(
        self, source: Tensor, attention_mask: Tensor, max_lengths: Tensor, beam_config: BeamSearchConfig
    ) -> list[Hypothesis]:
        """Return the best hypothesis of beam search for each input, with at most `max_lengths` [batch_size] words."""
        state = self.init_decoder_state(source.to(self.device), attention_mask.to(self.device), beam_config.width)
        return run_beam_search(state, max_lengths.to(self.device), beam_config)


def build_seq2seq_batch(
    source: Tensor, attention_mask: Tensor, targets: Sequence[Sequence[int]], pad_to_multiple_of: int = 1
) -> Batch:
    """Return the inputs of `Seq2SeqModel.forward`. `targets` has the word ids of each output, without BOS or EOS."""
    decoder_input_ids, decoder_mask = pad_sequences([[BOS_ID, *target] for target in targets], pad_to_multiple_of)
    labels = torch.tensor([token_id for target in targets for token_id in (*target, EOS_ID)])
    inputs = {
        "source": source,
        "attention_mask": attention_mask,
        "decoder_input_ids": decoder_input_ids,
        "label_indices": decoder_mask.flatten().nonzero()[:, 0],
        "labels": labels,
    }
    return Batch(inputs, {"loss": len(labels), "tokens": len(labels)})


def compute_bleu_and_chrf(
    hypotheses: Sequence[WordSequence], references: Sequence[Sequence[WordSequence]]
) -> dict[str, Any]:
    """Return corpus BLEU and chrF in percent, without retokenizing. Each hypothesis has one or more `references`."""
    import sacrebleu

    texts = [" ".join(words) for words in hypotheses]
    reference_streams = list(itertools.zip_longest(*(map(" ".join, alternatives) for alternatives in references)))
    metrics = {
        "bleu": sacrebleu.BLEU(tokenize="none", force=True).corpus_score(texts, reference_streams).score,
        "chrf": sacrebleu.CHRF().corpus_score(texts, reference_streams).score,
    }
    return {"examples": len(texts), "metrics": metrics}
