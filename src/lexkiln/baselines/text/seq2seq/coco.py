"""Reading of images and their captions from files in the COCO captions format."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pydantic

from lexkiln.baselines.text.config import CaptioningConfig
from lexkiln.data.images.codec import IMAGE_SUFFIXES
from lexkiln.data.io.files import FileRange, find_files, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.overlap import remove_overlap
from lexkiln.data.labeled.splits import (
    assign_files_to_splits,
    ensure_dev_split,
    filter_data_files,
    require_nonempty_splits,
)
from lexkiln.data.labeled.tables import parse_json
from lexkiln.errors import UserError


class CaptionedImage(NamedTuple):
    """An image file and its one or more reference captions."""

    path: Path
    captions: list[str]


class _CocoImage(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    file_name: str


class _CocoAnnotation(pydantic.BaseModel, coerce_numbers_to_str=True):
    image_id: str
    caption: str


class _CocoFile(pydantic.BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]


def read_coco_splits(
    data: str | Path, config: CaptioningConfig, output_directory: Path, drop_counts: Counter[str]
) -> dict[str, list[CaptionedImage]]:
    """Return the captioned images of each split of `data`, ignoring files in `output_directory`."""
    splits = {
        name: [image for path in paths for image in _read_captioned_images(path, config, drop_counts)]
        for name, paths in _find_caption_files(data, config, output_directory).items()
    }
    remove_overlap(splits, config, drop_counts, lambda image: image.path.resolve())
    ensure_dev_split(splits, config.dev_fraction, lambda image: image.path.name, "images")
    require_nonempty_splits(splits, f"{data} has too few images with captions")
    return splits


def _find_caption_files(data: str | Path, config: CaptioningConfig, output_directory: Path) -> dict[str, list[Path]]:
    """Return the caption files of each split. A single file is the training split, whatever its name."""
    data_files = filter_data_files(find_files([data], output_directory))
    json_files = [path for path in data_files if get_content_suffix(path) == ".json"]
    # COCO keeps other annotations, such as bounding boxes, in the same directory.
    caption_files = [path for path in json_files if "caption" in path.name.lower()] or json_files
    if not caption_files:
        raise UserError(f"{data} contains no .json file; pass a COCO captions file or its directory")
    files_by_split: dict[str, list[Path]] = defaultdict(list)
    for path, split_name in assign_files_to_splits(caption_files, Path(data)).items():
        files_by_split[split_name if len(caption_files) > 1 else "train"].append(path)
    files_by_split |= {name: find_files([pattern]) for name, pattern in config.resolve_split_files(data).items()}
    if "train" not in files_by_split:
        raise UserError(f"{data} has no file with `train` in its name; pass the file itself, or set train_file")
    return files_by_split


def _read_captioned_images(path: Path, config: CaptioningConfig, drop_counts: Counter[str]) -> list[CaptionedImage]:
    """Return the images that the captions file `path` lists, and count those without a caption in `drop_counts`."""
    coco_file = _parse_coco_file(path, config, drop_counts)
    captions_by_id = _group_captions_by_image(path, coco_file)
    drop_counts["no_caption"] += sum(not captions for captions in captions_by_id.values())
    default_directory = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    image_directory = Path(config.images or default_directory).expanduser()
    paths_by_name = defaultdict(list)
    for image_path in find_files([image_directory]):
        if image_path.suffix.lower() in IMAGE_SUFFIXES:
            paths_by_name[image_path.name].append(image_path)
    return [
        CaptionedImage(_locate_image(image.file_name, paths_by_name, image_directory, path), captions_by_id[image.id])
        for image in coco_file.images
        if captions_by_id[image.id]
    ]


def _parse_coco_file(path: Path, config: CaptioningConfig, drop_counts: Counter[str]) -> _CocoFile:
    text = "".join(LineReader(FileRange(path), config, drop_counts).read_validated_lines())
    try:
        return _CocoFile.model_validate(parse_json(path, text))
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "top level"
        raise UserError(f"{path} is not a COCO captions file: {location}: {first_error['msg']}") from None


def _group_captions_by_image(path: Path, coco_file: _CocoFile) -> dict[str, list[str]]:
    """Return the nonempty captions of each image id in `coco_file`, which was read from `path`."""
    captions_by_id: dict[str, list[str]] = {image.id: [] for image in coco_file.images}
    if len(captions_by_id) < len(coco_file.images):
        duplicate_id, count = Counter(image.id for image in coco_file.images).most_common(1)[0]
        raise UserError(f"{path}: {count} images have the id {duplicate_id}; image ids must be unique")
    for annotation in coco_file.annotations:
        if annotation.image_id not in captions_by_id:
            raise UserError(f"{path}: a caption has the image_id {annotation.image_id}, which is not in `images`")
        if caption := annotation.caption.strip():
            captions_by_id[annotation.image_id].append(caption)
    return captions_by_id


def _locate_image(
    file_name: str, paths_by_name: Mapping[str, Sequence[Path]], image_directory: Path, captions_path: Path
) -> Path:
    """Return the only path that ends with `file_name`, which can include directories with either separator."""
    parts = Path(file_name.replace("\\", "/")).parts
    candidates = paths_by_name.get(parts[-1], []) if parts else []
    matches = [path for path in candidates if path.parts[-len(parts) :] == parts]
    if len(matches) != 1:
        raise UserError(
            f"{captions_path} names {file_name!r}, but {image_directory} contains {len(matches)} such files instead of "
            "one; set images to the directory of the images"
        )
    return matches[0]
