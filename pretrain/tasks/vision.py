"""Image objectives: supervised classification (ViT) and masked autoencoding (MAE; He et al., 2022).

The model treats an image as a sequence of one class token and its patches. A batch's `pixels` have shape
[image_count, image_size, image_size, channels], and stay in uint8 until the model normalizes them on the device.
"""

import numpy as np
import torch

from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.distributed.mesh import Mesh
from lexkiln.nn.attention import PackedSequences
from lexkiln.pretrain.config import VitRecipe
from lexkiln.pretrain.tasks.image_samples import (
    MASKING_RNG_STREAM,
    ImageLoader,
    ImageLoaderSpec,
    ImageSamples,
    create_sample_rng,
)
from lexkiln.pretrain.tasks.image_workers import ImageWorkerPool
from lexkiln.training.device import choose_image_worker_count
from lexkiln.training.task import Batch, Task


class _ImageTask(Task):
    """Loads augmented images for both objectives, in the calling thread or, to feed a GPU, in worker processes."""

    supports_cuda_graphs = True

    def __init__(self, recipe: VitRecipe, data: PreparedDataset) -> None:
        self._recipe = recipe
        self._loader_spec = ImageLoaderSpec(
            shard_directory=str(data.shard_directory.absolute()),
            splits=data.manifest.splits,
            seed=recipe.train.seed,
            image_size=recipe.model.image_size,
            channel_count=recipe.model.channels,
            objective=recipe.objective,
        )
        self._loader: ImageLoader | ImageWorkerPool = ImageLoader(self._loader_spec)
        self.loss_weights = {"loss": 1.0}
        self.train_example_count = data.open_split("train").record_count
        self.validation_example_count = data.open_split("validation").record_count

    def setup(self, mesh: Mesh) -> None:
        self.set_worker_count(choose_image_worker_count(mesh.device))

    def set_worker_count(self, worker_count: int) -> None:
        """Load images in `worker_count` processes, or in the calling thread if it is 0. The batches are the same."""
        spec = self._loader_spec
        self._loader = ImageWorkerPool(spec, worker_count) if worker_count else ImageLoader(spec)

    def _build_packing(self, image_count: int, patch_count: int) -> PackedSequences:
        """Describe `image_count` sequences, each of a class token and `patch_count` patches."""
        return PackedSequences.from_lengths([1 + patch_count] * image_count, self._recipe.parallel.tensor)


class VitClassificationTask(_ImageTask):
    """Image classification, with optional mixup (Zhang et al., 2018) and label smoothing."""

    def __init__(self, recipe: VitRecipe, data: PreparedDataset) -> None:
        super().__init__(recipe, data)
        assert data.manifest.images is not None
        # Maps a label index of the dataset to the model's, whose classes may be in another order.
        self._class_indices = np.array([recipe.model.labels.index(name) for name in data.manifest.images.labels])

    def build_train_batch(self, sample_indices: np.ndarray) -> Batch:
        return self._collate(self._loader.load("train", sample_indices), self._recipe.objective.label_smoothing)

    def build_validation_batch(self, example_indices: np.ndarray) -> Batch:
        return self._collate(self._loader.load("validation", example_indices), label_smoothing=0.0)

    def _collate(self, samples: ImageSamples, label_smoothing: float) -> Batch:
        image_count = len(samples.pixels)
        patch_count = self._recipe.model.patch_count
        inputs = {
            "pixels": torch.from_numpy(samples.pixels),
            "packing": self._build_packing(image_count, patch_count),
            "labels": torch.from_numpy(self._class_indices[samples.labels]),
            "mixup_weights": torch.from_numpy(samples.mixup_weights),
            "label_smoothing": label_smoothing,
        }
        return Batch(inputs, {"loss": image_count, "accuracy": image_count, "tokens": image_count * patch_count})


class MaskedAutoencoderTask(_ImageTask):
    """MAE: the encoder reads a random subset of the patches, and a decoder reconstructs the pixels of the others."""

    def build_train_batch(self, sample_indices: np.ndarray) -> Batch:
        seed = self._recipe.train.seed
        rngs = [create_sample_rng(seed, MASKING_RNG_STREAM, sample_index) for sample_index in sample_indices.tolist()]
        return self._collate(self._loader.load("train", sample_indices), rngs)

    def build_validation_batch(self, example_indices: np.ndarray) -> Batch:
        """Batch `example_indices` with masks that do not depend on the seed, so that runs can be compared."""
        rngs = [np.random.default_rng(example_index) for example_index in example_indices.tolist()]
        return self._collate(self._loader.load("validation", example_indices), rngs)

    def _collate(self, samples: ImageSamples, rngs: list[np.random.Generator]) -> Batch:
        """Batch `samples`, and sample the mask of each from its generator in `rngs`.

        `patch_order` has shape [image_count, patch_count]. Each row is a permutation whose first `visible_count`
        patches go to the encoder. The loss covers only the remaining, masked patches.
        """
        image_count = len(samples.pixels)
        patch_count = self._recipe.model.patch_count
        visible_count = int(patch_count * (1 - self._recipe.objective.mask_rate))
        inputs = {
            "pixels": torch.from_numpy(samples.pixels),
            "patch_order": torch.from_numpy(np.stack([rng.permutation(patch_count) for rng in rngs])),
            "visible_count": visible_count,
            "packing": self._build_packing(image_count, visible_count),
            "decoder_packing": self._build_packing(image_count, patch_count),
        }
        return Batch(inputs, {"loss": image_count * (patch_count - visible_count), "tokens": image_count * patch_count})
