"""Writes downscaled images to shards, as raw pixels or, for the training split, optionally as JPEG."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from pydantic import Field, PositiveInt

from lexkiln import storage
from lexkiln.data.images import codec
from lexkiln.data.images.sources import (
    ImageColumnConfig,
    ImageSource,
    find_image_sources,
    read_image_class_names,
    read_images,
    sort_class_names,
)
from lexkiln.data.io.bad_records import BadRecordHandler, BadRecordPolicy
from lexkiln.data.io.files import FileRange
from lexkiln.data.prepared.dataset import SHARDS_SUBDIRECTORY, SPLIT_NAMES, DatasetManifest, ImageDatasetMetadata
from lexkiln.data.prepared.shards import ShardedArray, ShardWriter
from lexkiln.data_prep import executor
from lexkiln.data_prep.directory import acquire_output_directory
from lexkiln.data_prep.executor import MapFunction, PrepareOutputConfig, WorkUnitResult
from lexkiln.data_prep.source_locations import write_image_locations
from lexkiln.data_prep.work_units import WorkUnit, group_file_ranges
from lexkiln.errors import UserError

log = logging.getLogger(__name__)
# These two rough estimates only decide whether to start Ray. Threads already run the rest of the work in parallel.
_DECODED_BYTES_PER_SECOND = 20e6
_GIL_BOUND_FRACTION = 0.5
_MAX_LONG_SIDE_FACTOR = 4  # The longer side is limited to this multiple of `max_side`.
_IMAGES_PER_WRITE = 256
_HELD_OUT_SPLITS = ("validation", "test")
VALIDATION_COPY_DROP_REASON = "copy_of_validation"


class ImagePrepareConfig(PrepareOutputConfig, ImageColumnConfig):
    """All settings of `prepare` for images."""

    max_side: PositiveInt = Field(
        256,
        description="Downscale each image until its shorter side has at most this many pixels, "
        "and its longer side at most four times as many.",
    )
    jpeg_quality: int | None = Field(
        None,
        ge=1,
        le=100,
        description="Store the training images as JPEG of this quality, which is lossy; 90 makes photos nine times "
        "smaller. By default, and always in the validation split, the exact pixels are stored.",
    )
    bad_records: BadRecordPolicy = Field(
        "fail",
        description="Whether an image that cannot be decoded or has no valid class stops the command (fail), "
        "or is dropped and counted (skip).",
    )


@dataclass(frozen=True)
class _ImageWorkUnit(WorkUnit):
    sources: tuple[ImageSource, ...]


def prepare_images(
    files: Sequence[Path], output_directory: Path, config: ImagePrepareConfig, ray_address: str | None = None
) -> DatasetManifest:
    """Decode the images in `files` into shards. The input's own validation split is used if it has one."""
    sources = _select_sources(find_image_sources(files))
    input_files = [path for source in sources for path in source.files]
    if ignored_files := sorted(set(files) - set(input_files)):
        log.info(f"Ignoring {len(ignored_files)} other file(s), such as {ignored_files[0]}")
    validation_sources = [source for source in sources if source.split in _HELD_OUT_SPLITS]
    train_sources = [source for source in sources if source.split not in _HELD_OUT_SPLITS]
    if not train_sources:
        train_sources = validation_sources
        validation_sources = []
    class_names = _collect_class_names(train_sources, config)
    writer = _ImageWriter(config, {name: index for index, name in enumerate(class_names)})
    validation_units = _plan_image_units(validation_sources, 0)
    train_units = _plan_image_units(train_sources, len(validation_units))
    unit_count = len(validation_units) + len(train_units)
    serial_seconds = _GIL_BOUND_FRACTION * sum(path.stat().st_size for path in input_files) / _DECODED_BYTES_PER_SECOND
    options = config.model_dump(exclude={"executor", "workers"}) | {"classes": class_names}
    if annotation_paths := {source.annotation_path for source in sources if source.annotation_path}:
        options["annotations"] = sorted(map(storage.compute_file_checksum, annotation_paths))

    with acquire_output_directory(output_directory, input_files, unit_count, options):
        with executor.open_executor(config, unit_count, serial_seconds, ray_address) as map_function:
            if validation_units:
                results = _write_predefined_splits(
                    writer, validation_units, train_units, output_directory, map_function
                )
            else:
                results = executor.write_units_with_holdout(
                    writer, train_units, output_directory, config.val_fraction, map_function
                )
        manifest = _build_manifest(results, class_names, config.jpeg_quality)
        manifest.save(output_directory)
    return manifest


