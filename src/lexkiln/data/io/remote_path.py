"""A path in a remote store, whose requests are retried and whose reads resume where they failed."""

import contextlib
import io
import re
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.http import HTTPFileSystem, HTTPStreamFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize
from upath.extensions import ProxyUPath
from upath.types import StatResultType

from lexkiln import hub, network, storage
from lexkiln.errors import RunError, UserError

_HUB_COMMIT_URL = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")
_BUFFER_BYTES = 1 << 16
# Without range requests, each work unit downloads all the bytes before its own, so the total grows quadratically.
_MAX_SKIPPED_BYTES = 128 << 20


class MissingObjectError(UserError):
    """The store has answered that a file does not exist."""


def call_remote_store[Result](function: Callable[[], Result], url: str, verb: str = "fetch") -> Result:
    """Return `function()`, which accesses `url`. It raises only UserError or RunError, and no parser's error."""
    if url.startswith("hf://"):
        repository_type: hub.RepositoryType = "dataset" if url.startswith("hf://datasets/") else "model"
        repository = "/".join(url.removeprefix("hf://").removeprefix("datasets/").split("/")[:2])
        return hub.call_hub(function, repository, repository_type)
    try:
        return network.call_with_retries(function, url, verb)
    except UserError, RunError:
        raise
    except Exception as error:  # File systems share no base class for their errors.
        status = network.get_http_status(error)
        reason = network.describe_error(error)
        is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or isinstance(error, PermissionError)
        if is_denied or network.has_botocore_cause(error, "NoCredentialsError", "PartialCredentialsError"):
            raise UserError(f"access to {url} is denied ({reason}); put credentials in fsspec's config") from error
        if status == HTTPStatus.NOT_FOUND or (status is None and isinstance(error, FileNotFoundError)):
            raise MissingObjectError(f"no such file or directory: {url}") from error
        error_type = UserError if status or isinstance(error, ValueError | ImportError) else RunError
        raise error_type(f"{url} cannot be opened: {reason}") from error


