"""WaveNet (van den Oord et al., 2016): gated, dilated causal convolutions that predict the next mu-law code.

A causal convolution of kernel size 2 reads positions t - dilation and t, so it is implemented as a linear layer over
their concatenation. The same function then serves training, on entire sequences, and generation, on one position.
"""

from collections import deque
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.baselines.layers.rnn import create_linear_layer
from lexkiln.baselines.speech.config import AudioFeatureConfig, WaveNetModelConfig
from lexkiln.baselines.speech.features.quantization import MU_LAW_LEVELS
from lexkiln.baselines.training import BaselineModel
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterSpec, create_meta_parameter
from lexkiln.distributed.tensor_parallel_layers import ReplicatedEmbedding

SILENCE_CODE = MU_LAW_LEVELS // 2
_MEL_CENTER_DB = -30
_MEL_SCALE_DB = 20
_EMBEDDING_INIT_SCALE = 4
_CONDITION_INIT_STD = 0.1

# Maps (delayed_states, hidden_states, conditioning) to the next layer's input and the gated activations.
_LayerFunction = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class WaveNetMetadata(FrozenModel):
    """What is stored with the weights of a WaveNet."""

    model: WaveNetModelConfig
    framing: AudioFeatureConfig
    names: list[str]  # The speakers or labels, indexed by condition id.


class _ResidualLayer(nn.Module):
    """One gated convolution. The last layer has no residual projection, because only its skip output is used."""

    def __init__(self, hidden_size: int, is_last: bool) -> None:
        super().__init__()
        self.convolution = create_linear_layer(2 * hidden_size, 2 * hidden_size, bias=False)
        self.residual = None if is_last else create_linear_layer(hidden_size, hidden_size)

    def bind_weights(self, dtype: torch.dtype) -> _LayerFunction:
        """Return the layer as a function. For one sample, `nn.Module` calls would cost as much as the arithmetic."""
        convolution_weight, *residual_parameters = (parameter.to(dtype) for parameter in self.parameters())

        def apply_layer(delayed_states: Tensor, hidden_states: Tensor, conditioning: Tensor) -> tuple[Tensor, Tensor]:
            convolved = F.linear(torch.cat([delayed_states, hidden_states], -1), convolution_weight)
            signal, gate = convolved.add_(conditioning).chunk(2, -1)
            activations = signal.tanh() * gate.sigmoid()
            if residual_parameters:
                hidden_states = F.linear(activations, *residual_parameters).add_(hidden_states)
            return hidden_states, activations

        return apply_layer


