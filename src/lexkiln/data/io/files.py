"""Expands input paths, directories and globs into files, and opens them with transparent decompression."""

import glob
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lexkiln import storage
from lexkiln.data.io.decompression import DECOMPRESSORS, open_decompressed
from lexkiln.data.io.remote import find_remote_files, is_remote
from lexkiln.errors import UserError

JSON_SUFFIXES = {".jsonl", ".json", ".ndjson"}
DATASETS_METADATA_FILES = {"state.json", "dataset_info.json", "dataset_dict.json"}
_READ_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileRange:
    """The bytes from `start` to `stop` of an uncompressed file, or any whole file if `stop` is None."""

    path: Path
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        """The length of the range in bytes, before decompression."""
        return (self.path.stat().st_size if self.stop is None else self.stop) - self.start

    def open(self) -> IO[bytes]:
        """Return a binary stream. A whole file is streamed and decompressed; a partial range is read into memory."""
        if self.stop is None:
            file = self.path.open("rb")
            suffix = get_compression_suffix(self.path)
            return open_decompressed(file, suffix, self.path) if suffix else file
        with self.path.open("rb") as file:
            file.seek(self.start)
            return io.BytesIO(file.read(self.size))

    def compute_checksum(self) -> str:
        """Return a checksum of the range. A remote file's is based on its metadata, to avoid a second download."""
        if file_system := getattr(self.path, "fs", None):
            return f"{file_system.checksum(str(self.path)):x} {self.start} {self.size}"
        return storage.compute_file_checksum(self.path, self.start, self.stop)

    def format_location(self, line_number: int) -> str:
        """Return `PATH, line N` for a `line_number` that is relative to the range.

        This reads all the bytes before the range to count their lines, so call it only to report an error.
        """
        with self.path.open("rb") as file:
            while block := file.read(min(self.start - file.tell(), _READ_BLOCK_BYTES)):
                line_number += block.count(b"\n")
        return f"{self.path}, line {line_number}"


def get_compression_suffix(path: Path) -> str:
    """Return the lowercase compression suffix of `path`, such as `.gz`, or an empty string if it has none."""
    suffix = path.suffix.lower()
    return suffix if suffix in DECOMPRESSORS else ""


def get_content_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` without any compression suffix: `.jsonl` for `a.JSONL.gz`."""
    return (path.with_suffix("") if get_compression_suffix(path) else path).suffix.lower()


def find_corpus_files(inputs: Sequence[str | Path], excluded_directory: Path | None = None) -> list[Path]:
    """Return the files of the local `inputs`, as `find_files` does, followed by those of URLs and `datasets:` names.

    From a directory that `save_to_disk` of `datasets` wrote, only the data files of the train split are returned.
    """
    local_inputs = [name for name in inputs if not is_remote(name)]
    remote_files = [file for name in inputs if is_remote(name) for file in find_remote_files(str(name))]
    local_files = find_files(local_inputs, excluded_directory) if local_inputs or not remote_files else []
    files = _filter_saved_dataset_files(list(dict.fromkeys(local_files + remote_files)))
    if not files:
        raise UserError(f"{inputs[0]} has no train split; pass the directory of the split to read")
    return files


def _filter_saved_dataset_files(files: list[Path]) -> list[Path]:
    """Return `files` without the metadata, `map` caches and non-train splits of `save_to_disk` directories."""
    dataset_directories = {path.parent for path in files if path.name == "state.json"}
    dataset_dict_directories = {path.parent for path in files if path.name == "dataset_dict.json"}

    def is_excluded(path: Path) -> bool:
        directory = path.parent
        is_split = directory in dataset_directories and directory.parent in dataset_dict_directories
        if is_split and directory.name != "train":
            return True
        is_saved_dataset = directory in dataset_directories or directory in dataset_dict_directories
        return is_saved_dataset and (path.name in DATASETS_METADATA_FILES or path.name.startswith("cache-"))

    return [path for path in files if not is_excluded(path)]


def find_files(inputs: Sequence[str | Path], excluded_directory: Path | None = None) -> list[Path]:
    """Return each file that the paths, directories and globs in `inputs` match, once.

    The order does not depend on the file system. Directory searches skip hidden entries and `excluded_directory`.
    """
    files_by_target: dict[Path, Path] = {}
    excluded = excluded_directory.resolve() if excluded_directory else None
    skipped_directories = frozenset([excluded] if excluded else [])
    for name in inputs:
        path = Path(name).expanduser()
        matches = expand_glob(path)
        if excluded and matches != [path]:  # A glob may match the output of an earlier attempt.
            matches = [match for match in matches if not match.resolve().is_relative_to(excluded)]
        if not matches:
            raise UserError(f"no such file or directory: {name}")
        files = [file for match in matches for file in _iter_files(match, skipped_directories)]
        if not files:
            raise UserError(f"{name} contains no files")
        for file in files:
            # A symlink keeps its name, which may have a suffix or a class. Its target only identifies duplicates.
            files_by_target.setdefault(file.resolve(), file.absolute())
    if not files_by_target:
        raise UserError("no input was given")
    return list(files_by_target.values())


def expand_glob(path: Path) -> list[Path]:
    """Return `[path]` if it exists, and otherwise its sorted matches as a recursive glob pattern."""
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


def _iter_files(path: Path, skipped_directories: frozenset[Path]) -> Iterator[Path]:
    """Yield the files at or below `path`. Ancestors are added to `skipped_directories` to break symlink cycles."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is not a regular file; it may be a pipe or a broken symlink")
    elif path.resolve() not in skipped_directories:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _iter_files(child, skipped_directories | {path.resolve()})
