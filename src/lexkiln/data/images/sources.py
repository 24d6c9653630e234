"""Reads images and their classes from class directories, IDX files, Parquet or Arrow tables, and WebDataset shards."""

import itertools
import math
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import Field

from lexkiln.config import Config
from lexkiln.data.images.codec import IMAGE_SUFFIXES, NO_LABEL
from lexkiln.data.images.layout import assign_images, parse_split_name
from lexkiln.data.images.webdataset import WebDatasetShard, is_shard_file, iter_shard_names
from lexkiln.data.io.arrow import ARROW_SUFFIXES, ArrowFile, download_dataset_files
from lexkiln.data.io.decompression import DECOMPRESSION_ERRORS, is_io_failure
from lexkiln.data.io.files import FileRange, expand_glob, find_files, get_content_suffix
from lexkiln.data.io.remote import DATASETS_PREFIX
from lexkiln.errors import UserError

_IDX_IMAGES_NAME = re.compile(r"images([-._]idx)3(?=-ubyte)", re.IGNORECASE)
_IDX_UINT8_MAGIC = b"\0\0\x08"  # The next byte is the number of dimensions.
_READ_BLOCK_BYTES = 1 << 24
_MAX_ARCHIVE_SIZE_RATIO = 100  # Tar files this much larger than the other images are not merely their archive.

# (source location, the decoded image or its file or its encoded bytes, class name)
type LocatedImage = tuple[str, Image.Image | Path | bytes, str | None]


class ImageColumnConfig(Config):
    """Settings that select the columns of a Parquet or Arrow table, or the members of a WebDataset sample."""

    image_key: str | None = Field(
        None,
        description="The column of images in a Parquet or Arrow file, by default `image` or `img`. "
        "In a WebDataset shard, the extension of the image, if a sample has several.",
    )
    label_key: str | None = Field(
        None,
        description="The column of classes in a Parquet or Arrow file, by default `label` or `labels`. In a WebDataset "
        "shard, an extension or a field of the .json member, by default `cls` or `label`; `unlabeled` ignores both. "
        "The images are unlabeled if no default exists.",
    )


@dataclass(frozen=True)
class ImageSource:
    """A single image file, or an IDX, Parquet, Arrow or tar file that contains many images."""

    files: tuple[Path, ...]  # the file of images, followed by the labels file of an IDX pair
    split: str | None
    label: str | None = None  # only for a single image
    annotation_path: Path | None = None  # the file that gave `label`, if no directory did

    @property
    def is_unlabeled_file(self) -> bool:
        """True for a single image without a class."""
        return self.label is None and not _is_multi_image_file(self.files[0])


def is_image_source(path: Path) -> bool:
    """Return True if the name of `path` denotes an image, an IDX file of images, a table or a WebDataset shard."""
    return path.suffix.lower() in IMAGE_SUFFIXES or _is_multi_image_file(path)


def _is_multi_image_file(path: Path) -> bool:
    return get_content_suffix(path) in ARROW_SUFFIXES or is_shard_file(path) or bool(_IDX_IMAGES_NAME.search(path.name))


def find_image_inputs(inputs: Sequence[str | Path], excluded_directory: Path | None = None) -> list[Path]:
    """Return the files of `inputs`, as `find_files` does, after downloading `datasets:NAME` and expanding `{0..9}`."""
    paths: list[str | Path] = []
    for name in map(str, inputs):
        if name.startswith(DATASETS_PREFIX):
            paths += [path for files in download_dataset_files(name).values() for path in files]
        else:
            for expanded_name in iter_shard_names(name):
                if expanded_name != name and not expand_glob(Path(expanded_name).expanduser()):
                    raise UserError(f"no such file or directory: {expanded_name}, which is part of {name}")
                paths.append(expanded_name)
    return find_files(paths, excluded_directory)


def find_image_sources(files: Sequence[Path], known_classes: Collection[str] = ()) -> list[ImageSource]:
    """Return the image sources among `files`, with their splits. See `assign_images` for `known_classes`."""
    image_files = _exclude_archives(list(filter(is_image_source, files)))
    single_images = [path for path in image_files if not _is_multi_image_file(path)]
    assignments = assign_images(single_images, files, known_classes) if single_images else {}
    sources = [
        ImageSource((path,), assignment.split, assignment.label, assignment.annotation_path)
        for path, assignment in assignments.items()
    ]
    for path in filter(_is_multi_image_file, image_files):
        labels_path = path.with_name(_IDX_IMAGES_NAME.sub(r"labels\g<1>1", path.name))
        has_labels_file = labels_path != path and labels_path.exists()
        sources.append(ImageSource((path, labels_path) if has_labels_file else (path,), _get_file_split(path)))
    return sources


def _exclude_archives(files: list[Path]) -> list[Path]:
    """Return `files` without tar files if there are other images, since an archive is often kept after extraction."""
    tar_files = list(filter(is_shard_file, files))
    other_files = list(itertools.filterfalse(is_shard_file, files))
    if not (tar_files and other_files):
        return files
    min_bytes = sum(path.stat().st_size for path in tar_files) / _MAX_ARCHIVE_SIZE_RATIO
    if not any(total >= min_bytes for total in itertools.accumulate(path.stat().st_size for path in other_files)):
        raise UserError(
            f"the input has both tar files, such as {tar_files[0]}, and far fewer other images, such as "
            f"{other_files[0]}; pass only one kind, for example '{tar_files[0].parent}/*{tar_files[0].suffix}'"
        )
    return other_files


