"""`baseline elmo`: a forward and a backward language model over a shared character CNN (Peters et al., 2018)."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.baselines.artifacts import PredictionRows, load_baseline_model, score_baseline_splits
from lexkiln.baselines.batching import LengthBucketedTask, map_in_batches, pad_sequences
from lexkiln.baselines.config import NeuralPredictConfig, RnnConfig
from lexkiln.baselines.layers.adaptive_softmax import AdaptiveSoftmax
from lexkiln.baselines.layers.char_cnn import CharCnn, build_char_cnn_inputs, encode_word_bytes
from lexkiln.baselines.layers.rnn import UnidirectionalRnn, reverse_padded_sequences
from lexkiln.baselines.text.config import ElmoConfig
from lexkiln.baselines.text.corpus import (
    BOS_ID,
    EOS_ID,
    SPECIAL_TOKENS,
    WordSequence,
    WordVocabulary,
    read_input_lines,
    read_line_splits,
)
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.baselines.training import BaselineJob, BaselineModel, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.nn.dropout import apply_dropout
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch

_SENTENCE_TERMINATORS = set(".!?。")


class ElmoMetadata(FrozenModel):
    """What is stored with the weights of an `Elmo` model."""

    model: RnnConfig
    words: WordTokenizerConfig
    vocabulary: list[str]


class _PredictConfig(CorpusReadConfig, NeuralPredictConfig):
    pass


class Elmo(BaselineModel):
    """Two unidirectional RNNs that share a character CNN and a softmax. `build_elmo_inputs` builds their inputs."""

    def __init__(self, metadata: ElmoMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, "elmo", tp_group, dtype)
        config = metadata.model
        self.cnn = CharCnn(config.hidden)
        self.forwards = UnidirectionalRnn(config, config.hidden)
        self.backwards = UnidirectionalRnn(config, config.hidden)
        self.vocabulary = AdaptiveSoftmax(len(metadata.vocabulary), config.hidden)

    def _compute_layer_outputs(
        self, unique_word_bytes: Tensor, word_indices: Tensor, attention_mask: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the forward and the backward layer outputs [batch_size, length, hidden_size], each after the CNN's.

        The two directions are never combined between layers, because that would expose the word being predicted.
        """
        embeddings = self.cnn(unique_word_bytes, word_indices, self.compute_dtype)
        reversed_outputs, _ = self.backwards(reverse_padded_sequences(embeddings, attention_mask))
        backward_outputs = [reverse_padded_sequences(output, attention_mask) for output in reversed_outputs]
        forward_outputs, _ = self.forwards(embeddings)
        return [embeddings, *forward_outputs], [embeddings, *backward_outputs]

    def compute_representations(self, **inputs: Tensor) -> Tensor:
        """Return the representations of the words, of shape [layers + 1, batch_size, word_count, 2 * hidden_size]."""
        directions = [torch.stack(layer_outputs) for layer_outputs in self._compute_layer_outputs(**inputs)]
        return torch.cat(directions, 3)[:, :, 1:-1]

    def compute_token_losses(self, token_ids: Tensor, **inputs: Tensor) -> Tensor:
        """Return the losses [2, bigram_count] of all bigrams in `token_ids` [batch_size, length].

        Row 0 has the forward loss of each bigram's second token, and row 1 the backward loss of its first token.
        """
        bigram_mask = inputs["attention_mask"][:, 1:]
        forward_outputs, backward_outputs = self._compute_layer_outputs(**inputs)
        hidden_states = torch.cat([forward_outputs[-1][:, :-1][bigram_mask], backward_outputs[-1][:, 1:][bigram_mask]])
        hidden_states = apply_dropout(hidden_states, self.forwards.dropout, self.training)
        labels = torch.cat([token_ids[:, 1:][bigram_mask], token_ids[:, :-1][bigram_mask]])
        return self.vocabulary.compute_token_losses(hidden_states, labels).view(2, -1)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        """Return the sum of `compute_token_losses` over both directions."""
        return {"loss": self.compute_token_losses(**inputs).sum()}


def build_elmo_inputs(sentences: Sequence[WordSequence], metadata: ElmoMetadata) -> dict[str, Tensor]:
    """Return the padded bytes of `sentences`, each between <s> and </s>, and their attention mask.

    The words are normalized as they were when ELMo was trained, whichever tokenizer produced them.
    """
    sentence_bytes = [
        encode_word_bytes([SPECIAL_TOKENS[BOS_ID], *map(metadata.words.normalize, words), SPECIAL_TOKENS[EOS_ID]])
        for words in sentences
    ]
    word_bytes, attention_mask = pad_sequences(sentence_bytes)
    return build_char_cnn_inputs(word_bytes) | {"attention_mask": attention_mask}


