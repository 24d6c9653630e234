"""Reads images and their classes from WebDataset shards.

A shard is a tar file. A member's path up to the first dot of its name is the key of a sample, and the rest is its
extension: `n01/7.jpg` and `n01/7.cls` are the image and the class of the sample `n01/7`. Only images and labels are
read, into memory. Nothing is extracted, and other members, which may be pickles, are skipped.
"""

import contextlib
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

from lexkiln.data.images.codec import IMAGE_SUFFIXES, NO_LABEL
from lexkiln.data.io.decompression import DECOMPRESSION_ERRORS, is_io_failure, open_decompressed
from lexkiln.data.io.files import FileRange, get_content_suffix
from lexkiln.errors import UserError

UNLABELED_KEY = "unlabeled"  # This value of `label_key` ignores all labels.
_DEFAULT_LABEL_FIELDS = ("label", "labels", "cls", "class")
_BRACE_EXPRESSION = re.compile(r"\{(?:(?P<first>\d{1,9})\.\.(?P<last>\d{1,9})|(?P<choices>[^{},]*,[^{}]*))\}")
_METADATA_NAME = re.compile(r"(?:^|/)(?:__[^/]*__(?:$|/)|__MACOSX/|\.[^/]*$)")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_MAX_IMAGE_BYTES = 1 << 30
_MAX_LABEL_BYTES = 16 << 20
_READ_BLOCK_BYTES = 1 << 16


def is_shard_file(path: Path) -> bool:
    return get_content_suffix(path) in (".tar", ".tgz")


def iter_shard_names(name: str) -> Iterator[str]:
    """Yield the expansions of `{08..10}` and `{a,b}` in `name`, as a shell does, unless `name` exists as it is."""
    match = _BRACE_EXPRESSION.search(name)
    if match is None or Path(name).expanduser().exists():
        yield name
        return
    for value in match["choices"].split(",") if match["choices"] else _iter_range(match["first"], match["last"]):
        yield from iter_shard_names(name[: match.start()] + value + name[match.end() :])


def _iter_range(first: str, last: str) -> Iterator[str]:
    """Yield the numbers from `first` to `last`, with equal widths if either has a leading zero."""
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in (first, last))
    width = max(len(first), len(last)) if is_padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


class _Member(NamedTuple):
    key: str
    extension: str  # in lowercase, without the first dot
    read: Callable[[int], bytes]  # Takes the maximum size. It is valid only until the next member is reached.


@dataclass
class _Sample:
    """The members of a sample, without the content of its images."""

    extensions: set[str] = field(default_factory=set)
    label_files: dict[str, bytes] = field(default_factory=dict)  # by extension


