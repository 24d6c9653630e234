"""A directory that `lexkiln prepare` wrote: its manifest, its tokenizer and its two splits."""

import tempfile
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import pydantic

from lexkiln import storage
from lexkiln.config import FrozenModel
from lexkiln.data.io.remote import is_store_address, parse_directory
from lexkiln.data.prepared.shards import Shard, ShardedArray
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.storage import get_file_size, retry_io

if TYPE_CHECKING:
    from lexkiln.data.io.remote_path import RemotePath

MANIFEST_FILE = "manifest.json"
SHARDS_SUBDIRECTORY = "shards"
SPLIT_NAMES = ("train", "validation")


class ImageDatasetMetadata(FrozenModel):
    """The properties of an image dataset from which a model's defaults are inferred."""

    labels: list[str]
    channels: int  # 1 if every image is grayscale.
    typical_side: int  # The mean length of the shorter side, in pixels.
    # Omitted if the records are uncompressed, because releases that cannot decode JPEG records reject the key.
    jpeg_quality: int | None = pydantic.Field(None, exclude_if=lambda quality: quality is None)


class DatasetManifest(FrozenModel):
    """The content of manifest.json. It is written last, so its presence marks the dataset as complete."""

    kind: Literal["text", "images"]
    dtype: Literal["<u1", "<u2", "<u4"]
    documents_in: int
    documents_out: int
    dropped: dict[str, int]  # The number of dropped documents, by reason.
    splits: dict[str, list[Shard]]
    tokens: int = 0  # The number of tokens, without separators.
    text_bytes: int = 0
    tokenizer: str | None = None  # The tokenizer's fingerprint.
    tail_split: bool = False  # Earlier releases set this if the only document's tail is the validation split.
    images: ImageDatasetMetadata | None = None

    def save(self, directory: Path) -> None:
        version = storage.JPEG_DATA_VERSION if self.images and self.images.jpeg_quality else None
        storage.write_versioned(directory / MANIFEST_FILE, "data", self.model_dump(), version)


class PreparedDataset:
    """A complete prepared dataset. Opening it checks the manifest and the file sizes, and reads no shard.

    `directory` may be an fsspec address. The attribute is then a `RemotePath`.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = parse_directory(directory)
        self.shard_directory = self.directory / SHARDS_SUBDIRECTORY
        self._remote_directory = cast("RemotePath", self.directory) if is_store_address(directory) else None
        if self._remote_directory:
            if not (self.directory / MANIFEST_FILE).exists():
                raise UserError(
                    f"{directory} is not prepared data (it has no {MANIFEST_FILE}); "
                    "copy the whole output directory of `lexkiln prepare` there"
                )
        elif get_file_size(self.directory) is None:
            raise UserError(f"no such directory: {directory}")
        elif not is_prepared_dataset(self.directory):
            is_unfinished = self.shard_directory.exists()
            remedy = (
                "run the same `lexkiln prepare` again to finish it"
                if is_unfinished
                else "create it with `lexkiln prepare`"
            )
            raise UserError(f"{directory} is not prepared data (it has no {MANIFEST_FILE}); {remedy}")
        try:
            content = retry_io(lambda: storage.read_versioned(self.directory / MANIFEST_FILE, "data"))
            self.manifest = DatasetManifest.model_validate(content)
        except pydantic.ValidationError:
            raise UserError(f"{self.directory / MANIFEST_FILE} is damaged; prepare the data again") from None
        # The content is verified when it is read.
        if self._remote_directory:
            _verify_remote_sizes(self._remote_directory / SHARDS_SUBDIRECTORY, tuple(self.shards))
        else:
            for shard in self.shards:
                shard.verify_sizes(self.shard_directory)

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.manifest.splits.values() for shard in shards]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._remote_directory:
            tokenizer = _load_remote_tokenizer(self._remote_directory / "tokenizer")
        else:
            tokenizer = Tokenizer.load(self.directory / "tokenizer")
        if tokenizer.fingerprint != self.manifest.tokenizer:
            raise UserError(
                f"the tokenizer in {self.directory} is not the one that its shards were made with (fingerprint "
                f"{tokenizer.fingerprint}, expected {self.manifest.tokenizer}); restore it, or prepare the data again"
            )
        return tokenizer

    @property
    def fingerprint(self) -> str:
        """A hash of the content alone, so a run can resume after the directory has moved."""
        checksums = [[shard.checksum for shard in self.manifest.splits[split]] for split in SPLIT_NAMES]
        return storage.compute_fingerprint([self.manifest.tokenizer, checksums])

    def open_split(self, name: str) -> ShardedArray:
        return ShardedArray(self.shard_directory, self.manifest.splits[name], self.manifest.dtype)


@cache  # A recipe with stages opens each dataset many times.
def _verify_remote_sizes(shard_directory: RemotePath, shards: tuple[Shard, ...]) -> None:
    listed_sizes = shard_directory.list_files()
    for shard in shards:
        shard.verify_sizes(cast(Path, shard_directory), listed_sizes)


def _load_remote_tokenizer(directory: RemotePath) -> Tokenizer:
    names = [name for name in directory.list_files() if "/" not in name]
    if not names:
        raise UserError(f"{directory} is missing; copy the whole output directory of `lexkiln prepare`")
    with tempfile.TemporaryDirectory(prefix="lexkiln-") as local_directory:
        for name in names:
            (directory / name).download(Path(local_directory) / name)
        return Tokenizer.load(local_directory)


def is_prepared_dataset(name: str | Path) -> bool:
    """Return True if the path or fsspec address `name` holds prepared data."""
    if is_store_address(name):
        try:
            return (parse_directory(name) / MANIFEST_FILE).exists()
        except UserError:  # It may be a glob of raw files. Their reader reports any other problem.
            return False
    directory = Path(name).expanduser()
    return all(get_file_size(directory / entry) is not None for entry in (MANIFEST_FILE, SHARDS_SUBDIRECTORY))
