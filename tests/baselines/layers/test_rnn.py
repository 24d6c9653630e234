"""The recurrent layers, compared with torch's modules."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lexkiln.baselines.config import RnnConfig
from lexkiln.baselines.layers.rnn import BidirectionalRnn, RnnLayer
from support.toys import init_random_weights


@pytest.mark.parametrize(("cell", "reference_class"), [("rnn", nn.RNN), ("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_bidirectional_rnn_matches_torch_on_packed_sequences(cell, reference_class):
    model = init_random_weights(BidirectionalRnn(RnnConfig(cell=cell, layers=2, hidden=6), input_size=5))
    reference = reference_class(input_size=5, hidden_size=6, num_layers=2, batch_first=True, bidirectional=True)
    layers = [layer for directions in zip(model.forwards, model.backwards, strict=True) for layer in directions]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    for parameter, reference_parameter in zip(parameters, reference.parameters(), strict=True):
        reference_parameter.data.copy_(parameter)
    inputs = torch.randn(3, 7, 5)
    lengths = torch.tensor([7, 1, 4])
    attention_mask = torch.arange(7) < lengths[:, None]
    packed_outputs, _ = reference(pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False))
    expected, _ = pad_packed_sequence(packed_outputs, batch_first=True)
    torch.testing.assert_close(model(inputs, attention_mask)[attention_mask], expected[attention_mask])


@pytest.fixture
def lstm_layer():
    return init_random_weights(RnnLayer("lstm", input_size=3, hidden_size=4)).train()


def test_bptt_does_not_change_outputs(lstm_layer):
    inputs = torch.randn(1, 6, 3)
    torch.testing.assert_close(lstm_layer(inputs, bptt=4)[0], lstm_layer(inputs)[0])


def test_bptt_stops_gradient_at_chunk_boundary(lstm_layer):
    inputs = torch.randn(1, 6, 3, requires_grad=True)
    outputs, _ = lstm_layer(inputs, bptt=4)
    (grad_inputs,) = torch.autograd.grad(outputs[0, -1].sum(), inputs)
    assert grad_inputs[0].any(1).tolist() == [False] * 4 + [True] * 2