class WaveNet(BaselineModel):
    """Predicts each sample from the previous ones. Samples are grouped by frame: [batch_size, frame_count, hop_length].

    `conditioning_inputs` are mel frames in dB, [batch_size, frame_count, mels], or condition ids, [batch_size, 1].
    """

    def __init__(self, metadata: WaveNetMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, "wavenet", tp_group, dtype)
        config = metadata.model
        self.dilations = config.dilations
        layer_count = len(self.dilations)
        conditioning_size = 2 * config.hidden * layer_count
        embedding_spec = ParameterSpec(
            (MU_LAW_LEVELS, config.hidden),
            "embedding",
            mean=lambda: _EMBEDDING_INIT_SCALE * _build_cosine_basis(config.hidden),
        )
        self.levels = ReplicatedEmbedding(embedding_spec, tp_group)
        self.layers = nn.ModuleList(
            _ResidualLayer(config.hidden, is_last=index == layer_count - 1) for index in range(layer_count)
        )
        if config.condition == "mel":
            self.frames = create_linear_layer(metadata.framing.mels, config.skip)
            self.conditioner = create_linear_layer(config.skip, conditioning_size)
        else:
            names_spec = ParameterSpec((len(metadata.names), conditioning_size), "embedding", std=_CONDITION_INIT_STD)
            self.names = ReplicatedEmbedding(names_spec, tp_group)
        # One projection of all layers' concatenated activations equals the sum of a skip projection per layer.
        self.skip = create_linear_layer(config.hidden * layer_count, config.skip)
        self.hidden = create_linear_layer(config.skip, config.skip)
        head_spec = ParameterSpec((MU_LAW_LEVELS, config.skip), "head", mean=lambda: _build_cosine_basis(config.skip))
        self.head = create_meta_parameter(head_spec, tp_group)

    def compute_conditioning(self, conditioning_inputs: Tensor) -> list[Tensor]:
        """Return each layer's conditioning, of shape [batch_size, frame_count or 1, 1, 2 * hidden_size]."""
        if conditioning_inputs.is_floating_point():
            normalized_mels = (conditioning_inputs - _MEL_CENTER_DB) / _MEL_SCALE_DB
            conditioning = self.conditioner(self.frames(normalized_mels.to(self.compute_dtype)).relu())
        else:
            conditioning = self.names(conditioning_inputs).to(self.compute_dtype)
        return list(conditioning[:, :, None].chunk(len(self.layers), 3))

    def _bind_layers(self) -> list[_LayerFunction]:
        return [layer.bind_weights(self.compute_dtype) for layer in self.layers if isinstance(layer, _ResidualLayer)]

    def _apply_output_layers(self, layer_activations: list[Tensor]) -> Tensor:
        hidden_states = self.hidden(self.skip(torch.cat(layer_activations, -1)).relu()).relu()
        return F.linear(hidden_states, self.head.to(hidden_states.dtype)).float()

    def compute_logits(self, codes: Tensor, layer_conditioning: list[Tensor]) -> Tensor:
        """Return the logits, [*codes.shape, 256], of each of `codes` given the codes before it."""
        previous_codes = F.pad(codes.flatten(1), (1, -1), value=SILENCE_CODE).view_as(codes)
        hidden_states = self.levels(previous_codes).to(self.compute_dtype)
        layer_activations = []
        for layer, dilation, conditioning in zip(self._bind_layers(), self.dilations, layer_conditioning, strict=True):
            delay = min(dilation, codes[0].numel())
            delayed_states = F.pad(hidden_states.flatten(1, 2), (0, 0, delay, 0))[:, :-delay].view_as(hidden_states)
            hidden_states, activations = layer(delayed_states, hidden_states, conditioning)
            layer_activations.append(activations)
        return self._apply_output_layers(layer_activations)

    def forward(self, codes: Tensor, conditioning_inputs: Tensor, loss_mask: Tensor) -> dict[str, Tensor]:
        """Return the cross-entropy, summed over the frames that `loss_mask`, [batch_size, frame_count], selects."""
        logits = self.compute_logits(codes, self.compute_conditioning(conditioning_inputs))
        losses = F.cross_entropy(logits.flatten(0, 2), codes.flatten(), reduction="none")
        return {"loss": (losses.view_as(codes).sum(2) * loss_mask).sum()}

    @torch.inference_mode()
    def generate(self, conditioning_inputs: Tensor, uniforms: Tensor, temperature: float = 1.0) -> Tensor:
        """Sample one code for each random number in `uniforms`, of shape [batch_size, sample_count].

        Each layer queues its last `dilation` inputs, so a step computes one position instead of a receptive field.
        """
        hop_length = self.metadata.framing.hop_length
        layer_conditioning = self.compute_conditioning(conditioning_inputs)
        layers = self._bind_layers()
        codes = [torch.full((len(uniforms),), SILENCE_CODE, device=uniforms.device)]
        zeros = torch.zeros_like(self.levels(codes[0]))
        queues = [deque([zeros] * dilation) for dilation in self.dilations]
        for position, step_uniforms in enumerate(uniforms.T):
            if position % hop_length == 0:
                frame_index = min(position // hop_length, layer_conditioning[0].shape[1] - 1)
                frame_conditioning = [conditioning[:, frame_index, 0] for conditioning in layer_conditioning]
            hidden_states = self.levels(codes[-1])
            layer_activations = []
            for layer, queue, conditioning in zip(layers, queues, frame_conditioning, strict=True):
                queue.append(hidden_states)
                hidden_states, activations = layer(queue.popleft(), hidden_states, conditioning)
                layer_activations.append(activations)
            codes.append(sample_codes(self._apply_output_layers(layer_activations) / temperature, step_uniforms))
        return torch.stack(codes[1:], 1)


def sample_codes(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Sample from `logits`, [batch_size, 256], by inverting their CDF at `uniforms`, [batch_size]."""
    return (logits.softmax(1).cumsum(1)[:, :-1] < uniforms[:, None]).sum(1)


def _build_cosine_basis(size: int) -> Tensor:
    """Return [256, `size`] cosines over the mu-law levels, so that adjacent levels have similar initial weights."""
    frequencies = torch.arange(1.0, size + 1)
    angles = torch.pi * (torch.arange(MU_LAW_LEVELS)[:, None] + 0.5) / MU_LAW_LEVELS * frequencies
    return torch.cos(angles) / (1 + frequencies)
