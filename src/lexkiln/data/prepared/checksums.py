"""Block checksums, which let a reader verify a byte range of a shard without reading the whole shard.

The manifest's checksum of each whole file is authoritative. The block table is derived from it: if the table is
missing or disagrees with a block, one pass over the shard either proves the shard corrupt or rebuilds the table.
"""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import platformdirs
import xxhash

from lexkiln import storage
from lexkiln.errors import RunError, UserError
from lexkiln.storage import read_byte_range

if TYPE_CHECKING:
    from lexkiln.data.io.chunk_cache import CachedFile

BLOCK_BYTES = 16 << 10
CHUNK_BYTES = 256 * BLOCK_BYTES  # The size of one sequential read.
BLOCK_TABLE_SUFFIX = ".sum"
_ENTRY_DTYPE = np.dtype("<u8")
_HEX_DIGEST_LENGTH = 16
_MAX_READ_ATTEMPTS = 3  # The table is rebuilt before the last one.


class CorruptShardError(UserError):
    """A shard's files do not have the size or checksum that the manifest records."""

    @classmethod
    def from_path(cls, path: Path, problem: str) -> CorruptShardError:
        return cls(
            f"the shard {path} is damaged: {problem}. Restore it from a copy, or repeat the `lexkiln prepare` "
            "command that wrote it"
        )


def _hash_blocks(content: bytes, first_block: int) -> np.ndarray:
    """Return the XXH3-64 of each block of `content`, seeded with the block's index to detect displaced blocks."""
    view = memoryview(content)
    digests = [
        xxhash.xxh3_64_intdigest(view[offset : offset + BLOCK_BYTES], block_index)
        for block_index, offset in enumerate(range(0, len(content), BLOCK_BYTES), first_block)
    ]
    return np.array(digests, _ENTRY_DTYPE)


class FileHasher:
    """Computes a file's checksum and its block table from consecutive pieces of any size."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_64()
        self._block_digests: list[int] = []
        self._incomplete_block = b""

    def update(self, content: bytes) -> None:
        self._digest.update(content)
        pending = self._incomplete_block + content
        complete_size = len(pending) - len(pending) % BLOCK_BYTES
        self._block_digests += _hash_blocks(pending[:complete_size], len(self._block_digests)).tolist()
        self._incomplete_block = pending[complete_size:]

    def compute_checksum(self) -> str:
        return self._digest.hexdigest()

    def compute_table(self) -> bytes:
        """Return each block's digest XOR the file's, so that another shard's data and table cannot pass together."""
        last_digests = _hash_blocks(self._incomplete_block, len(self._block_digests))
        digests = np.concatenate([np.array(self._block_digests, _ENTRY_DTYPE), last_digests])
        return (digests ^ np.uint64(self._digest.intdigest())).tobytes()


