"""Padded batches for training and inference. Examples of similar length are batched together to minimize padding."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lexkiln.data.sampling import INFERENCE_BATCH_TOKENS, batch_by_length, shuffle_sample_indices
from lexkiln.training.config import TrainConfig
from lexkiln.training.task import Batch, Task

_MAX_BATCHES_PER_POOL = 64


class LengthBucketedTask[Example](Task):
    """A task whose global batches contain examples of similar length, as measured by `length_fn`.

    The shuffled stream of examples is divided into pools. Each pool is sorted by length and split into global batches,
    whose order is then shuffled. `collate_fn` turns a list of examples into a `Batch`.
    """

    def __init__(
        self,
        train_examples: Sequence[Example],
        dev_examples: Sequence[Example],
        length_fn: Callable[[Example], int],
        collate_fn: Callable[[list[Example]], Batch],
        config: TrainConfig,
    ) -> None:
        self.loss_weights = {"loss": 1.0}
        self.train_example_count = len(train_examples)
        self.validation_example_count = len(dev_examples)
        self._train_examples = train_examples
        self._dev_examples = dev_examples
        self._collate_fn = collate_fn
        self._config = config
        self._lengths = np.fromiter(map(length_fn, train_examples), np.int64)
        # A pool spans at most one epoch. In a larger one, sorting would batch an example with its own repeats.
        batches_per_epoch = max(len(train_examples) // config.global_batch, 1)
        self._pool_size = config.global_batch * min(batches_per_epoch, _MAX_BATCHES_PER_POOL)
        self._get_pool = functools.lru_cache(maxsize=2)(self._build_pool)

    def _build_pool(self, pool_index: int) -> np.ndarray:
        """Return the example indices of the pool `pool_index`, in training order."""
        sample_indices = np.arange(self._pool_size) + pool_index * self._pool_size
        _, example_indices = shuffle_sample_indices(sample_indices, len(self._train_examples), self._config.seed)
        sorted_indices = example_indices[np.argsort(self._lengths[example_indices], stable=True)]
        batches = sorted_indices.reshape(-1, self._config.global_batch)
        return np.random.default_rng([self._config.seed, pool_index]).permutation(batches).ravel()

    def build_train_batch(self, sample_indices: np.ndarray) -> Batch:
        examples = []
        for sample_index in sample_indices.tolist():
            pool_index, offset = divmod(sample_index, self._pool_size)
            examples.append(self._train_examples[self._get_pool(pool_index)[offset]])
        return self._collate_fn(examples)

    def build_validation_batch(self, example_indices: np.ndarray) -> Batch:
        return self._collate_fn([self._dev_examples[index] for index in example_indices])


def pad_sequences(
    sequences: Sequence[Sequence[int] | np.ndarray], pad_to_multiple_of: int = 1
) -> tuple[Tensor, Tensor]:
    """Right-pad `sequences` with zeros to a common length.

    Return the values, of shape [batch_size, length, ...], and an attention mask of shape [batch_size, length] that is
    True at non-padding positions.
    """
    lengths = np.fromiter(map(len, sequences), np.int64)
    padded_length = math.ceil(lengths.max() / pad_to_multiple_of) * pad_to_multiple_of
    attention_mask = np.arange(padded_length) < lengths[:, None]
    concatenated = np.concatenate(sequences)
    values = np.zeros((*attention_mask.shape, *concatenated.shape[1:]), concatenated.dtype)
    values[attention_mask] = concatenated
    return torch.from_numpy(values), torch.from_numpy(attention_mask)


def map_in_batches[Example, Output](
    examples: Sequence[Example],
    length_fn: Callable[[Example], int],
    batch_fn: Callable[[list[Example]], Sequence[Output]],
    device: torch.device,
) -> list[Output]:
    """Apply `batch_fn` to batches of similar length, and return one output per example in the order of `examples`.

    The type of `device` determines the token budget of a batch.
    """
    lengths = dict(enumerate(map(length_fn, examples)))
    outputs: dict[int, Output] = {}
    for indices in batch_by_length(lengths, INFERENCE_BATCH_TOKENS[device.type]):
        outputs |= zip(indices, batch_fn([examples[index] for index in indices]), strict=True)
    return [outputs[index] for index in range(len(examples))]
