"""Applies an image classifier to files, and evaluates it on labeled images."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from lexkiln.data.images import codec
from lexkiln.data.images.sources import ImageColumnConfig, find_image_inputs, find_image_sources, read_images
from lexkiln.data.labeled.labels import LabelEncoder
from lexkiln.data.prepared.dataset import PreparedDataset, is_prepared_dataset
from lexkiln.data.sampling import INFERENCE_BATCH_TOKENS
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.classification import (
    compute_classification_metrics,
    compute_confusion_matrix,
    convert_confusion_matrix_to_dict,
)
from lexkiln.models.vit import VitForImageClassification
from lexkiln.nn.attention import PackedSequences
from lexkiln.training.data_loader import move_to_device

log = logging.getLogger(__name__)


def load_image(source_location: str, content: Image.Image | Path | bytes) -> Image.Image:
    """Decode `content` if it is a file or bytes. Raise a UserError that names `source_location` if that fails."""
    try:
        return content if isinstance(content, Image.Image) else codec.decode_image(content)
    except codec.DECODE_ERRORS as error:
        raise UserError(f"{source_location} cannot be used: {codec.describe_decode_error(error)}") from None


def iter_image_logits(
    model: VitForImageClassification, images: Iterable[Image.Image], device: torch.device
) -> Iterator[Tensor]:
    """Yield CPU logits of shape [class_count] for each of `images`, which are resized to the model's input size."""
    config = model.config
    batch_size = math.ceil(INFERENCE_BATCH_TOKENS[device.type] / config.patch_count)
    sequence_length = 1 + config.patch_count  # The class token precedes the patches.
    resized_images = (codec.resize_image(image, config.image_size, config.channels) for image in images)
    for batch in itertools.batched(resized_images, batch_size, strict=False):
        packing = move_to_device(PackedSequences.from_lengths([sequence_length] * len(batch)), device)
        pixel_values = torch.from_numpy(codec.stack_images(list(batch))).to(device)
        yield from model.compute_logits(pixel_values, packing).cpu()


def evaluate_image_classifier(
    model: VitForImageClassification, data: str | Path, columns: ImageColumnConfig, device: torch.device
) -> dict[str, Any]:
    """Return the result of `evaluate images` for `data`, which is raw or prepared."""
    label_encoder = LabelEncoder(model.config.labels)
    class_names = label_encoder.names
    # The encoder ignores letter case, but `A` and `a` may be two classes, so an exact match takes precedence.
    exact_indices = {name: index for index, name in enumerate(class_names)}
    targets = []

    def iter_images_and_record_targets() -> Iterator[Image.Image]:
        examples = _iter_evaluation_examples(data, columns, class_names)
        for location, content, label in tqdm(examples, unit="image", leave=False, disable=None):
            if label is None:
                raise UserError(f"{location} has no class; put the images in one directory per class")
            targets.append(exact_indices[label] if label in exact_indices else label_encoder.get_index(label, location))
            yield load_image(location, content)

    predicted = [int(logits.argmax()) for logits in iter_image_logits(model, iter_images_and_record_targets(), device)]
    if not predicted:
        raise UserError(f"--data {data} contains no images")
    confusion = compute_confusion_matrix(np.array(targets), np.array(predicted), len(class_names))
    metrics = compute_classification_metrics(confusion)
    return {
        "task": "images",
        "examples": len(targets),
        "metrics": {name: metrics[name] for name in ("accuracy", "macro_f1")},
        "confusion": convert_confusion_matrix_to_dict(confusion, class_names),
    }


def _iter_evaluation_examples(
    data: str | Path, columns: ImageColumnConfig, class_names: list[str]
) -> Iterator[tuple[str, Any, str | None]]:
    """Yield the location, content and label of each image in the validation split, else the test split, else all."""
    if is_prepared_dataset(data):
        dataset = PreparedDataset(data)
        if dataset.manifest.images is None:
            raise UserError(f"--data {data} contains text, not images")
        names_by_index = dict(enumerate(dataset.manifest.images.labels))
        for image, label_index in map(codec.deserialize_image, dataset.open_split("validation")):
            yield str(data), image, names_by_index.get(label_index)
        return
    sources = find_image_sources(find_image_inputs([data]), class_names)
    available_splits = {source.split for source in sources}
    split = next((name for name in ("validation", "test") if name in available_splits), None)
    log.info(f"Scoring the {split} split of {data}" if split else f"Scoring all of {data}")
    for source in sources:
        if split in (None, source.split):
            yield from read_images(source, columns)
