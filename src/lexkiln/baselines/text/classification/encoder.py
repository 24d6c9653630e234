"""The RNN text encoder that the classifier and the tagger share, with its input processing and its training task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.baselines.artifacts import NamedArrays, load_baseline_model, require_finished_run
from lexkiln.baselines.batching import LengthBucketedTask, pad_sequences
from lexkiln.baselines.layers.char_cnn import CharCnn, build_char_cnn_inputs, encode_word_bytes
from lexkiln.baselines.layers.rnn import BidirectionalRnn, UnidirectionalRnn
from lexkiln.baselines.text.config import RnnEncoderConfig, RnnEncoderJobConfig
from lexkiln.baselines.text.corpus import UNK_ID, WordSequence, WordVocabulary
from lexkiln.baselines.text.language_modeling.elmo import Elmo, ElmoMetadata, build_elmo_inputs
from lexkiln.baselines.training import restore_baseline_model
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import ParameterSpec, create_meta_parameter
from lexkiln.distributed.tensor_parallel_layers import ReplicatedEmbedding
from lexkiln.nn.dropout import apply_dropout
from lexkiln.training.task import Batch

_ELMO_WEIGHT_PREFIX = "elmo."


class RnnEncoderMetadata(FrozenModel):
    """What is stored with the weights of an `RnnTextEncoder`."""

    model: RnnEncoderConfig
    vocabulary: list[str]
    elmo_notes: ElmoMetadata | None = None


class RnnInputProcessor:
    """Converts sentences to the inputs of an `RnnTextEncoder`. It owns the frozen ELMo model, if there is one."""

    def __init__(self, metadata: RnnEncoderMetadata, weights: NamedArrays) -> None:
        self.metadata = metadata
        self.frozen_weights = {name: array for name, array in weights.items() if name.startswith(_ELMO_WEIGHT_PREFIX)}
        self._vocabulary = WordVocabulary(metadata.vocabulary)
        self._elmo: Elmo | None = None
        if metadata.elmo_notes:
            elmo_weights = {
                name.removeprefix(_ELMO_WEIGHT_PREFIX): array for name, array in self.frozen_weights.items()
            }
            self._elmo = restore_baseline_model(Elmo, metadata.elmo_notes, elmo_weights, torch.device("cpu"))

    @classmethod
    def from_sentences(cls, sentences: Sequence[WordSequence], config: RnnEncoderJobConfig) -> Self:
        """Build the vocabulary from the training `sentences`, and load the run `model.elmo` if it is set."""
        lookup_sentences = (_normalize_for_lookup(words, config.model) for words in sentences)
        vocabulary = WordVocabulary.from_sentences(lookup_sentences, config.vocabulary)
        elmo_metadata, weights = _load_elmo(config.model.elmo) if config.model.elmo else (None, {})
        metadata = RnnEncoderMetadata(model=config.model, vocabulary=vocabulary.words, elmo_notes=elmo_metadata)
        return cls(metadata, weights)

    def encode_sentences(self, sentences: Sequence[WordSequence]) -> dict[str, Any]:
        """Return the padded CPU tensors of `sentences`, which `prepare_inputs` completes on the device."""
        config = self.metadata.model
        input_ids, attention_mask = pad_sequences(
            [self._vocabulary.convert_words_to_ids(_normalize_for_lookup(words, config)) for words in sentences]
        )
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if config.characters:
            word_bytes, _ = pad_sequences([encode_word_bytes(words) for words in sentences])
            inputs["char_cnn_inputs"] = build_char_cnn_inputs(word_bytes)
        if self.metadata.elmo_notes:
            inputs["elmo_inputs"] = build_elmo_inputs(sentences, self.metadata.elmo_notes)
        return inputs

    def prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return `inputs`, which are on the device, with ELMo's inputs replaced by its representations."""
        if self._elmo is None:
            return inputs
        inputs = dict(inputs)
        elmo = self._elmo.to(inputs["input_ids"].device)
        inputs["elmo_representations"] = elmo.compute_representations(**inputs.pop("elmo_inputs"))
        return inputs


def _normalize_for_lookup(words: WordSequence, config: RnnEncoderConfig) -> WordSequence:
    """Lowercase `words` if the model has a character CNN, because that already encodes the letter case."""
    return [word.lower() for word in words] if config.characters else words


