"""An RNN decoder with optional additive or dot-product attention, and an RNN encoder-decoder for translation."""

from typing import Any

import torch
from torch import Tensor

from lexkiln.baselines.layers.adaptive_softmax import AdaptiveSoftmax
from lexkiln.baselines.layers.rnn import BidirectionalRnn, UnidirectionalRnn, create_linear_layer
from lexkiln.baselines.text.config import RnnDecoderConfig
from lexkiln.baselines.text.seq2seq.base import Seq2SeqModel
from lexkiln.baselines.text.seq2seq.translation_vocabulary import TranslationVocabulary
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterSpec
from lexkiln.distributed.tensor_parallel_layers import ReplicatedEmbedding, ReplicatedLinear
from lexkiln.nn.dropout import apply_dropout


class RnnSeq2SeqMetadata(FrozenModel):
    """What is stored with the weights of an `RnnSeq2Seq`."""

    model: RnnDecoderConfig
    source: TranslationVocabulary
    target: TranslationVocabulary


class AttentionRnnDecoder(Seq2SeqModel):
    """An RNN decoder that attends to the output of `encode`, which subclasses implement.

    Attention is applied to the RNN's outputs (Luong et al., 2015) and is not fed back into it, so that teacher forcing
    processes the whole target in one fused kernel.
    """

    def __init__(self, metadata: Any, memory_size: int, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.model.cell, tp_group, dtype)
        self.config: RnnDecoderConfig = metadata.model
        hidden_size = self.config.hidden
        self.vocabulary = AdaptiveSoftmax(len(metadata.target.vocabulary), hidden_size)
        self.rnn = UnidirectionalRnn(self.config, hidden_size)
        # `bridge` maps the encoder's summary to the initial state. `blend` combines an output with its context vector.
        self.bridge = create_linear_layer(memory_size, self.rnn.state_size)
        self.blend = create_linear_layer(hidden_size + memory_size, hidden_size)
        attention_size = hidden_size if self.config.attention == "dot" else hidden_size // 2
        if self.config.attention != "none":
            self.query = create_linear_layer(hidden_size, attention_size)
            self.key = create_linear_layer(memory_size, attention_size, bias=False)
        if self.config.attention == "additive":
            self.scorer = ReplicatedLinear(attention_size, 1, tp_group, attention_size**-0.5, bias=False)

    def encode(self, source: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the memory [batch_size, source_length, memory_size] and its summary [batch_size, memory_size]."""
        raise NotImplementedError

    def forward(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor, label_indices: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        state = self.init_decoder_state(source, attention_mask, beam_width=1)
        if self.training and self.config.teacher_forcing < 1:
            decoder_input_ids = self._sample_decoder_inputs(state, decoder_input_ids)
        hidden_states, _ = state.decode(decoder_input_ids)
        hidden_states = hidden_states.flatten(0, 1).index_select(0, label_indices)
        hidden_states = apply_dropout(hidden_states, self.config.dropout, self.training)
        return {"loss": self.vocabulary.compute_token_losses(hidden_states, labels).sum()}

    @torch.no_grad()
    def _sample_decoder_inputs(self, state: _RnnDecoderState, decoder_input_ids: Tensor) -> Tensor:
        """Replace each of `decoder_input_ids` with the greedy prediction, with probability 1 - `teacher_forcing`.

        No gradient flows through a prediction, so they are all computed in advance, and `state` is then restored.
        """
        initial_rnn_state = state.rnn_state
        columns = [decoder_input_ids[:, 0]]
        for reference_ids in decoder_input_ids.T[1:]:
            is_forced = torch.rand(len(reference_ids), device=reference_ids.device) < self.config.teacher_forcing
            predicted_ids = state.decode_step(columns[-1]).argmax(1)
            columns.append(torch.where(is_forced, reference_ids, predicted_ids))
        state.rnn_state = initial_rnn_state
        return torch.stack(columns, 1)

    def init_decoder_state(self, source: Tensor, attention_mask: Tensor, beam_width: int) -> _RnnDecoderState:
        memory, summary = self.encode(source, attention_mask)
        return _RnnDecoderState(self, memory, summary, attention_mask, beam_width)

    def compute_cross_attention_weights(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor
    ) -> Tensor:
        _, attention_weights = self.init_decoder_state(source, attention_mask, beam_width=1).decode(decoder_input_ids)
        return attention_weights


class _RnnDecoderState:
    """The `BeamDecoderState` of an `AttentionRnnDecoder`. The hypotheses of an input share one copy of its memory."""

    def __init__(
        self, model: AttentionRnnDecoder, memory: Tensor, summary: Tensor, attention_mask: Tensor, beam_width: int
    ) -> None:
        self._model = model
        self._attention_mask = attention_mask[:, None]
        self.rnn_state = model.bridge(summary).tanh().repeat_interleave(beam_width, 0)
        has_attention = model.config.attention != "none"
        self._values = memory if has_attention else summary[:, None]
        self._keys = model.key(memory) if has_attention else None

    def decode(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Advance the state over `input_ids` [batch_size * beam_width, length].

        Return the hidden states [batch_size, beam_width * length, hidden_size] and the attention weights
        [batch_size, beam_width * length, source_length].
        """
        model = self._model
        embeddings = model.vocabulary.embed_tokens(input_ids).to(model.compute_dtype)
        layer_outputs, self.rnn_state = model.rnn(embeddings, self.rnn_state)
        rnn_outputs = layer_outputs[-1].reshape(len(self._values), -1, model.config.hidden)
        attention_weights = self._compute_attention_weights(rnn_outputs)
        context_vectors = attention_weights @ self._values
        return model.blend(torch.cat([rnn_outputs, context_vectors], 2)).tanh(), attention_weights

    def _compute_attention_weights(self, rnn_outputs: Tensor) -> Tensor:
        model = self._model
        if self._keys is None:  # Without attention, the summary is the only value, and has weight 1.
            return torch.ones_like(rnn_outputs[:, :, :1])
        queries = model.query(rnn_outputs)
        if model.config.attention == "dot":
            scores = queries @ self._keys.mT * model.config.hidden**-0.5
        else:  # Additive attention (Bahdanau et al., 2015).
            scores = model.scorer((queries[:, :, None] + self._keys[:, None]).tanh())[..., 0]
        return scores.masked_fill(~self._attention_mask, -torch.inf).softmax(2)

    def decode_step(self, token_ids: Tensor) -> Tensor:
        hidden_states, _ = self.decode(token_ids[:, None])
        return self._model.vocabulary.compute_log_probs(hidden_states.flatten(0, 1))

    def reorder_cache(self, beam_indices: Tensor) -> None:
        self.rnn_state = self.rnn_state[beam_indices]


class RnnSeq2Seq(AttentionRnnDecoder):
    """An `AttentionRnnDecoder` with a bidirectional RNN encoder, each direction of which has half the hidden size."""

    def __init__(self, metadata: RnnSeq2SeqMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        hidden_size = metadata.model.hidden
        encoder_config = metadata.model.model_copy(update={"hidden": hidden_size // 2})
        super().__init__(metadata, 2 * encoder_config.hidden, tp_group, dtype)
        embedding_spec = ParameterSpec((len(metadata.source.vocabulary), hidden_size), "embedding", std=0.3)
        self.words = ReplicatedEmbedding(embedding_spec, tp_group)
        self.encoder = BidirectionalRnn(encoder_config, hidden_size)

    def encode(self, source: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's outputs, and the concatenated final outputs of its two directions as the summary."""
        memory = self.encoder(self.words(source).to(self.compute_dtype), attention_mask)
        forward_outputs, backward_outputs = memory.chunk(2, 2)
        batch_indices = torch.arange(len(source), device=source.device)
        last_positions = attention_mask.sum(1) - 1
        return memory, torch.cat([forward_outputs[batch_indices, last_positions], backward_outputs[:, 0]], 1)
