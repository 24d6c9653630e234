"""A bounded disk cache of chunks of remote files, which all processes of one user on a node share.

Training reads a few kilobytes at a time from random positions. While the data fits, fetching a whole chunk for each
miss soon makes every read local. If it does not fit, no replacement policy raises the hit rate, and replacing a chunk
at each miss would multiply the traffic by a hundred. So a full cache replaces only chunks that have long been unused,
and the reader fetches just the bytes that it needs.

A chunk's key selects one of many buckets. Each is a small directory with its own lock and an equal part of the
capacity, so the cost of a miss does not grow with the cache.
"""

import contextlib
import functools
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import filelock
import xxhash

from lexkiln import storage
from lexkiln.errors import UserError

log = logging.getLogger(__name__)

DIRECTORY_VARIABLE = "LEXKILN_CACHE_DIRECTORY"
SIZE_VARIABLE = "LEXKILN_CACHE_GB"
CACHE_CHUNK_BYTES = 1 << 20
_DEFAULT_SIZE_GB = 10
_MAX_SIZE_GB = 1e6
_BUCKET_BYTES = 128 * CACHE_CHUNK_BYTES
_MIN_IDLE_SECONDS = 3600  # So the chunks that are downloaded in an hour never exceed the capacity.
_BUCKET_NAME = re.compile(r"bucket-(\d+)")
_CHUNK_SUFFIX = ".chunk"
_INCOMING_FILE = "incoming"


class ChunkCache:
    """At most `capacity_bytes` of chunks in `directory`. The caller verifies what it reads, so nothing is synced."""

    def __init__(self, directory: Path, capacity_bytes: int) -> None:
        self._directory = directory
        self._bucket_count = max(1, math.ceil(capacity_bytes / _BUCKET_BYTES))
        self._bucket_bytes = capacity_bytes // self._bucket_count
        self._has_warned = False
        for path in storage.list_directory(directory):  # An earlier process may have had a larger capacity.
            if (match := _BUCKET_NAME.fullmatch(path.name)) and int(match[1]) >= self._bucket_count:
                shutil.rmtree(path, ignore_errors=True)

    def read(self, key: str, offset: int, size: int, chunk_size: int, fetch_chunk: Callable[[], bytes]) -> bytes | None:
        """Return `size` bytes from `offset` in the chunk `key`, or None if it is absent and there is no room for it.

        If several processes miss the same chunk, one of them calls `fetch_chunk` and the others wait for it.
        """
        path = self._get_path(key)
        try:
            if (content := _read_if_cached(path, offset, size)) is not None:
                return content
            path.parent.mkdir(exist_ok=True)
            with filelock.FileLock(path.parent / ".lock", fallback_to_soft=False):
                if (content := _read_if_cached(path, offset, size)) is not None:
                    return content
                if not self._make_room(path.parent, chunk_size):
                    return None
                chunk = fetch_chunk()
                (path.parent / _INCOMING_FILE).write_bytes(chunk)
                (path.parent / _INCOMING_FILE).replace(path)
                return chunk[offset : offset + size]
        except OSError as error:  # A full or failing local disk must not end the run.
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"Cannot use the cache in {self._directory} ({error}); set {DIRECTORY_VARIABLE}")
            return None

    def discard(self, key: str) -> None:
        self._get_path(key).unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        bucket_index = xxhash.xxh3_64_intdigest(key.encode()) % self._bucket_count
        return self._directory / f"bucket-{bucket_index}" / f"{key}{_CHUNK_SUFFIX}"

    def _make_room(self, bucket: Path, chunk_size: int) -> bool:
        """Delete the least recently used chunks that may be replaced, and return True if `chunk_size` bytes fit."""
        chunks = []
        for entry in os.scandir(bucket):
            if entry.name.endswith(_CHUNK_SUFFIX):
                with contextlib.suppress(FileNotFoundError):  # `discard` takes no lock.
                    chunks.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        used_bytes = sum(size for _, size, _ in chunks)
        for last_use_time, size, name in sorted(chunks):
            is_replaceable = time.time() - last_use_time > _MIN_IDLE_SECONDS or used_bytes > self._bucket_bytes
            if used_bytes + chunk_size <= self._bucket_bytes or not is_replaceable:
                break
            (bucket / name).unlink(missing_ok=True)
            used_bytes -= size
        return used_bytes + chunk_size <= self._bucket_bytes


def _read_if_cached(path: Path, offset: int, size: int) -> bytes | None:
    try:
        os.utime(path)  # The access time is not reliable, because most file systems are mounted with relatime.
        return storage.read_byte_range(path, offset, size)
    except FileNotFoundError:
        return None


def open_chunk_cache() -> ChunkCache:
    """Return the cache that the environment selects. By default it is in the temporary directory, which is local."""
    raw_size = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_SIZE_GB)
    try:
        size_gb = float(raw_size.strip().upper().removesuffix("B").removesuffix("G"))
    except ValueError:
        size_gb = math.nan
    if not 0 <= size_gb <= _MAX_SIZE_GB:
        raise UserError(f"{SIZE_VARIABLE}={raw_size} should be a number of gigabytes from 0 to {_MAX_SIZE_GB:,.0f}")
    parent = Path(os.environ.get(DIRECTORY_VARIABLE) or tempfile.gettempdir()).expanduser()
    return _create_cache(parent / f"lexkiln-chunks-{os.getuid()}", int(size_gb * 1e9))


@functools.cache
def _create_cache(directory: Path, capacity_bytes: int) -> ChunkCache:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():  # Its owner could read and replace the data.
        raise UserError(f"the cache directory {directory} belongs to another user; set {DIRECTORY_VARIABLE}")
    return ChunkCache(directory, capacity_bytes)


class CachedFile:
    """Reads ranges of a remote file of `size` bytes through the cache. `key` must identify its content."""

    def __init__(self, fetch_range: Callable[[int, int], bytes], size: int, key: str) -> None:
        self._fetch_range = fetch_range  # takes an offset and a size
        self._size = size
        self._key = key
        self._cache = open_chunk_cache()

    def read(self, offset: int, size: int) -> bytes:
        pieces = []
        for chunk_start in _list_chunk_starts(offset, size):
            start = max(offset, chunk_start)
            piece_size = min(offset + size, chunk_start + CACHE_CHUNK_BYTES) - start
            chunk_size = min(CACHE_CHUNK_BYTES, self._size - chunk_start)
            fetch_chunk = functools.partial(self._fetch_range, chunk_start, chunk_size)
            key = f"{self._key}-{chunk_start}"
            piece = self._cache.read(key, start - chunk_start, piece_size, chunk_size, fetch_chunk)
            pieces.append(self._fetch_range(start, piece_size) if piece is None else piece)
        return b"".join(pieces)

    def discard(self, offset: int, size: int) -> None:
        """Remove a range from the cache, so that the next read fetches it again."""
        for chunk_start in _list_chunk_starts(offset, size):
            self._cache.discard(f"{self._key}-{chunk_start}")


def _list_chunk_starts(offset: int, size: int) -> range:
    return range(offset - offset % CACHE_CHUNK_BYTES, offset + size if size else 0, CACHE_CHUNK_BYTES)