def write_block_table(path: Path, table: bytes) -> None:
    """Write `table` atomically. It needs no fsync, because a lost or corrupt table is rebuilt."""
    temporary_path = storage.make_temporary_path(path)
    try:
        temporary_path.write_bytes(table)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class _LocalFile:
    """A file that is read directly, and so has no cached copy to discard."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, offset: int, size: int) -> bytes:
        return read_byte_range(self._path, offset, size)

    def discard(self, offset: int, size: int) -> None:
        pass


def _open_file(path: Path, size: int, shard_checksum: str) -> _LocalFile | CachedFile:
    if isinstance(path, Path):
        return _LocalFile(path)
    from lexkiln.data.io.chunk_cache import CachedFile
    from lexkiln.data.io.remote_path import MissingObjectError

    def fetch_range(offset: int, range_size: int) -> bytes:
        try:
            return path.read_range(offset, range_size)
        except MissingObjectError:
            if path.suffix == BLOCK_TABLE_SUFFIX:  # The table is optional.
                return b""
            raise

    # The manifest is not trusted to supply a file name.
    return CachedFile(fetch_range, size, storage.compute_fingerprint(shard_checksum) + path.suffix)


class VerifiedFiles:
    """Thread-safe reads of one shard's files that return only verified bytes.

    `checksum` is the concatenation of the files' hexadecimal digests, and the table lists the files' blocks in the
    same order. Reads use pread, not mmap: an I/O error in a page fault is a SIGBUS, which cannot be retried.

    Remote files are read through the node's cache. Bytes that fail a check are fetched again, because the cache or the
    transfer may have corrupted them, and the shard counts as damaged only if they fail in the same way twice.
    """

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], checksum: str) -> None:
        self._paths = paths
        self._sizes = sizes
        self._checksum = checksum
        self._file_checksums = [
            checksum[start : start + _HEX_DIGEST_LENGTH] for start in range(0, len(checksum), _HEX_DIGEST_LENGTH)
        ]
        self._first_entries = [0, *itertools.accumulate(-(-size // BLOCK_BYTES) for size in sizes)]
        self._files = [_open_file(path, size, checksum) for path, size in zip(paths, sizes, strict=True)]
        table_size = self._first_entries[-1] * _ENTRY_DTYPE.itemsize
        self._table_file = _open_file(paths[0].with_suffix(BLOCK_TABLE_SUFFIX), table_size, checksum)
        self._rebuilt_table: bytes | None = None
        self._rebuild_lock = threading.Lock()

    def read_blocks(self, file_index: int, first_block: int, stop_block: int) -> bytes:
        """Return the blocks in `range(first_block, stop_block)` of one file, or raise CorruptShardError."""
        path = self._paths[file_index]
        offset = first_block * BLOCK_BYTES
        size = min(stop_block * BLOCK_BYTES, self._sizes[file_index]) - offset
        table_offset = (self._first_entries[file_index] + first_block) * _ENTRY_DTYPE.itemsize
        file_digest = np.uint64(int(self._file_checksums[file_index], 16))
        file = self._files[file_index]
        for attempt_index in range(_MAX_READ_ATTEMPTS):
            content = file.read(offset, size)
            entries = (_hash_blocks(content, first_block) ^ file_digest).tobytes()
            if len(content) == size and self._has_table_entries(entries, table_offset):
                return content
            file.discard(offset, size)
            self._table_file.discard(table_offset, len(entries))
            if attempt_index == _MAX_READ_ATTEMPTS - 2:
                self._rebuild_table(entries, table_offset)
        raise RunError(f"{path} matches its checksum, but repeated reads at offset {offset} return different bytes")

    def verify(self) -> bytes:
        """Read the files completely, and return their block table or raise CorruptShardError."""
        return b"".join(map(self._verify_file, range(len(self._files))))

    def _verify_file(self, file_index: int) -> bytes:
        path = self._paths[file_index]
        file = self._files[file_index]
        size = self._sizes[file_index]
        expected = self._file_checksums[file_index]
        wrong_checksums = []
        for _ in range(_MAX_READ_ATTEMPTS):
            hasher = FileHasher()
            for offset in range(0, size, CHUNK_BYTES):
                hasher.update(file.read(offset, min(CHUNK_BYTES, size - offset)))
            if (actual := hasher.compute_checksum()) == expected:
                return hasher.compute_table()
            file.discard(0, size)
            if isinstance(file, _LocalFile) or actual in wrong_checksums:
                raise CorruptShardError.from_path(path, f"its checksum is {actual}, expected {expected}")
            wrong_checksums.append(actual)
        raise RunError(f"repeated downloads of {path} return different bytes; check the network connection")

    def _get_cache_path(self) -> Path:
        """Return where a rebuilt table is shared between ranks and runs, since the data may be read-only."""
        return platformdirs.user_cache_path("lexkiln") / "block-checksums" / f"{self._checksum}{BLOCK_TABLE_SUFFIX}"

    def _has_table_entries(self, entries: bytes, offset: int) -> bool:
        if self._rebuilt_table is not None:
            return self._rebuilt_table.startswith(entries, offset)
        if _has_bytes_at_offset(self._table_file, entries, offset):
            return True
        rebuilt_table_file = _LocalFile(self._get_cache_path())
        if _has_bytes_at_offset(rebuilt_table_file, entries, offset):
            self._table_file = rebuilt_table_file
            return True
        return False

    def _rebuild_table(self, entries: bytes, offset: int) -> None:
        with self._rebuild_lock:
            if entries and self._rebuilt_table and self._rebuilt_table.startswith(entries, offset):
                return  # Another thread has just rebuilt the table.
            self._rebuilt_table = self.verify()
            cache_path = self._get_cache_path()
            with contextlib.suppress(OSError):  # Without the cache, each process repeats the pass.
                cache_path.parent.mkdir(parents=True, exist_ok=True)
                write_block_table(cache_path, self._rebuilt_table)


def _has_bytes_at_offset(file: _LocalFile | CachedFile, expected: bytes, offset: int) -> bool:
    try:
        return file.read(offset, len(expected)) == expected
    except OSError:  # An unreadable table is rebuilt like a missing one.
        return False