class WebDatasetShard:
    """One shard. It is read twice, first for the labels, so the members of a sample need not be adjacent.

    `image_key` is the extension of the images. `label_key` is the extension of the labels, or a field of the `.json`.
    """

    def __init__(self, path: Path, image_key: str | None, label_key: str | None) -> None:
        self._path = path
        self._image_key = image_key.lower().removeprefix(".") if image_key else None
        self._label_key = label_key.lower().removeprefix(".") if label_key else None
        self._image_extensions: dict[str, str] = {}  # by sample key
        self._labels: dict[str, str] = {}  # by sample key
        for key, sample in self._read_samples().items():
            if extension := self._find_image_extension(key, sample):
                self._image_extensions[key] = extension
            if (extension or "cls" in sample.extensions) and (label := self._find_label(key, sample)) is not None:
                self._labels[key] = label
        if not self._image_extensions:
            raise UserError(f"{path} contains no images" + (f" with image_key={image_key}" if image_key else ""))
        if not self._labels and self._label_key not in (None, UNLABELED_KEY):
            raise UserError(f"{path} has no label_key={label_key}, either as an extension or as a field of a .json")

    def get_class_names(self) -> set[str]:
        return {label for key, label in self._labels.items() if key in self._image_extensions}

    def iter_images(self) -> Iterator[tuple[str, bytes, str | None]]:
        """Yield the location, the encoded image and the class of each sample. A missing image is empty bytes."""
        for key, extension, read in _iter_members(self._path):
            if self._image_extensions.get(key) == extension:
                yield f"{self._path}, member {key}.{extension}", read(_MAX_IMAGE_BYTES), self._labels.get(key)
        for key, label in self._labels.items():
            if key not in self._image_extensions:
                yield f"{self._path}, sample {key} (which has no image)", b"", label

    def _read_samples(self) -> dict[str, _Sample]:
        samples: dict[str, _Sample] = defaultdict(_Sample)
        label_extensions = (self._label_key, "json") if self._label_key else ("cls", "json", "txt")
        for key, extension, read in _iter_members(self._path):
            if extension in samples[key].extensions:
                raise UserError(f"{self._path} has two members named {key}.{extension}")
            samples[key].extensions.add(extension)
            if extension in label_extensions and self._label_key != UNLABELED_KEY:
                samples[key].label_files[extension] = read(_MAX_LABEL_BYTES)
        return samples

    def _find_image_extension(self, key: str, sample: _Sample) -> str | None:
        if self._image_key in sample.extensions:
            return self._image_key
        extensions = sorted(name for name in sample.extensions if PurePosixPath(f"_.{name}").suffix in IMAGE_SUFFIXES)
        if self._image_key and extensions:
            raise UserError(f"{self._path}, sample {key} has no image_key={self._image_key} among {extensions}")
        extensions = [name for name in extensions if "." not in name] or extensions  # `jpg` rather than `mask.png`
        if len(extensions) > 1:
            raise UserError(
                f"{self._path}, sample {key} has several images ({', '.join(extensions[:5])}); set image_key"
            )
        return extensions[0] if extensions else None

    def _find_label(self, key: str, sample: _Sample) -> str | None:
        """Return the class from the `label_key` or `.cls` member, or else from the `.json`, or else from the `.txt`."""
        files = sample.label_files
        extension = self._label_key or "cls"
        try:
            if extension in files and extension != "json":
                return _normalize_label(files[extension].decode("utf-8-sig"))
            if "json" in files and (label := self._find_json_label(json.loads(files["json"]))) is not None:
                return _normalize_label(label)
            text = files.get("txt", b"").decode("utf-8-sig").strip()
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self._path}, sample {key} has an invalid label: {error}") from None
        if text and not _INTEGER.fullmatch(text):
            raise UserError(
                f"{self._path}, member {key}.txt ({text[:40]!r}) may be a class or a caption; set label_key=txt for "
                f"classes, or label_key={UNLABELED_KEY} to ignore captions"
            )
        return _normalize_label(text)

    def _find_json_label(self, content: Any) -> Any:
        uses_default_fields = self._label_key in (None, "json")
        if not isinstance(content, dict):
            return content if uses_default_fields else None
        values = {name.lower(): value for name, value in content.items()}
        names = _DEFAULT_LABEL_FIELDS if uses_default_fields else (self._label_key,)
        return next((values[name] for name in names if name in values), None)


def _normalize_label(value: Any) -> str | None:
    """Return the class name in `value`, the same for `7`, `7.0` and `"07"`, or None if it is empty or NO_LABEL."""
    if isinstance(value, list | dict):
        raise ValueError(f"expected one class, got a {type(value).__name__} (label_key={UNLABELED_KEY} ignores labels)")
    name = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if _INTEGER.fullmatch(name):
        name = str(int(name))
    return None if name in ("", str(NO_LABEL)) else name


class _StrictTarInfo(tarfile.TarInfo):
    """Raises for a missing or invalid header, which `tarfile` takes for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


@contextlib.contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, *DECOMPRESSION_ERRORS) as error:
        if is_io_failure(error):
            raise
        raise UserError(f"{path} is corrupt or truncated, or is not a tar file ({error})") from None


def _open_shard(path: Path) -> IO[bytes]:
    return open_decompressed(path.open("rb"), ".gz", path) if path.suffix.lower() == ".tgz" else FileRange(path).open()


def _iter_members(path: Path) -> Iterator[_Member]:
    """Yield the members that belong to samples. Raise UserError unless the archive is complete."""

    def read_member(max_bytes: int) -> bytes:
        if not info.isfile():
            raise UserError(f"{path}, member {info.name} is a link; create the shard with `tar -h --hard-dereference`")
        if info.size > max_bytes:
            raise UserError(f"{path}, member {info.name} has {info.size:,} bytes, and the limit is {max_bytes:,}")
        with _report_corruption(path):
            return archive.extractfile(info).read()  # type: ignore[union-attr]

    with (
        _report_corruption(path),
        _open_shard(path) as file,
        tarfile.open(fileobj=file, mode="r:" if file.seekable() else "r|", tarinfo=_StrictTarInfo) as archive,
    ):
        for info in archive:
            directory, separator, name = info.name.removeprefix("./").rpartition("/")
            stem, _, extension = name.partition(".")
            if extension and not info.isdir() and not _METADATA_NAME.search(info.name):
                yield _Member(directory + separator + stem, extension.lower(), read_member)
        # A block of zeros ends an archive, so a zeroed header would otherwise hide every later member.
        while block := archive.fileobj.read(_READ_BLOCK_BYTES):
            if block.strip(b"\0"):
                raise tarfile.ReadError(f"data follows the end-of-archive marker at byte {archive.offset:,}")
