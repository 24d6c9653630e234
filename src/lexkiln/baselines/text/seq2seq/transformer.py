"""The encoder-decoder Transformer of Vaswani et al. (2017), built from the shared `TransformerBlock`."""

from dataclasses import replace

import torch
from torch import Tensor

from lexkiln.baselines.text.config import Seq2SeqTransformerConfig
from lexkiln.baselines.text.seq2seq.base import Seq2SeqModel
from lexkiln.baselines.text.seq2seq.translation_vocabulary import TranslationVocabulary
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import VocabParallelEmbedding
from lexkiln.nn.attention import AttentionBackend, AttentionMaskSpec
from lexkiln.nn.block import TransformerBlockConfig
from lexkiln.nn.dropout import apply_dropout
from lexkiln.nn.kv_cache import KVCache
from lexkiln.nn.lm_head import LMHead
from lexkiln.nn.loss import ShardedVocabulary, build_label_target
from lexkiln.nn.padded_attention import EncoderOutput, PaddedSequences
from lexkiln.nn.stack import TransformerStack

_SINUSOID_BASE = 10_000.0


class Seq2SeqTransformerMetadata(FrozenModel):
    """What is stored with the weights of a `Seq2SeqTransformer`."""

    model: Seq2SeqTransformerConfig
    source: TranslationVocabulary
    target: TranslationVocabulary


def compute_sinusoidal_embeddings(position_ids: Tensor, hidden_size: int) -> Tensor:
    """Return interleaved sines and cosines [len(position_ids), hidden_size], with wavelengths from 2π to 10,000·2π."""
    inv_freq = _SINUSOID_BASE ** -(torch.arange(0, hidden_size, 2, device=position_ids.device) / hidden_size)
    angles = position_ids[:, None] * inv_freq
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[:, :hidden_size]


class Seq2SeqTransformer(Seq2SeqModel):
    """A post-norm encoder and decoder with sinusoidal positions. The output layer is tied to the target embedding."""

    def __init__(self, metadata: Seq2SeqTransformerMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, "transformer", tp_group, dtype)
        config = metadata.model
        self.config = config
        init_std = config.hidden**-0.5
        encoder_block_config = TransformerBlockConfig(
            hidden_size=config.hidden,
            num_attention_heads=config.heads,
            num_key_value_heads=config.heads,
            head_dim=config.hidden // config.heads,
            intermediate_size=config.mlp,
            activation="relu",
            gated_mlp=False,
            use_bias=True,
            rms_norm=False,
            norm_eps=1e-5,
            post_norm=True,
            qk_norm=False,
            mask_spec=AttentionMaskSpec(),
            rope=None,
            dropout=config.dropout,
            attention_dropout=0.0,
            init_std=init_std,
            # Small residual branches let post-norm blocks train without a long warmup.
            output_init_std=init_std / 4,
        )
        decoder_block_config = replace(
            encoder_block_config, mask_spec=AttentionMaskSpec(is_causal=True), cross_attention=True
        )
        target_vocab_size = len(metadata.target.vocabulary)
        self.source_words = VocabParallelEmbedding(len(metadata.source.vocabulary), config.hidden, tp_group, init_std)
        self.target_words = VocabParallelEmbedding(target_vocab_size, config.hidden, tp_group, init_std)
        self.encoder = TransformerStack([encoder_block_config] * config.layers, tp_group)
        self.decoder = TransformerStack([decoder_block_config] * config.layers, tp_group)
        self.head = LMHead(self.target_words.weight, ShardedVocabulary(target_vocab_size, tp_group), bias=False)

    def _embed_tokens(self, embedding: VocabParallelEmbedding, input_ids: Tensor, backend: AttentionBackend) -> Tensor:
        """Return the sum of the token and position embeddings, of shape [local_token_count, hidden_size]."""
        hidden_size = self.config.hidden
        position_ids = self.tp_group.get_local_shard(backend.position_ids)
        token_embeddings = embedding(input_ids.flatten()) * hidden_size**0.5
        embeddings = token_embeddings + compute_sinusoidal_embeddings(position_ids, hidden_size)
        return apply_dropout(embeddings.to(self.compute_dtype), self.config.dropout, self.training)

    def encode(self, source: Tensor, attention_mask: Tensor, output_attentions: bool = False) -> EncoderOutput:
        """Encode `source`. If `output_attentions`, the result records the weights of each cross-attention over it."""
        backend = PaddedSequences(attention_mask)
        hidden_states = self.encoder(self._embed_tokens(self.source_words, source, backend), backend)
        return EncoderOutput(hidden_states, attention_mask, output_attentions)

    def decode(
        self, decoder_input_ids: Tensor, encoder_output: EncoderOutput, kv_cache: AttentionBackend | None = None
    ) -> Tensor:
        """Return the decoder's hidden states, of shape [decoder_input_ids.numel(), hidden_size].

        With `kv_cache`, `decoder_input_ids` has one new token per hypothesis.
        """
        # No padding mask is needed, because causal attention never reaches the padding on the right.
        backend = kv_cache or PaddedSequences(torch.ones_like(decoder_input_ids, dtype=torch.bool))
        embeddings = self._embed_tokens(self.target_words, decoder_input_ids, backend)
        return self.decoder(embeddings, backend, encoder_output=encoder_output)

    def forward(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor, label_indices: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        encoder_output = self.encode(source, attention_mask)
        hidden_states = self.decode(decoder_input_ids, encoder_output).index_select(0, label_indices)
        label_smoothing = self.config.label_smoothing if self.training else 0.0
        return {"loss": self.head(hidden_states, build_label_target(labels, self.head.vocabulary, label_smoothing))}

    def init_decoder_state(self, source: Tensor, attention_mask: Tensor, beam_width: int) -> _TransformerDecoderState:
        return _TransformerDecoderState(self, self.encode(source, attention_mask), len(source) * beam_width)

    def compute_cross_attention_weights(
        self, source: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor
    ) -> Tensor:
        """Return the cross-attention weights, averaged over all layers and heads."""
        encoder_output = self.encode(source, attention_mask, output_attentions=True)
        self.decode(decoder_input_ids, encoder_output)
        return torch.stack(encoder_output.attention_weights or []).mean((0, 2))


class _TransformerDecoderState:
    """The `BeamDecoderState` of a `Seq2SeqTransformer`."""

    def __init__(self, model: Seq2SeqTransformer, encoder_output: EncoderOutput, hypothesis_count: int) -> None:
        self._model = model
        self._encoder_output = encoder_output
        self._kv_cache = KVCache(capacity=1, batch_size=hypothesis_count)

    def decode_step(self, token_ids: Tensor) -> Tensor:
        self._kv_cache.extend(token_ids)
        hidden_states = self._model.decode(token_ids, self._encoder_output, self._kv_cache)
        return self._model.head(hidden_states).log_softmax(1)

    def reorder_cache(self, beam_indices: Tensor) -> None:
        self._kv_cache.reorder_cache(beam_indices)