def _build_manifest(
    results: Sequence[WorkUnitResult], class_names: list[str], jpeg_quality: int | None
) -> DatasetManifest:
    totals = executor.compute_manifest_totals(results)
    if not all(totals["splits"].values()):
        raise UserError("the input needs two or more different images, for training and for validation")
    metadata = ImageDatasetMetadata(
        labels=class_names,
        channels=max(result.channels for result in results),
        typical_side=round(sum(result.image_sides for result in results) / totals["documents_out"]),
        jpeg_quality=jpeg_quality,
    )
    return DatasetManifest(kind="images", dtype="<u1", images=metadata, **totals)


def _select_sources(sources: list[ImageSource]) -> list[ImageSource]:
    """Return `sources` without the test split, unless it is needed and usable as the validation split.

    The test split is trained on only if it is the whole input. Raise UserError if the training images have classes
    and the validation images do not.
    """
    validation_sources = [source for source in sources if source.split == "validation"]
    test_sources = [source for source in sources if source.split == "test"]
    has_classes = any(source.label for source in sources if source.split == "train")
    if has_classes and validation_sources and all(source.is_unlabeled_file for source in validation_sources):
        raise UserError(
            f"the validation images in {validation_sources[0].files[0].parent} have no class, but the training images "
            "do. Move them into one directory per class, include val_annotations.txt or LOC_val_solution.csv in the "
            "input, or pass only the training directory to hold out val_fraction of it"
        )
    if validation_sources or (has_classes and all(source.is_unlabeled_file for source in test_sources)):
        return [source for source in sources if source.split != "test"]
    return sources


def _collect_class_names(sources: Sequence[ImageSource], config: ImagePrepareConfig) -> list[str]:
    """Return the class names in the order that all `sources` share, or else sorted, numerically if all are numbers."""
    name_lists = list(dict.fromkeys(tuple(read_image_class_names(source, config)) for source in sources))
    if len(name_lists) == 1:
        return list(name_lists[0])
    return sort_class_names({name for name_list in name_lists for name in name_list})


def _plan_image_units(sources: Sequence[ImageSource], first_index: int) -> list[WorkUnit]:
    sources_by_path = {source.files[0]: source for source in sources}
    source_groups = [
        tuple(sources_by_path[file_range.path] for file_range in file_ranges)
        for file_ranges in group_file_ranges([FileRange(path) for path in sources_by_path])
    ]
    return [
        _ImageWorkUnit(index, tuple(FileRange(path) for source in group for path in source.files), group)
        for index, group in enumerate(source_groups, first_index)
    ]


def _write_predefined_splits(
    writer: _ImageWriter,
    validation_units: list[WorkUnit],
    train_units: list[WorkUnit],
    output_directory: Path,
    map_function: MapFunction,
) -> list[WorkUnitResult]:
    """Write the validation split, and then the train split without any copy of a validation image."""
    shard_directory = output_directory / SHARDS_SUBDIRECTORY
    # The threshold HASH_RANGE holds out every image, and 0 holds out none.
    results = executor.run_work_units(writer, validation_units, shard_directory, executor.HASH_RANGE, map_function)
    validation_shards = executor.compute_manifest_totals(results)["splits"]["validation"]
    validation_hashes = frozenset(map(_hash_pixels, ShardedArray(shard_directory, validation_shards, "<u1")))
    train_writer = replace(writer, excluded_hashes=validation_hashes)
    return results + executor.run_work_units(train_writer, train_units, shard_directory, 0, map_function)


