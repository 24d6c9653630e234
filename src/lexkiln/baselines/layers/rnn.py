"""Simple RNNs, LSTMs and GRUs on torch's fused kernels. Inputs are right-padded: [batch_size, length, input_size]."""

from typing import Any

import torch
from torch import Tensor, nn

from lexkiln.baselines.config import RnnConfig
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import ParameterSpec, create_meta_parameter
from lexkiln.distributed.tensor_parallel_layers import ColumnParallelLinear
from lexkiln.nn.dropout import apply_dropout

_GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}
_KERNELS: dict[str, Any] = {"rnn": torch.rnn_tanh, "gru": torch.gru, "lstm": torch.lstm}


class RnnLayer(nn.Module):
    """One unidirectional recurrent layer.

    Its state has shape [batch_size, state_size]. For an LSTM, that is the hidden state followed by the cell state.
    """

    def __init__(self, cell: str, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.cell = cell
        self.state_size = 2 * hidden_size if cell == "lstm" else hidden_size
        gate_size = _GATE_COUNTS[cell] * hidden_size
        input_weight_spec = ParameterSpec((gate_size, input_size), "matrix", std=(3 * input_size) ** -0.5)
        state_weight_spec = ParameterSpec((gate_size, hidden_size), "matrix", std=(3 * hidden_size) ** -0.5)
        # The second gate is an LSTM's forget gate and a GRU's update gate. A bias of 1 makes it retain the state at
        # initialization, so that gradients propagate over long distances.
        input_bias_spec = ParameterSpec(
            (gate_size,), "vector", mean=lambda: torch.arange(gate_size) // hidden_size == 1
        )
        # The kernels take the parameters in this order.
        self.input_weight = create_meta_parameter(input_weight_spec, SINGLE_RANK_GROUP)
        self.state_weight = create_meta_parameter(state_weight_spec, SINGLE_RANK_GROUP)
        self.input_bias = create_meta_parameter(input_bias_spec, SINGLE_RANK_GROUP)
        self.state_bias = create_meta_parameter(ParameterSpec((gate_size,), "vector"), SINGLE_RANK_GROUP)

    def forward(self, inputs: Tensor, state: Tensor | None = None, bptt: int = 0) -> tuple[Tensor, Tensor]:
        """Return the outputs [batch_size, length, hidden_size] and the state after the last position.

        `state` is the initial state, zero by default. If `bptt` is positive, the state is detached after every `bptt`
        positions, which truncates backpropagation.
        """
        weights = self._flatten_weights(inputs.dtype)
        state = inputs.new_zeros(len(inputs), self.state_size) if state is None else state.to(inputs.dtype)
        chunks = inputs.split(bptt, 1) if bptt else [inputs]
        outputs = []
        for index, chunk in enumerate(chunks):
            output, state = self._run_kernel(chunk, state if index == 0 else state.detach(), weights)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _flatten_weights(self, dtype: torch.dtype) -> list[Tensor]:
        """Return the parameters in `dtype` as views of one contiguous buffer, which cuDNN requires."""
        parameters = list(self.parameters())
        buffer = torch.cat([parameter.flatten() for parameter in parameters]).to(dtype)
        flat_views = buffer.split([parameter.numel() for parameter in parameters])
        return [view.view_as(parameter) for view, parameter in zip(flat_views, parameters, strict=True)]

    def _run_kernel(self, inputs: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        state = state[None]
        kernel_state = [half.contiguous() for half in state.chunk(2, 2)] if self.cell == "lstm" else state.contiguous()
        output, *final_states = _KERNELS[self.cell](
            inputs,
            kernel_state,
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=self.training,
            bidirectional=False,
            batch_first=True,
        )
        return output, torch.cat(final_states, 2)[0]


class UnidirectionalRnn(nn.Module):
    """A causal stack of recurrent layers, which can continue from a state. All layers but the first are residual."""

    def __init__(self, config: RnnConfig, input_size: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        input_sizes = [input_size] + [config.hidden] * (config.layers - 1)
        layers = [RnnLayer(config.cell, size, config.hidden) for size in input_sizes]
        self.layers = nn.ModuleList(layers)
        self.state_size = sum(layer.state_size for layer in layers)

    def forward(self, hidden_states: Tensor, state: Tensor | None = None, bptt: int = 0) -> tuple[list[Tensor], Tensor]:
        """Return each layer's output [batch_size, length, hidden_size] and the last state [batch_size, state_size]."""
        initial_states = [None] * len(self.layers) if state is None else state.chunk(len(self.layers), 1)
        layer_outputs = []
        final_states = []
        for index, (layer, initial_state) in enumerate(zip(self.layers, initial_states, strict=True)):
            output, final_state = layer(apply_dropout(hidden_states, self.dropout, self.training), initial_state, bptt)
            hidden_states = output if index == 0 else hidden_states + output
            layer_outputs.append(hidden_states)
            final_states.append(final_state)
        return layer_outputs, torch.cat(final_states, 1)


class BidirectionalRnn(nn.Module):
    """A stack of bidirectional layers, each of which takes both directions of the previous layer as its input."""

    def __init__(self, config: RnnConfig, input_size: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        input_sizes = [input_size] + [2 * config.hidden] * (config.layers - 1)
        self.forwards = nn.ModuleList(RnnLayer(config.cell, size, config.hidden) for size in input_sizes)
        self.backwards = nn.ModuleList(RnnLayer(config.cell, size, config.hidden) for size in input_sizes)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, bptt: int = 0) -> Tensor:
        """Return the last layer's outputs [batch_size, length, 2 * hidden_size], with the forward direction first."""
        for forward_layer, backward_layer in zip(self.forwards, self.backwards, strict=True):
            hidden_states = apply_dropout(hidden_states, self.dropout, self.training)
            reversed_output, _ = backward_layer(reverse_padded_sequences(hidden_states, attention_mask), None, bptt)
            backward_output = reverse_padded_sequences(reversed_output, attention_mask)
            forward_output, _ = forward_layer(hidden_states, None, bptt)
            hidden_states = torch.cat([forward_output, backward_output], 2)
        return hidden_states


def reverse_padded_sequences(sequences: Tensor, attention_mask: Tensor) -> Tensor:
    """Reverse each of `sequences` [batch_size, length, ...] and keep its padding on the right.

    `attention_mask` [batch_size, length] is True at non-padding positions. torch's `PackedSequence` is not used because
    it bypasses the fused oneDNN kernel.
    """
    batch_size, length = attention_mask.shape
    indices = (attention_mask.sum(1, keepdim=True) - 1 - torch.arange(length, device=sequences.device)) % length
    indices += length * torch.arange(batch_size, device=sequences.device)[:, None]
    return sequences.flatten(0, 1).index_select(0, indices.flatten()).view_as(sequences)


def create_linear_layer(in_features: int, out_features: int, bias: bool = True) -> ColumnParallelLinear:
    """Return an unsharded linear layer whose initialization preserves the variance of its input."""
    return ColumnParallelLinear(in_features, out_features, SINGLE_RANK_GROUP, in_features**-0.5, bias)
