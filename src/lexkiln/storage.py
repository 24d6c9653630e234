"""File system primitives: atomic writes, versioned JSON files, I/O retries, checksums and directory locks."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import xxhash

from lexkiln.errors import RunError, UserError
from lexkiln.file_locks import is_locked as is_locked
from lexkiln.file_locks import lock_directory as lock_directory

# Increment a format's version whenever an older reader would misread the new files. See docs/formats.md.
FORMAT_VERSIONS = {"data": 1, "run": 1, "checkpoint": 1, "task": 1, "baseline": 1}
# A file has one of these later versions only if it needs it, so that earlier releases still open all other files.
JPEG_DATA_VERSION = 2
_LATER_FORMAT_VERSIONS = {"data": (JPEG_DATA_VERSION,)}
RUN_FILE = "run.json"
TASK_FILE = "lexkiln_task.json"  # written to a fine-tuned run and to its export
PARTIAL_SUFFIX = ".partial"
STAGING_DIRECTORY = "lexkiln-incomplete"  # see create_directory_atomically
STARTUP_DIRECTORY = ".startup"  # written by the ranks of a run before they have locked its directory
IO_RETRY_DELAYS = (0.1, 0.5, 2.0, 8.0)  # in seconds
_TRANSIENT_ERRNOS = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, None}  # safetensors sets no errno
_SHARED_FILE_TIMEOUT_SECONDS = 900
_POLL_INTERVAL_SECONDS = 0.2
_CHECKSUM_BLOCK_BYTES = 1 << 20
_CHECKPOINT_REFERENCE = re.compile(
    r"(?P<run>.+?)/?(?:@(?P<step>\d{1,18}|best)|/checkpoints/step-(?P<directory_step>\d{1,18}))", re.IGNORECASE
)
_STAGED_NAMES_FILE = ".staged-names.json"
# Matches the lock files, the lost+found directory of an ext4 mount point, and the paths from make_temporary_path.
_IGNORED_ENTRY = re.compile(r"\.lock(\.lease.*)?|lost\+found|.+\.[0-9a-f]{12}\.partial|(run|source)\.json\.partial")


def sync_path(path: Path) -> None:
    """Flush the contents of a file, or the entries of a directory, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_temporary_path(path: Path) -> Path:
    """Return a unique temporary path next to `path`.

    The name is random because a worker that was presumed dead may still be writing the same file.
    """
    return path.with_name(f"{path.name}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` atomically with `text` as UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file at `path` atomically."""
    temporary_path = make_temporary_path(path)
    try:
        temporary_path.write_bytes(content)
        sync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_file(source: Path, destination: Path) -> None:
    """Replace the file `destination` atomically with a copy of `source`, and create its directory if necessary."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(destination)
    try:
        shutil.copyfile(source, temporary_path)
        sync_path(temporary_path)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def retry_io[Result](operation: Callable[[], Result]) -> Result:
    """Return `operation()`, retrying it after a transient OSError. The last attempt's error propagates.

    `operation` must open its file itself, because a stale NFS handle never recovers.
    """
    for delay in IO_RETRY_DELAYS:
        try:
            return operation()
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRNOS:
                raise
        time.sleep(delay)
    return operation()


def get_file_size(path: Path) -> int | None:
    """Return the size of `path` in bytes, or None if it does not exist.

    `Path.exists` returns False for every OSError, and so would report an I/O error as a missing file.
    """
    try:
        return retry_io(path.stat).st_size
    except FileNotFoundError, NotADirectoryError:
        return None


def read_byte_range(path: Path, offset: int, size: int) -> bytes:
    """Return `size` bytes of `path` from `offset`, or fewer at the end of the file. No descriptor stays open."""

    def read_once() -> bytes:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, offset)
            while len(content) < size:
                remainder = os.pread(descriptor, size - len(content), offset + len(content))
                if not remainder:
                    break
                content += remainder
            return content
        except OSError as error:
            error.filename = str(path)  # pread only knows the descriptor
            raise
        finally:
            os.close(descriptor)

    return retry_io(read_once)


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, or none if it does not exist.

    `Path.glob` and `Path.exists` suppress every OSError, so they would report a transient failure as a missing file.
    """

    def list_entries() -> list[Path]:
        try:
            return sorted(directory.iterdir())
        except FileNotFoundError, NotADirectoryError:
            return []

    return retry_io(list_entries)


class SharedFileTimeoutError(RunError):
    """The first node of a job did not write a file for which the other nodes wait."""


def wait_for_text_file(path: Path) -> str:
    """Return the text of `path` once the first node has written it, or raise SharedFileTimeoutError.

    The parent directory is listed on each poll, because that invalidates NFS's negative lookup cache.
    """
    deadline = time.monotonic() + _SHARED_FILE_TIMEOUT_SECONDS
    while path not in path.parent.iterdir():
        if time.monotonic() > deadline:
            raise SharedFileTimeoutError(
                f"the first node did not write {path} within {_SHARED_FILE_TIMEOUT_SECONDS} seconds; "
                "check that its directory is on a file system that all nodes share"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return path.read_text("utf-8")


def write_json(path: Path, content: Any) -> None:
    """Replace the file at `path` atomically with `content` as JSON."""
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Return the JSON value in `path`, or raise UserError if the file is malformed."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def write_versioned(path: Path, format_name: str, content: dict[str, Any], version: int | None = None) -> None:
    """Write `content` as JSON, preceded by `format_name` and `version`, by default that in `FORMAT_VERSIONS`."""
    version = version or FORMAT_VERSIONS[format_name]
    write_json(path, {"format": f"lexkiln-{format_name}", "version": version, **content})


class NewerFormatError(UserError):
    """The file has a newer format version than this release reads. Callers must not treat it as corrupt."""


def read_versioned(path: Path, format_name: str) -> dict[str, Any]:
    """Return the content that `write_versioned` stored in `path`, after checking its format name and version."""
    content = read_json(path)
    if not isinstance(content, dict) or content.pop("format", None) != f"lexkiln-{format_name}":
        raise UserError(f"{path} is not a lexkiln {format_name} file")
    version = content.pop("version", None)
    if version not in (FORMAT_VERSIONS[format_name], *_LATER_FORMAT_VERSIONS.get(format_name, ())):
        raise NewerFormatError(f"{path} has {format_name} format version {version}, which needs a newer lexkiln")
    return content


def compute_checksum(blocks: Iterable[bytes]) -> str:
    """Return the XXH3-128 hex digest of the concatenation of `blocks`."""
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def compute_file_checksum(path: Path, start: int = 0, stop: int | None = None) -> str:
    """Return the checksum of the bytes of `path` from `start` to `stop` (by default, the end)."""
    return compute_checksum(_iter_file_blocks(path, start, stop))


def _iter_file_blocks(path: Path, start: int, stop: int | None) -> Iterator[bytes]:
    remaining_bytes = (path.stat().st_size if stop is None else stop) - start
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(remaining_bytes, _CHECKSUM_BLOCK_BYTES)):
            yield block
            remaining_bytes -= len(block)


def compute_fingerprint(content: Any) -> str:
    """Return a 64-bit hex digest of the JSON-serializable `content`, independent of the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def split_checkpoint_reference(source: str | Path) -> tuple[str | Path, int | Literal["best"] | None]:
    """Return the run and the step in `RUN@STEP`, `RUN@best` or a checkpoint's path. Any other source has no step."""
    path = Path(source).expanduser()
    match = _CHECKPOINT_REFERENCE.fullmatch(str(path.resolve() if path.exists() else path))
    if not match or (match["step"] and path.exists()) or not (Path(match["run"]) / RUN_FILE).is_file():
        return source, None
    step = (match["step"] or match["directory_step"]).lower()
    return Path(match["run"]), "best" if step == "best" else int(step)


def get_shortest_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the last N components of each of the distinct `paths`, for the smallest N that keeps them distinct."""
    depth = next(depth for depth in itertools.count(1) if len({path.parts[-depth:] for path in paths}) == len(paths))
    return ["/".join(path.parts[-depth:]) for path in paths]


def list_contents(directory: Path) -> list[Path]:
    """Return the entries of `directory`, without those that an interrupted lexkiln command left behind."""
    staged_names_path = directory / STAGING_DIRECTORY / _STAGED_NAMES_FILE
    staged_names = read_json(staged_names_path) if staged_names_path.exists() else ()
    ignored_names = {STAGING_DIRECTORY, STARTUP_DIRECTORY, *staged_names}
    return [
        path
        for path in list_directory(directory)
        if path.name not in ignored_names and not _IGNORED_ENTRY.fullmatch(path.name)
    ]


def require_empty_directory(output_directory: Path, ignore: Collection[Path] = ()) -> None:
    """Raise UserError if `output_directory` has any contents other than the paths in `ignore`."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"{output_directory} is a file, but --out must be a directory")
    if any(path not in ignore for path in list_contents(output_directory)):
        raise UserError(f"the output directory {output_directory} is not empty; empty it, or use a different --out")


@contextlib.contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move into the empty `output_directory` once the block has succeeded.

    The staging directory is inside `output_directory`, because a mount point cannot be replaced by a rename. If the
    process is killed, it marks the output as incomplete, and the next attempt removes it along with any files that
    were already moved.
    """
    did_exist = output_directory.exists()
    staging_directory = output_directory / STAGING_DIRECTORY
    with contextlib.ExitStack() as cleanup, lock_directory(staging_directory):
        # The callbacks run after the lock is released: NFS cannot remove a directory in which a file is open.
        if not did_exist:
            cleanup.callback(_remove_if_empty, output_directory)
        cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        _discard_staged_files(output_directory)
        require_empty_directory(output_directory)
        files_directory = staging_directory / "files"
        files_directory.mkdir()
        try:
            yield files_directory
            _move_staged_files(files_directory, output_directory)
        finally:
            _discard_staged_files(output_directory)


def _move_staged_files(files_directory: Path, output_directory: Path) -> None:
    # transformers recognizes a model by config.json, so that file is moved last.
    paths = sorted(files_directory.iterdir(), key=lambda path: path.name == "config.json")
    staged_names_path = output_directory / STAGING_DIRECTORY / _STAGED_NAMES_FILE
    for path in paths:
        sync_path(path)
    write_json(staged_names_path, [path.name for path in paths])
    for path in paths:
        path.rename(output_directory / path.name)
    sync_path(output_directory)
    staged_names_path.unlink()


def _discard_staged_files(output_directory: Path) -> None:
    """Remove the files of an incomplete attempt, whether they are still staged or were already moved."""
    staging_directory = output_directory / STAGING_DIRECTORY
    staged_names_path = staging_directory / _STAGED_NAMES_FILE
    if staged_names_path.exists():
        moved_names = read_json(staged_names_path)
        for path in list_directory(output_directory):
            if path.name in moved_names:
                _remove_path(path)
        staged_names_path.unlink()
    shutil.rmtree(staging_directory / "files", ignore_errors=True)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