def _load_elmo(run_path: str) -> tuple[ElmoMetadata, NamedArrays]:
    metadata, weights = load_baseline_model(require_finished_run("model.elmo", run_path, "elmo"))
    return ElmoMetadata(**metadata), {_ELMO_WEIGHT_PREFIX + name: array for name, array in weights.items()}


class RnnTextEncoder(nn.Module):
    """An RNN over the concatenation of word embeddings and, optionally, character CNN and ELMo features."""

    def __init__(self, metadata: RnnEncoderMetadata, dtype: torch.dtype) -> None:
        super().__init__()
        config = metadata.model
        self.config = config
        self.dtype = dtype
        self.output_size = 2 * config.hidden if config.bidirectional else config.hidden
        embedding_spec = ParameterSpec((len(metadata.vocabulary), config.hidden), "embedding", std=0.1)
        self.words = ReplicatedEmbedding(embedding_spec, SINGLE_RANK_GROUP)
        input_size = config.hidden
        if config.characters:
            self.cnn = CharCnn(config.hidden)
            input_size += config.hidden
        if metadata.elmo_notes:
            elmo_config = metadata.elmo_notes.model
            # ELMo's scalar mix has a logit for each layer and one overall scale.
            self.mix = create_meta_parameter(ParameterSpec((elmo_config.layers + 1,), "vector"), SINGLE_RANK_GROUP)
            self.mix_scale = create_meta_parameter(ParameterSpec((1,), "vector", mean=1.0), SINGLE_RANK_GROUP)
            input_size += 2 * elmo_config.hidden
        rnn_class = BidirectionalRnn if config.bidirectional else UnidirectionalRnn
        self.rnn = rnn_class(config, input_size)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        char_cnn_inputs: dict[str, Tensor] | None = None,
        elmo_representations: Tensor | None = None,
    ) -> Tensor:
        """Encode `input_ids` [batch_size, length] to hidden states [batch_size, length, output_size].

        `attention_mask` is True at non-padding positions.
        """
        config = self.config
        if self.training and config.word_dropout:
            is_dropped = torch.rand(input_ids.shape, device=input_ids.device) < config.word_dropout
            input_ids = input_ids.masked_fill(is_dropped, UNK_ID)
        features = [self.words(input_ids)]
        if char_cnn_inputs is not None:
            features.append(self.cnn(**char_cnn_inputs, dtype=self.dtype))
        if elmo_representations is not None:
            features.append(self._combine_elmo_layers(elmo_representations))
        embeddings = torch.cat([feature.to(self.dtype) for feature in features], 2)
        if config.bidirectional:
            hidden_states = self.rnn(embeddings, attention_mask, config.bptt)
        else:
            layer_outputs, _ = self.rnn(embeddings, None, config.bptt)
            hidden_states = layer_outputs[-1]
        return apply_dropout(hidden_states, config.dropout, self.training)

    def _combine_elmo_layers(self, representations: Tensor) -> Tensor:
        """Return the learned weighted sum over the first dimension of [layer_count, batch_size, length, size]."""
        layer_weights = self.mix_scale.float() * self.mix.float().softmax(0)
        # The layers differ in magnitude, so each is normalized first.
        return torch.tensordot(layer_weights, F.layer_norm(representations, representations.shape[-1:]), 1)


@dataclass(frozen=True, slots=True)
class WordLevelExample:
    """One tokenized sentence or a pair, with its targets. Its length is that of the longer sentence."""

    sentences: Sequence[WordSequence]
    targets: np.ndarray | None = None

    def __len__(self) -> int:
        return max(map(len, self.sentences))


class RnnEncoderTask(LengthBucketedTask[WordLevelExample]):
    """The training task of the classifier and the tagger. The two sentences of a pair are consecutive batch rows."""

    def __init__(
        self,
        train_examples: Sequence[WordLevelExample],
        dev_examples: Sequence[WordLevelExample],
        processor: RnnInputProcessor,
        config: RnnEncoderJobConfig,
    ) -> None:
        super().__init__(train_examples, dev_examples, len, self._collate_examples, config.train)
        self._processor = processor

    def _collate_examples(self, examples: list[WordLevelExample]) -> Batch:
        inputs = self._processor.encode_sentences([words for example in examples for words in example.sentences])
        targets = [example.targets for example in examples if example.targets is not None]
        labels = torch.from_numpy(np.concatenate(targets))
        return Batch(inputs | {"labels": labels}, {"loss": len(labels), "tokens": int(inputs["attention_mask"].sum())})

    def prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._processor.prepare_inputs(inputs)