def _get_file_split(path: Path) -> str | None:
    """Return the split that a multi-image file's name denotes, or else the one that its directory is named after."""
    file_split, _ = parse_split_name(path.name.replace("t10k", "test"))  # MNIST's name for its test split
    directory_split, other_words = parse_split_name(path.parent.name)
    return file_split or (None if other_words else directory_split)


def read_image_class_names(source: ImageSource, config: ImageColumnConfig) -> list[str]:
    """Return the class names of `source`, in the order that its metadata declares, or else sorted by label value."""
    if get_content_suffix(source.files[0]) in ARROW_SUFFIXES:
        return _ImageTable(source.files[0], config).read_class_names()
    if is_shard_file(source.files[0]):
        return sort_class_names(WebDatasetShard(source.files[0], config.image_key, config.label_key).get_class_names())
    if len(source.files) == 2:
        return list(map(str, np.unique(_read_idx(source.files[1], dimension_count=1))))
    return [source.label] if source.label else []


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Return `names` in sorted order, which is numeric if all are numbers."""
    names = sorted(names)
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


def read_images(source: ImageSource, config: ImageColumnConfig) -> Iterator[LocatedImage]:
    """Yield the images of `source`. Only those of an IDX file are decoded already."""
    path = source.files[0]
    if get_content_suffix(path) in ARROW_SUFFIXES:
        yield from _ImageTable(path, config).iter_images()
    elif is_shard_file(path):
        yield from WebDatasetShard(path, config.image_key, config.label_key).iter_images()
    elif _is_multi_image_file(path):
        yield from _iter_idx_images(*source.files)
    else:
        yield str(path), path, source.label


def _iter_idx_images(images_path: Path, labels_path: Path | None = None) -> Iterator[LocatedImage]:
    images = _read_idx(images_path, dimension_count=3)  # [image_count, height, width]
    labels: Sequence[str | None] = [None] * len(images)
    if labels_path:
        labels = list(map(str, _read_idx(labels_path, dimension_count=1)))
        if len(labels) != len(images):
            raise UserError(f"{images_path} has {len(images)} images, but {labels_path.name} has {len(labels)} labels")
    for image_number, (pixels, label) in enumerate(zip(images, labels, strict=True), 1):
        yield f"{images_path}, image {image_number}", Image.fromarray(pixels), label


def _read_idx(path: Path, dimension_count: int) -> np.ndarray:
    """Return the uint8 array in an IDX file. It is read in blocks, so that a corrupt shape allocates no memory."""
    expected_magic = _IDX_UINT8_MAGIC + bytes([dimension_count])
    shape_struct = struct.Struct(f">{dimension_count}I")
    try:
        with FileRange(path).open() as file:
            if file.read(len(expected_magic)) != expected_magic:
                raise UserError(f"{path} is not an IDX file of uint8 values with {dimension_count} dimension(s)")
            shape = shape_struct.unpack(file.read(shape_struct.size))
            content = bytearray()
            while len(content) <= math.prod(shape) and (block := file.read(_READ_BLOCK_BYTES)):
                content += block
            return np.frombuffer(content, np.uint8).reshape(shape)
    except (*DECOMPRESSION_ERRORS, struct.error, ValueError) as error:
        if is_io_failure(error):
            raise
        raise UserError(f"{path} is corrupt or truncated ({error})") from None


class _ImageTable:
    """A table as `datasets` writes it: an image is its bytes or its path, and a label may index the class names."""

    def __init__(self, path: Path, config: ImageColumnConfig) -> None:
        self._path = path
        self._file = ArrowFile(path)
        image_column = self._find_column("image_key", config.image_key, ("image", "img"))
        if image_column is None:
            raise UserError(f"{path} has no image column among {self._file.column_names}; set image_key")
        self._image_column = image_column
        self._label_column = self._find_column("label_key", config.label_key, ("label", "labels"))
        self._class_names = self._file.get_class_names(self._label_column)

    def read_class_names(self) -> list[str]:
        if self._class_names or self._label_column is None:
            return self._class_names or []
        batches = self._file.iter_batches([self._label_column])
        labels = {label for batch in batches for label in batch.column(0).to_pylist()}
        return [str(label) for label in sorted(labels - {None, NO_LABEL})]

    def iter_images(self) -> Iterator[LocatedImage]:
        columns = [self._image_column, self._label_column] if self._label_column else [self._image_column]
        for row_number, row in enumerate(self._file.iter_rows(columns), 1):
            image = self._resolve_image(row[self._image_column])
            yield f"{self._path}, row {row_number}", image, self._get_class_name(row.get(self._label_column or ""))

    def _find_column(self, key: str, explicit_name: str | None, default_names: Sequence[str]) -> str | None:
        """Return the column `explicit_name`, the value of the config key `key`, or else one of `default_names`."""
        candidates = [explicit_name.lower()] if explicit_name else default_names
        column = next((name for name in self._file.column_names if name.lower() in candidates), None)
        if explicit_name and column is None:
            raise UserError(f"{self._path} has no column {key}={explicit_name} among {self._file.column_names}")
        return column

    def _resolve_image(self, cell: Any) -> Path | bytes:
        """Return the bytes or the path in `cell`. Any other value gives empty bytes, which fail to decode."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return self._path.parent / cell
        return cell if isinstance(cell, bytes) else b""

    def _get_class_name(self, label: Any) -> str | None:
        if label is None or label == NO_LABEL:
            return None
        if not self._class_names:
            return str(label)
        if label >= len(self._class_names):
            raise UserError(f"{self._path} has the label {label}, but names for only {len(self._class_names)} classes")
        return self._class_names[label]