class RemotePath(ProxyUPath):
    """A remote file or directory that can be read like a `pathlib.Path`, and has methods for whole-file transfers."""

    @property
    def fs(self) -> AbstractFileSystem:
        return _RetryingFileSystem(self.__wrapped__.fs, is_immutable=bool(_HUB_COMMIT_URL.match(str(self))))

    def stat(self, *, follow_symlinks: bool = True) -> StatResultType:
        return call_remote_store(self.__wrapped__.stat, str(self))

    def open(self, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"got mode={mode!r} for the remote file {self}, expected 'rb'")
        return io.BufferedReader(_ResumingReader(self), _BUFFER_BYTES)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Return False only if the store says so. fsspec's `exists` also returns False after a failed request."""
        try:
            self._call_store(lambda file_system, path: file_system.info(path))
        except MissingObjectError:
            return False
        return True

    def read_bytes(self) -> bytes:
        return self._call_store(lambda file_system, path: file_system.cat_file(path))

    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` with one request, or fewer at the end of the file."""
        return self._call_store(lambda file_system, path: file_system.cat_file(path, start=offset, end=offset + size))

    def list_files(self) -> dict[str, int]:
        """Return the size of every file below this directory, by its relative path."""

        def list_sizes(file_system: AbstractFileSystem, path: str) -> dict[str, int]:
            prefix = path.rstrip("/") + "/"
            entries = file_system.find(path, detail=True).items()
            # Some tools create an empty object whose name ends in a slash for each directory.
            return {name.removeprefix(prefix): entry["size"] for name, entry in entries if not name.endswith("/")}

        return self._call_store(list_sizes)

    def download(self, destination: Path) -> None:
        """Write this file to the local path `destination`. An interrupted download leaves a part of it there."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._call_store(lambda file_system, path: file_system.get_file(path, str(destination)))

    def upload(self, source: Path) -> None:
        """Replace this file with the local file `source`. An object store shows it only once it is complete."""

        def put_file(file_system: AbstractFileSystem, path: str) -> None:
            if isinstance(file_system, LocalFileSystem):
                storage.copy_file(source, Path(path))
            else:
                file_system.put_file(str(source), path)

        self._call_store(put_file, "write")

    def delete_files(self, names: Sequence[str]) -> None:
        """Delete those of the files `names` in this directory that exist."""

        def delete(file_system: AbstractFileSystem, path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                file_system.rm([f"{path}/{name}" for name in names])

        if names:
            self._call_store(delete, "delete from")

    def _call_store[Result](self, function: Callable[[AbstractFileSystem, str], Result], verb: str = "fetch") -> Result:
        """Return `function(file_system, path)`. Listings are not cached, because other nodes write to the store."""
        url = str(self)
        return call_remote_store(lambda: function(*fsspec.url_to_fs(url, use_listings_cache=False)), url, verb)


class _RetryingFileSystem(AbstractFileSystem):
    """The metadata operations of the file system `target`, with retries."""

    cachable = False

    def __init__(self, target: AbstractFileSystem, is_immutable: bool) -> None:
        super().__init__()
        self._target = target
        self._is_immutable = is_immutable

    def invalidate_cache(self, path: str | None = None) -> None:
        if not self._is_immutable:  # Listing a commit again for each file would reach the hub's rate limit.
            self._target.invalidate_cache(path)

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        return call_remote_store(lambda: self._target.info(path, **options), path)

    def checksum(self, path: str) -> int:
        if isinstance(self._target, HTTPFileSystem):  # A redirect may lead to another signed URL each time.
            return int(tokenize(self.info(path) | {"url": path}), 16)
        return call_remote_store(lambda: self._target.checksum(path), path)


class _ResumingReader(io.RawIOBase):
    """Reads a remote file. After a transient error it opens the file again and continues at the same offset."""

    def __init__(self, path: RemotePath) -> None:
        self._file: Any = None
        self._path = path.__wrapped__
        self._size = path.stat().st_size
        self._offset = 0
        self._last_read_end = 0
        self._is_streaming = False  # True for an HTTP server without range requests

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        byte_count = min(len(buffer), self._size - self._offset)
        if byte_count <= 0:
            return 0
        block = call_remote_store(lambda: self._read_block(byte_count), str(self._path))
        buffer[: len(block)] = block
        self._offset += len(block)
        self._last_read_end = self._offset
        return len(block)

    def close(self) -> None:
        self._close_file()
        super().close()

    def _read_block(self, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes at the current offset. An error closes the file, so a retry reopens it."""
        try:
            if self._file is None or (self._is_streaming and self._file.tell() > self._offset):
                self._close_file()
                options = {"block_size": 0} if self._is_streaming else {}
                self._file = self._path.fs.open(self._path.path, **options)
                self._is_streaming = isinstance(self._file, HTTPStreamFile)
            self._seek_to_offset()
            return self._read_nonempty(byte_count)
        except Exception as error:
            self._close_file()
            # fsspec has no exception type for a server without range requests.
            if isinstance(error, ValueError) and "range requests" in str(error) and not self._is_streaming:
                self._is_streaming = True
                return self._read_block(byte_count)
            raise

    def _seek_to_offset(self) -> None:
        if not self._is_streaming:
            self._file.seek(self._offset)
        elif self._offset - self._file.tell() > _MAX_SKIPPED_BYTES and self._offset != self._last_read_end:
            raise UserError(
                f"the server of {self._path} does not support range requests, which reading beyond "
                f"{_MAX_SKIPPED_BYTES >> 20} MB needs; download the file first"
            )
        while (gap := self._offset - self._file.tell()) > 0:
            self._read_nonempty(min(gap, _BUFFER_BYTES))

    def _read_nonempty(self, byte_count: int) -> bytes:
        if not (block := self._file.read(byte_count)):
            raise ConnectionError(f"the response ended at byte {self._file.tell()} of {self._size}")
        return block

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