def _split_sentences(lines: Sequence[str], config: ElmoConfig) -> list[WordSequence]:
    """Tokenize `lines`, and split them into sentences of at most `train.seq_len` words.

    ELMo is trained on single sentences because those are the inputs of the tasks that use it.
    """
    sentences: list[WordSequence] = []
    for words in map(config.words.tokenize, lines):
        start = 0
        for stop, word in enumerate(words, 1):
            if word in _SENTENCE_TERMINATORS or stop - start == config.train.seq_len or stop == len(words):
                sentences.append(words[start:stop])
                start = stop
    return sentences


def _score_sentences(
    model: Elmo, collate_fn: Callable[[list[WordSequence]], Batch], sentences: list[WordSequence]
) -> tuple[dict[str, Any], PredictionRows]:
    """Return each direction's perplexity on `sentences` and their geometric mean, and a row per sentence."""

    def sum_sentence_losses(batch: list[WordSequence]) -> list[list[float]]:
        losses = model.compute_token_losses(**model.move_inputs_to_device(collate_fn(batch).inputs)).cpu()
        losses_by_sentence = losses.split([len(words) + 1 for words in batch], 1)
        return [sentence_losses.sum(1).tolist() for sentence_losses in losses_by_sentence]

    loss_sums = np.array(map_in_batches(sentences, len, sum_sentence_losses, model.device))  # [len(sentences), 2]
    bigram_counts = [len(words) + 1 for words in sentences]
    forward, backward = np.exp(loss_sums.sum(0) / sum(bigram_counts)).tolist()
    metrics = {"perplexity": math.sqrt(forward * backward), "forward": forward, "backward": backward}
    perplexities = np.exp(loss_sums.mean(1) / bigram_counts).tolist()
    rows = [{"words": words, "perplexity": value} for words, value in zip(sentences, perplexities, strict=True)]
    return {"examples": len(sentences), "metrics": metrics}, rows


def plan(data: str | Path, run: RunDirectory, config: ElmoConfig) -> BaselineJob[Elmo]:
    """Return the job that trains ELMo on the sentences of the text in `data`."""
    drop_counts = Counter[str]()
    lines_by_split, overlap = read_line_splits(data, config, run, drop_counts)
    splits = {name: _split_sentences(lines, config) for name, lines in lines_by_split.items()}
    vocabulary = WordVocabulary.from_sentences(splits["train"], config.vocabulary)
    metadata = ElmoMetadata(model=config.model, words=config.words, vocabulary=vocabulary.words)

    def collate_sentences(sentences: list[WordSequence]) -> Batch:
        token_ids, attention_mask = pad_sequences([vocabulary.encode([words]) for words in sentences])
        bigram_count = int(attention_mask[:, 1:].sum())
        inputs = build_elmo_inputs(sentences, metadata) | {"token_ids": token_ids}
        return Batch(inputs, {"loss": 2 * bigram_count, "tokens": bigram_count})

    def score_model(model: Elmo) -> dict[str, Any]:
        result = score_baseline_splits(run, splits, lambda split: _score_sentences(model, collate_sentences, split))
        return result | {"dropped": dict(drop_counts)}

    task = LengthBucketedTask(splits["train"], splits["dev"], len, collate_sentences, config.train)
    return BaselineJob(
        config=config.resolve_train_steps(task.train_example_count),
        splits=splits,
        fingerprint=storage.compute_fingerprint(lines_by_split),
        model_class=Elmo,
        metadata=metadata,
        task=task,
        score_fn=score_model,
        overlap=overlap,
    )


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a contextual vector for each word of `inputs`: the mean of its representations over the layers."""
    config = build_config(_PredictConfig, overrides)
    stored_metadata, weights = load_baseline_model(run)
    metadata = ElmoMetadata(**stored_metadata)
    model = restore_baseline_model(Elmo, metadata, weights, init_prediction_device(config))

    def predict_batch(batch: list[WordSequence]) -> PredictionRows:
        elmo_inputs = model.move_inputs_to_device(build_elmo_inputs(batch, metadata))
        batch_vectors = model.compute_representations(**elmo_inputs).mean(0)
        return [
            {"words": words, "vectors": vectors[: len(words)].tolist()}
            for words, vectors in zip(batch, batch_vectors, strict=True)
        ]

    sentences: list[WordSequence] = [metadata.words.tokenize(line) for line in read_input_lines(inputs, config)]
    return {"predictions": map_in_batches(sentences, len, predict_batch, model.device)}
