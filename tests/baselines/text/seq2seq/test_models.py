"""The encoder-decoder models and beam search, compared with torch's Transformer and with exhaustive search."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from lexkiln.baselines.batching import pad_sequences
from lexkiln.baselines.text.config import BeamSearchConfig, RnnDecoderConfig, Seq2SeqTransformerConfig
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, SPECIAL_TOKENS
from lexkiln.baselines.text.seq2seq.base import build_seq2seq_batch
from lexkiln.baselines.text.seq2seq.rnn import RnnSeq2Seq, RnnSeq2SeqMetadata
from lexkiln.baselines.text.seq2seq.transformer import Seq2SeqTransformer, Seq2SeqTransformerMetadata
from lexkiln.baselines.text.seq2seq.translation_vocabulary import TranslationVocabulary
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import get_named_parameters
from support.toys import init_random_weights

HIDDEN_SIZE = 16
VOCABULARY = TranslationVocabulary(words=WordTokenizerConfig(), vocabulary=[*SPECIAL_TOKENS, *"abc"])
WORD_IDS = [3, 4, 5]
SOURCES = [[3, 4, 5, 3, EOS_ID], [5, EOS_ID], [4, 4, EOS_ID]]
MAX_LENGTHS = [3, 2, 3]
ARCHITECTURES = ["none", "additive", "dot", "transformer"]


def create_model(architecture):
    """Return a Transformer, or an RNN with the attention `architecture`, with random weights."""
    if architecture == "transformer":
        config = Seq2SeqTransformerConfig(hidden=HIDDEN_SIZE)
        metadata = Seq2SeqTransformerMetadata(model=config, source=VOCABULARY, target=VOCABULARY)
        return init_random_weights(Seq2SeqTransformer(metadata, SINGLE_RANK_GROUP, torch.float32))
    config = RnnDecoderConfig(hidden=HIDDEN_SIZE, layers=2, attention=architecture)
    metadata = RnnSeq2SeqMetadata(model=config, source=VOCABULARY, target=VOCABULARY)
    return init_random_weights(RnnSeq2Seq(metadata, SINGLE_RANK_GROUP, torch.float32))


def convert_block_to_torch_state_dict(block):
    """Return the weights of `block` under the names of torch's encoder or decoder layer."""
    native_names_by_prefix = {
        "self_attn.in_proj_": ["query", "key", "value"],
        "self_attn.out_proj.": ["output"],
        "linear1.": ["up"],
        "linear2.": ["down"],
        "norm1.": ["attention_norm"],
    }
    if block.config.cross_attention:
        native_names_by_prefix |= {
            "multihead_attn.in_proj_": ["cross_query", "cross_key", "cross_value"],
            "multihead_attn.out_proj.": ["cross_output"],
            "norm2.": ["cross_norm"],
            "norm3.": ["mlp_norm"],
        }
    else:
        native_names_by_prefix["norm2."] = ["mlp_norm"]
    weights = get_named_parameters(block)
    return {
        prefix + suffix: torch.cat([weights[f"{name}.{suffix}"] for name in native_names])
        for prefix, native_names in native_names_by_prefix.items()
        for suffix in ("weight", "bias")
    }


def test_transformer_matches_torch():
    model = create_model("transformer")
    reference = nn.Transformer(
        HIDDEN_SIZE, 4, num_encoder_layers=2, num_decoder_layers=2, dim_feedforward=64, dropout=0.0, batch_first=True
    )
    for stack, reference_stack in [(model.encoder, reference.encoder), (model.decoder, reference.decoder)]:
        reference_stack.norm = None
        for block, reference_layer in zip(stack.blocks, reference_stack.layers, strict=True):
            reference_layer.load_state_dict(convert_block_to_torch_state_dict(block))
    source, attention_mask = pad_sequences(SOURCES)
    decoder_input_ids = torch.randint(6, (3, 4))
    dimensions = np.arange(HIDDEN_SIZE)
    angles = np.arange(5)[:, None] / 10_000 ** (dimensions // 2 * 2 / HIDDEN_SIZE)
    position_embeddings = torch.tensor(np.where(dimensions % 2, np.cos(angles), np.sin(angles))).float()
    expected = reference(
        HIDDEN_SIZE**0.5 * model.source_words.weight[source] + position_embeddings,
        HIDDEN_SIZE**0.5 * model.target_words.weight[decoder_input_ids] + position_embeddings[:4],
        tgt_mask=torch.ones(4, 4, dtype=torch.bool).triu(1),
        src_key_padding_mask=~attention_mask,
        memory_key_padding_mask=~attention_mask,
    )
    actual = model.decode(decoder_input_ids, model.encode(source, attention_mask))
    torch.testing.assert_close(actual, expected.flatten(0, 1))


def search_exhaustively(model, source_ids, max_length, length_penalty):
    """Return the best of all outputs of at most `max_length` words, and its log probability."""
    log_probs = {}
    for length in range(max_length + 1):
        for target_ids in itertools.product(WORD_IDS, repeat=length):
            batch = build_seq2seq_batch(*pad_sequences([source_ids]), [target_ids])
            log_probs[target_ids] = -model(**batch.inputs)["loss"].item()
    best_ids = max(log_probs, key=lambda token_ids: log_probs[token_ids] / ((6 + len(token_ids)) / 6) ** length_penalty)
    return list(best_ids), log_probs[best_ids]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("length_penalty", [0, 8])
@torch.no_grad()
def test_wide_beam_search_matches_exhaustive_search(architecture, length_penalty):
    model = create_model(architecture)
    config = BeamSearchConfig(width=40, length_penalty=length_penalty)
    hypotheses = model.generate(*pad_sequences(SOURCES), torch.tensor(MAX_LENGTHS), config)
    for source_ids, max_length, hypothesis in zip(SOURCES, MAX_LENGTHS, hypotheses, strict=True):
        expected_ids, expected_log_prob = search_exhaustively(model, source_ids, max_length, length_penalty)
        assert hypothesis.token_ids == expected_ids
        assert hypothesis.log_probability == pytest.approx(expected_log_prob, abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("length_penalty", [0, 8])
@torch.no_grad()
def test_narrow_beam_search_is_independent_of_batch(architecture, length_penalty):
    model = create_model(architecture)
    config = BeamSearchConfig(width=2, length_penalty=length_penalty)
    hypotheses = model.generate(*pad_sequences(SOURCES), torch.tensor(MAX_LENGTHS), config)
    for source_ids, max_length, hypothesis in zip(SOURCES, MAX_LENGTHS, hypotheses, strict=True):
        (expected,) = model.generate(*pad_sequences([source_ids]), torch.tensor([max_length]), config)
        assert hypothesis.token_ids == expected.token_ids


def test_rnn_decoder_uses_greedy_predictions_without_teacher_forcing():
    model = create_model("dot")
    source, attention_mask = pad_sequences(SOURCES[:1])
    state = model.init_decoder_state(source, attention_mask, beam_width=1)
    greedy_ids = [BOS_ID]
    for _ in range(3):
        greedy_ids.append(state.decode_step(torch.tensor(greedy_ids[-1:])).argmax().item())
    inputs = build_seq2seq_batch(source, attention_mask, [[5, 3, 4]]).inputs
    teacher_forced_loss = model(**inputs)["loss"].item()
    expected_loss = model(**inputs | {"decoder_input_ids": torch.tensor([greedy_ids])})["loss"].item()
    model.config = model.config.model_copy(update={"teacher_forcing": 0})
    assert model.train()(**inputs)["loss"].item() == pytest.approx(expected_loss)
    assert teacher_forced_loss != pytest.approx(expected_loss)
