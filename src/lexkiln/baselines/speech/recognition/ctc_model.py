"""The acoustic model of `baseline ctc`, which maps mel frames to the log probabilities of the output units."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.baselines.layers.rnn import BidirectionalRnn, create_linear_layer
from lexkiln.baselines.speech.config import AudioFeatureConfig, CtcModelConfig
from lexkiln.baselines.speech.recognition.ctc_decoder import BLANK_ID
from lexkiln.baselines.training import BaselineModel
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.models.base import DEFAULT_INIT_STD, build_block_config
from lexkiln.models.config import BertConfig
from lexkiln.nn.dropout import apply_dropout
from lexkiln.nn.padded_attention import PaddedSequences
from lexkiln.nn.stack import TransformerStack

_TIME_MASK_WIDTH = 4
_BAND_MASK_WIDTH = 5


class CtcMetadata(FrozenModel):
    """What is stored with the weights of a CTC model."""

    model: CtcModelConfig
    framing: AudioFeatureConfig
    mean: list[float]  # The mean of each mel band, in decibels.
    spread: float  # One standard deviation for all bands, in decibels.
    units: list[str]  # Indexed by unit id.
    vocabulary: list[str]  # The language model's words.
    spellings: dict[str, list[tuple[int, ...]]]  # The unit id sequences of each word.


class CtcAcousticModel(BaselineModel):
    """Frame stacking, a bidirectional RNN or Transformer encoder, and a linear output layer."""

    def __init__(self, metadata: CtcMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, "ctc", tp_group, dtype)
        config = metadata.model
        self.config = config
        self.projection = create_linear_layer(config.stride * metadata.framing.mels, config.hidden)
        self.rnn = BidirectionalRnn(config, config.hidden) if config.encoder == "rnn" else None
        if self.rnn is None:
            bert_config = BertConfig(family="modernbert", **config.model_dump(include={"hidden", "heads", "dropout"}))
            block_config = build_block_config(bert_config, bert_config.local_rope_theta)
            self.stack = TransformerStack([block_config] * config.layers, tp_group)
        encoder_size = 2 * config.hidden if self.rnn else config.hidden
        self.head = ReplicatedLinear(encoder_size, len(metadata.units), tp_group, DEFAULT_INIT_STD)

    def compute_log_probs(self, mels: Tensor, attention_mask: Tensor) -> Tensor:
        """Return log probabilities of shape [batch_size, frame_count / stride, unit_count].

        `mels` has shape [batch_size, frame_count, mels], and `attention_mask`, which is False at padding,
        [batch_size, frame_count]. The stride must divide `frame_count`.
        """
        config = self.config
        features = (mels - mels.new_tensor(self.metadata.mean)) / self.metadata.spread
        if self.training:
            features = self._augment_features(features)
        stacked_frames = (features * attention_mask[:, :, None]).unflatten(1, (-1, config.stride)).flatten(2)
        hidden_states = self.projection(stacked_frames.to(self.compute_dtype))
        step_mask = attention_mask[:, :: config.stride]
        if self.rnn:
            hidden_states = self.rnn(hidden_states, step_mask)
        else:
            hidden_states = self.stack(hidden_states.flatten(0, 1), PaddedSequences(step_mask)).view_as(hidden_states)
        return self.head(apply_dropout(hidden_states, config.dropout, self.training)).float().log_softmax(2)

    def _augment_features(self, features: Tensor) -> Tensor:
        """Apply a random gain, and SpecAugment's time and band masks (Park et al., 2019), to normalized `features`."""
        config = self.config
        features = features + torch.randn_like(features[:, :1, :1]) * (config.gain_db / self.metadata.spread)
        features = features * _sample_keep_mask(features[:, :, 0], config.time_masking, _TIME_MASK_WIDTH)[:, :, None]
        return features * _sample_keep_mask(features[:, 0], config.band_masking, _BAND_MASK_WIDTH)[:, None]

    def forward(self, mels: Tensor, attention_mask: Tensor, labels: Tensor, label_lengths: Tensor) -> dict[str, Tensor]:
        """Return the CTC loss, summed over the batch. `labels` has shape [batch_size, max(label_lengths)]."""
        log_probs = self.compute_log_probs(mels, attention_mask).transpose(0, 1)
        input_lengths = attention_mask[:, :: self.config.stride].sum(1)
        return {"loss": F.ctc_loss(log_probs, labels, input_lengths, label_lengths, BLANK_ID, "sum")}


def _sample_keep_mask(template: Tensor, masked_fraction: float, span_width: int) -> Tensor:
    """Return ones shaped like `template`, with about `masked_fraction` of each row zeroed in spans of `span_width`."""
    batch_size, length = template.shape
    uniform_samples = torch.rand(batch_size, length + span_width - 1, device=template.device)
    is_span_start = uniform_samples < masked_fraction / span_width
    return 1 - F.max_pool1d(is_span_start.float(), span_width, 1)
