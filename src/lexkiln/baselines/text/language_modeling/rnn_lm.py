"""`baseline rnn-lm`: a word-level recurrent language model, trained with truncated backpropagation through time."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.baselines.artifacts import load_baseline_model
from lexkiln.baselines.batching import map_in_batches, pad_sequences
from lexkiln.baselines.config import NeuralPredictConfig, RnnConfig
from lexkiln.baselines.layers.adaptive_softmax import AdaptiveSoftmax
from lexkiln.baselines.layers.rnn import UnidirectionalRnn
from lexkiln.baselines.text.config import RnnLmConfig
from lexkiln.baselines.text.corpus import BOS_ID, EOS_ID, WordVocabulary, read_line_splits
from lexkiln.baselines.text.language_modeling.perplexity import NextWordPredictConfig, WordPerplexityEvaluator
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.baselines.training import BaselineJob, BaselineModel, init_prediction_device, restore_baseline_model
from lexkiln.config import FrozenModel, build_config
from lexkiln.distributed.mesh import Mesh, ParallelGroup
from lexkiln.distributed.parameter_shard import ParameterShard
from lexkiln.distributed.parameter_spec import ParameterSpec
from lexkiln.nn.dropout import apply_dropout
from lexkiln.training.config import TrainConfig
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch, Task

_STATE_CHECKPOINT_KEY = "lanes"


class RnnLmMetadata(FrozenModel):
    """What is stored with the weights of an `RnnLanguageModel`."""

    model: RnnConfig
    words: WordTokenizerConfig
    vocabulary: list[str]


class _PredictConfig(NextWordPredictConfig, NeuralPredictConfig):
    pass


class RnnLanguageModel(BaselineModel):
    """An RNN between tied adaptive input and output embeddings. It implements `WordLanguageModel`."""

    def __init__(self, metadata: RnnLmMetadata, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(metadata, metadata.model.cell, tp_group, dtype)
        self.vocabulary = AdaptiveSoftmax(len(metadata.vocabulary), metadata.model.hidden)
        self.rnn = UnidirectionalRnn(metadata.model, metadata.model.hidden)

    def _compute_hidden_states(self, input_ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the hidden states [batch_size, length, hidden_size] of `input_ids`, and the final RNN state."""
        layer_outputs, final_state = self.rnn(self.vocabulary.embed_tokens(input_ids).to(self.compute_dtype), state)
        return apply_dropout(layer_outputs[-1], self.rnn.dropout, self.training), final_state

    def forward(
        self, input_ids: Tensor, initial_state: Tensor | None = None, final_state_buffer: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the summed next-token loss of `input_ids` [batch_size, seq_len + 1], windows of a token stream.

        The RNN starts from `initial_state`, and its final state is copied to `final_state_buffer`. Both have shape
        [batch_size, state_size]. BOS labels are excluded from the loss.
        """
        state = None if initial_state is None else initial_state.clone()
        hidden_states, final_state = self._compute_hidden_states(input_ids[:, :-1], state)
        if final_state_buffer is not None:
            # A step that overflows is skipped, so its non-finite state must not reach the following steps.
            final_state_buffer.copy_(final_state.detach().nan_to_num(nan=0, posinf=0, neginf=0))
        labels = input_ids[:, 1:].flatten()
        losses = self.vocabulary.compute_token_losses(hidden_states.flatten(0, 1), labels)
        return {"loss": (losses * (labels != BOS_ID)).sum()}

    def compute_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the probability of each token of concatenated sentences, given the preceding ones in its sentence."""
        sentences = np.split(token_ids, np.flatnonzero(token_ids == BOS_ID)[1:])
        return np.concatenate(map_in_batches(sentences, len, self._compute_batch_probs, self.device))

    def _compute_batch_probs(self, sentences: list[np.ndarray]) -> list[np.ndarray]:
        # Each sentence is preceded by EOS, as it is in the training stream.
        input_ids, attention_mask = pad_sequences([np.append(EOS_ID, sentence) for sentence in sentences])
        input_ids = input_ids.to(self.device)
        label_mask = attention_mask[:, 1:].to(self.device)
        hidden_states, _ = self._compute_hidden_states(input_ids[:, :-1])
        losses = self.vocabulary.compute_token_losses(hidden_states[label_mask], input_ids[:, 1:][label_mask])
        probs = losses.cpu().double().neg().exp()
        return [sentence_probs.numpy() for sentence_probs in probs.split([len(sentence) for sentence in sentences])]

    def compute_next_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the distribution [vocab_size] of the token that follows the sentence prefix `token_ids`."""
        input_ids = torch.from_numpy(np.append(EOS_ID, token_ids))[None].to(self.device)
        hidden_states, _ = self._compute_hidden_states(input_ids)
        return self.vocabulary.compute_log_probs(hidden_states[:, -1])[0].exp().cpu().numpy()

    def build_perplexity_evaluator(self) -> WordPerplexityEvaluator:
        return WordPerplexityEvaluator(self, WordVocabulary(self.metadata.vocabulary), self.metadata.words)


class TruncatedBpttTask(Task):
    """Training on `global_batch` contiguous streams that start at evenly spaced offsets of the text.

    Each row of a step's batch is the next window of one stream, and starts from the RNN state at the end of its
    previous window. That state is saved in checkpoints.
    """

    def __init__(self, train_ids: np.ndarray, dev_ids: np.ndarray, state_size: int, config: TrainConfig) -> None:
        self.loss_weights = {"loss": 1.0}
        self.train_example_count = max(1, len(train_ids) // config.seq_len)
        self.validation_example_count = max(1, len(dev_ids) // config.seq_len)
        self._train_ids = train_ids
        self._dev_ids = dev_ids
        self._stream_count = config.global_batch
        self._seq_len = config.seq_len
        # The state is double-buffered. A step reads one buffer and writes the other, so its forward pass is idempotent.
        self._state_spec = ParameterSpec((self._stream_count, 2, state_size), "vector")

    def setup(self, mesh: Mesh) -> None:
        """Allocate the states of all streams, and register this rank's streams for checkpointing."""
        self._states = torch.zeros(self._state_spec.shape, device=mesh.device)
        local_streams = mesh.dp_group.get_shard_range(self._stream_count)
        elements_per_stream = self._states[0].numel()
        local_elements = range(local_streams.start * elements_per_stream, local_streams.stop * elements_per_stream)
        self.recurrent_state = ParameterShard(
            _STATE_CHECKPOINT_KEY,
            self._state_spec,
            range(self._stream_count),
            local_elements,
            self._states,
            local_elements.start,
        )

    def build_train_batch(self, sample_indices: np.ndarray) -> Batch:
        steps, streams = np.divmod(sample_indices, self._stream_count)
        starts = streams * len(self._train_ids) // self._stream_count + steps * self._seq_len
        return self._build_batch(
            self._train_ids, starts, streams=slice(streams[0], streams[-1] + 1), buffer_index=int(steps[0] % 2)
        )

    def build_validation_batch(self, example_indices: np.ndarray) -> Batch:
        return self._build_batch(self._dev_ids, example_indices * self._seq_len)

    def _build_batch(self, token_ids: np.ndarray, starts: np.ndarray, **extra_inputs: Any) -> Batch:
        """Return the windows of `seq_len + 1` tokens at `starts`, which wrap around the end of `token_ids`."""
        input_ids = token_ids[(starts[:, None] + np.arange(self._seq_len + 1)) % len(token_ids)]
        label_count = int((input_ids[:, 1:] != BOS_ID).sum())
        inputs = {"input_ids": torch.from_numpy(input_ids), **extra_inputs}
        return Batch(inputs, {"loss": label_count, "tokens": label_count})

    def prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Replace the stream indices of a training batch with views of their states. Validation starts from zeros."""
        if "streams" not in inputs:
            return inputs
        states = self._states[inputs["streams"]]
        buffer_index = inputs["buffer_index"]
        return {
            "input_ids": inputs["input_ids"],
            "initial_state": states[:, buffer_index],
            "final_state_buffer": states[:, 1 - buffer_index],
        }


def plan(data: str | Path, run: RunDirectory, config: RnnLmConfig) -> BaselineJob[RnnLanguageModel]:
    """Return the job that trains the language model on the lines of `data`."""
    drop_counts = Counter[str]()
    splits, overlap = read_line_splits(data, config, run, drop_counts)
    # Evaluation scores each line independently. Shuffling keeps the model from relying on the preceding line.
    line_order = np.random.default_rng(config.train.seed).permutation(len(splits["train"]))
    sentences = [config.words.tokenize(splits["train"][index]) for index in line_order]
    vocabulary = WordVocabulary.from_sentences(sentences, config.vocabulary)
    train_ids = vocabulary.encode(sentences)
    dev_ids = vocabulary.encode(map(config.words.tokenize, splits["dev"]))
    state_size = UnidirectionalRnn(config.model, config.model.hidden).state_size
    task = TruncatedBpttTask(train_ids, dev_ids, state_size, config.train)

    def score_model(model: RnnLanguageModel) -> dict[str, Any]:
        return model.build_perplexity_evaluator().score(splits, run) | {"dropped": dict(drop_counts)}

    return BaselineJob(
        config=config.resolve_train_steps(task.train_example_count),
        splits=splits,
        fingerprint=storage.compute_fingerprint(splits),
        model_class=RnnLanguageModel,
        metadata=RnnLmMetadata(model=config.model, words=config.words, vocabulary=vocabulary.words),
        task=task,
        score_fn=score_model,
        overlap=overlap,
    )


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the perplexity of each line of `inputs`, and the most probable next words of each literal text."""
    config = build_config(_PredictConfig, overrides)
    metadata, weights = load_baseline_model(run)
    model = restore_baseline_model(RnnLanguageModel, RnnLmMetadata(**metadata), weights, init_prediction_device(config))
    return model.build_perplexity_evaluator().predict(inputs, config)
