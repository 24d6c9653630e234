"""Turns sample indices into augmented pixels. This module does not import torch, so worker processes stay small."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from lexkiln.config import FrozenModel
from lexkiln.data.images import codec
from lexkiln.data.prepared.shards import Shard, ShardedArray
from lexkiln.data.sampling import shuffle_sample_indices
from lexkiln.pretrain.config import ImageObjectiveConfig

type SplitName = Literal["train", "validation"]

# Each use of randomness has an independent stream, so that enabling one does not change the others.
_AUGMENTATION_RNG_STREAM = 1
_MIXUP_RNG_STREAM = 2
MASKING_RNG_STREAM = 3


def create_sample_rng(seed: int, rng_stream: int, sample_index: int) -> np.random.Generator:
    return np.random.default_rng([sample_index, seed, rng_stream])


class ImageSamples(NamedTuple):
    """A batch of images. Each has two labels, because mixup blends two images. Without mixup, the labels are equal."""

    pixels: np.ndarray  # uint8, [image_count, image_size, image_size, channel_count]
    labels: np.ndarray  # int64, [image_count, 2]: indices into the dataset's labels
    mixup_weights: np.ndarray  # float32, [image_count, 2]


class ImageLoaderSpec(FrozenModel):
    """Everything besides its index that determines a sample."""

    shard_directory: str  # a path or an fsspec address
    splits: dict[str, list[Shard]]
    seed: int
    image_size: int
    channel_count: int
    objective: ImageObjectiveConfig

    def allocate_samples(self, image_count: int) -> ImageSamples:
        """Return uninitialized arrays for `image_count` samples."""
        pixels = np.empty((image_count, self.image_size, self.image_size, self.channel_count), np.uint8)
        return ImageSamples(pixels, np.empty((image_count, 2), np.int64), np.empty((image_count, 2), np.float32))


class ImageLoader:
    """Reads, decodes and augments images in the calling thread.

    Its methods import the kernels only when they need them, because importing numba would slow down every text run.
    """

    def __init__(self, spec: ImageLoaderSpec) -> None:
        self._spec = spec
        self._records = {name: ShardedArray(spec.shard_directory, spec.splits[name], "<u1") for name in spec.splits}

    def load(self, split: SplitName, indices: np.ndarray) -> ImageSamples:
        """Return the augmented training samples, or the resized validation examples, at `indices`."""
        if split == "train" and self._spec.objective.mixup:
            return self._load_mixed_samples(indices)
        examples = self._iter_train_examples(indices) if split == "train" else self._iter_validation_examples(indices)
        samples = self._spec.allocate_samples(len(indices))
        for row, (pixels, label) in enumerate(examples):
            samples.pixels[row] = pixels
            samples.labels[row] = label
        samples.mixup_weights[:] = (1, 0)
        return samples

    def _load_mixed_samples(self, sample_indices: np.ndarray) -> ImageSamples:
        """Blend each sample with its partner (Zhang et al., 2018), using a weight from Beta(alpha, alpha).

        Samples 2n and 2n + 1 are partners (`index ^ 1`), even if they are in different micro-batches or on different
        ranks. Pairing within a micro-batch would make the result depend on the parallel layout.
        """
        from lexkiln.data.images.kernels import blend_images

        required_indices = np.union1d(sample_indices, sample_indices ^ 1)
        examples = dict(zip(required_indices.tolist(), self._iter_train_examples(required_indices), strict=True))
        pair_weights = {index: self._sample_mixup_weight(index) for index in (required_indices[::2] // 2).tolist()}
        samples = self._spec.allocate_samples(len(sample_indices))
        for row, sample_index in enumerate(sample_indices.tolist()):
            pixels, label = examples[sample_index]
            partner_pixels, partner_label = examples[sample_index ^ 1]
            weight = pair_weights[sample_index // 2]
            samples.pixels[row] = blend_images(partner_pixels, pixels, weight)
            samples.labels[row] = (label, partner_label)
            samples.mixup_weights[row] = (weight, 1 - weight)
        return samples

    def _sample_mixup_weight(self, pair_index: int) -> float:
        """Return the weight that two partners share. It is folded into [0.5, 1], so each image dominates its blend."""
        alpha = self._spec.objective.mixup
        return 0.5 + abs(create_sample_rng(self._spec.seed, _MIXUP_RNG_STREAM, pair_index).beta(alpha, alpha) - 0.5)

    def _iter_train_examples(self, sample_indices: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        from lexkiln.pretrain.tasks.augmentation import augment_image

        spec = self._spec
        _, record_indices = shuffle_sample_indices(sample_indices, self._records["train"].record_count, spec.seed)
        # Each stage runs over all samples. Processing an image evicts the interpreter from the CPU's cache, so
        # alternating between the stages would make the cheap ones four times slower.
        rngs = [create_sample_rng(spec.seed, _AUGMENTATION_RNG_STREAM, index) for index in sample_indices.tolist()]
        for (pixels, label), rng in zip(self._iter_images("train", record_indices), rngs, strict=True):
            yield augment_image(pixels, spec.image_size, spec.objective, rng), label

    def _iter_validation_examples(self, example_indices: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        from lexkiln.data.images.kernels import resize_bicubic

        for pixels, label in self._iter_images("validation", example_indices):
            yield resize_bicubic(pixels, self._spec.image_size), label

    def _iter_images(self, split: SplitName, record_indices: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        records = list(map(self._records[split].read_record, record_indices.tolist()))
        for pixels, label in map(codec.deserialize_pixels, records):
            yield codec.convert_channels(pixels, self._spec.channel_count), label