def _hash_pixels(record: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(record[codec.HEADER_BYTES :].data)


@dataclass(frozen=True)
class _ImageWriter:
    """Writes one unit's train and validation shards."""

    config: ImagePrepareConfig
    class_indices: dict[str, int]
    excluded_hashes: frozenset[int] = frozenset()

    def __call__(self, unit: WorkUnit, shard_directory: Path, threshold: int) -> WorkUnitResult:
        assert isinstance(unit, _ImageWorkUnit)
        writers = {split: ShardWriter(shard_directory, f"{split}-{unit.index:05}", "<u1") for split in SPLIT_NAMES}
        pending_records: dict[str, list[np.ndarray]] = {split: [] for split in SPLIT_NAMES}
        drop_counts: Counter[str] = Counter()
        hashes = []
        train_locations = []
        short_side_sum = 0
        max_channels = 0

        def flush_records(split: str) -> None:
            if records := pending_records[split]:
                writers[split].append_records(np.concatenate(records), np.array(list(map(len, records))))
                records.clear()

        for location, image, class_index in self._iter_images(unit.sources, drop_counts):
            record = codec.serialize_image(image, class_index)
            content_hash = _hash_pixels(record)
            if content_hash in self.excluded_hashes:
                drop_counts[VALIDATION_COPY_DROP_REASON] += 1
                continue
            split = "validation" if content_hash < threshold else "train"
            # The split depends on the exact pixels, and validation keeps them, so that scores stay comparable.
            if split == "train" and self.config.jpeg_quality:
                record = codec.serialize_image(image, class_index, self.config.jpeg_quality)
            if split == "train":
                train_locations.append(location)
            pending_records[split].append(record)
            if len(pending_records[split]) == _IMAGES_PER_WRITE:
                flush_records(split)
            hashes.append(content_hash)
            short_side_sum += min(image.size)
            max_channels = max(max_channels, len(image.getbands()))
        for split in SPLIT_NAMES:
            flush_records(split)
        shards = {split: writer.finish() for split, writer in writers.items()}
        if train_shard := shards["train"]:
            write_image_locations(shard_directory, train_shard, train_locations)
        return WorkUnitResult(
            shards=shards,
            dropped=drop_counts,
            documents=len(hashes),
            hashes=(min(hashes), max(hashes)) if hashes else None,
            image_sides=short_side_sum,
            channels=max_channels,
        )

    def _iter_images(
        self, sources: Sequence[ImageSource], drop_counts: Counter[str]
    ) -> Iterator[tuple[str, Image.Image, int]]:
        """Yield the location of each valid image of `sources`, the downscaled image and its class index."""
        bad_record_handler = BadRecordHandler(self.config.bad_records, drop_counts)
        max_side = self.config.max_side
        for location, content, class_name in (row for source in sources for row in read_images(source, self.config)):
            try:
                class_index = self._get_class_index(class_name)
                image = content if isinstance(content, Image.Image) else codec.decode_image(content, max_side)
            except codec.DECODE_ERRORS as error:
                problem = codec.describe_decode_error(error)
                message = f"{location} cannot be used: {problem} (set bad_records=skip to drop such images)"
                bad_record_handler.handle(UserError(message))
                continue
            yield location, _limit_image_size(image, max_side), class_index

    def _get_class_index(self, class_name: str | None) -> int:
        if class_name is None:
            if self.class_indices:
                raise ValueError("it has no class, but other images do")
            return codec.NO_LABEL
        if class_name not in self.class_indices:
            raise ValueError(f"its class {class_name!r} has no training images")
        return self.class_indices[class_name]


def _limit_image_size(image: Image.Image, max_side: int) -> Image.Image:
    scale = min(max_side / min(image.size), _MAX_LONG_SIDE_FACTOR * max_side / max(image.size))
    if scale >= 1:
        return image
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.BICUBIC)
