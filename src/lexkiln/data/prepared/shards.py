"""The shard format. See docs/formats.md.

`NAME.bin` holds the records end to end, `NAME.idx` the end offset of each, and `NAME.sum` their block checksums.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lexkiln import storage
from lexkiln.config import FrozenModel
from lexkiln.data.io.remote import parse_directory
from lexkiln.data.prepared.checksums import (
    BLOCK_BYTES,
    BLOCK_TABLE_SUFFIX,
    CHUNK_BYTES,
    CorruptShardError,
    FileHasher,
    VerifiedFiles,
    write_block_table,
)
from lexkiln.storage import get_file_size

INDEX_DTYPE = np.dtype("<i8")
_BLOCK_CACHE_BYTES = 64 << 20  # All readers of a process share this cache.
_MAX_CACHED_BLOCKS_PER_READ = 2  # A longer range is one uncached read.


class Shard(FrozenModel):
    """The manifest's description of one shard."""

    name: str
    records: int  # The number of records.
    length: int  # The number of elements, including separators.
    element_bytes: int
    checksum: str  # The XXH3-64 of the .bin file, followed by that of the .idx file.

    @property
    def file_sizes(self) -> tuple[int, int]:
        return self.length * self.element_bytes, self.records * INDEX_DTYPE.itemsize

    def open_files(self, directory: Path) -> VerifiedFiles:
        return VerifiedFiles(_get_paths(directory, self.name), self.file_sizes, self.checksum)

    def verify_sizes(self, directory: Path, listed_sizes: Mapping[str, int] | None = None) -> None:
        """Raise CorruptShardError if a file is missing or has the wrong size. No content is read.

        `listed_sizes` has the sizes in `directory` by file name, which saves a request for each remote file.
        """
        for path, expected in zip(_get_paths(directory, self.name), self.file_sizes, strict=True):
            actual = get_file_size(path) if listed_sizes is None else listed_sizes.get(path.name)
            if actual != expected:
                problem = f"it is missing or truncated (got {actual or 0} bytes, expected {expected})"
                raise CorruptShardError.from_path(path, problem)

    def is_intact(self, directory: Path) -> bool:
        """Return True if both files match their checksums. This reads them completely."""
        try:
            self.verify_sizes(directory)
            self.open_files(directory).verify()
        except CorruptShardError:
            return False
        return True

    def remove(self, directory: Path) -> None:
        _remove_files(directory, self.name)


def _get_paths(directory: Path, name: str) -> tuple[Path, Path]:
    return directory / f"{name}.bin", directory / f"{name}.idx"


def _remove_files(directory: Path, name: str) -> None:
    for path in (*_get_paths(directory, name), directory / f"{name}{BLOCK_TABLE_SUFFIX}"):
        path.unlink(missing_ok=True)


class ShardWriter:
    """Writes the shard `name` to temporary files in `directory`, which `finish` renames."""

    def __init__(self, directory: Path, name: str, dtype: str) -> None:
        self._name = name
        self._dtype = dtype
        self._paths = _get_paths(directory, name)
        self._temporary_paths = tuple(map(storage.make_temporary_path, self._paths))
        self._hashers = (FileHasher(), FileHasher())
        self._record_count = 0
        self._element_count = 0
        _remove_files(directory, name)  # An interrupted attempt may have left files.

    def append_records(self, elements: np.ndarray, lengths: np.ndarray) -> None:
        """Append the records that `elements` holds end to end, with the given `lengths`."""
        if not len(lengths):
            return
        ends = self._element_count + np.cumsum(lengths, dtype=INDEX_DTYPE)
        contents = (np.asarray(elements, self._dtype).tobytes(), ends.tobytes())
        for path, hasher, content in zip(self._temporary_paths, self._hashers, contents, strict=True):
            hasher.update(content)
            with path.open("ab") as file:
                file.write(content)
        self._record_count += len(lengths)
        self._element_count = int(ends[-1])

    def finish(self) -> Shard | None:
        """Give the files their final names and return the shard, or None if it has no records and so no files."""
        if not self._record_count:
            return None
        for temporary_path, path in zip(self._temporary_paths, self._paths, strict=True):
            storage.sync_path(temporary_path)
            temporary_path.replace(path)
        table = b"".join(hasher.compute_table() for hasher in self._hashers)
        write_block_table(self._paths[0].with_suffix(BLOCK_TABLE_SUFFIX), table)
        return Shard(
            name=self._name,
            records=self._record_count,
            length=self._element_count,
            element_bytes=np.dtype(self._dtype).itemsize,
            checksum="".join(hasher.compute_checksum() for hasher in self._hashers),
        )


@functools.lru_cache(maxsize=_BLOCK_CACHE_BYTES // BLOCK_BYTES)
def _read_cached_block(array: _FileArray, block_index: int) -> np.ndarray:
    return array.read_blocks(block_index, block_index + 1)


class _FileArray:
    """One file of a shard, as a read-only array of `length` elements."""

    def __init__(self, files: VerifiedFiles, file_index: int, dtype: np.dtype, length: int) -> None:
        self._files = files
        self._file_index = file_index
        self._dtype = dtype
        self._block_length = BLOCK_BYTES // dtype.itemsize
        self.chunk_length = CHUNK_BYTES // dtype.itemsize
        self.length = length

    def read_blocks(self, first_block: int, stop_block: int) -> np.ndarray:
        return np.frombuffer(self._files.read_blocks(self._file_index, first_block, stop_block), self._dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the elements `[start:stop]`. As in a slice, `stop` may exceed the length."""
        stop = min(stop, self.length)
        if stop <= start:
            return np.empty(0, self._dtype)
        first_block, offset = divmod(start, self._block_length)
        stop_block = -(-stop // self._block_length)
        if stop_block - first_block == 1:
            elements = _read_cached_block(self, first_block)
        elif stop_block - first_block <= _MAX_CACHED_BLOCKS_PER_READ:
            elements = np.concatenate([_read_cached_block(self, index) for index in range(first_block, stop_block)])
        else:
            elements = self.read_blocks(first_block, stop_block)
        return elements[offset : offset + stop - start]

    def find_upper_bound(self, value: int, start: int, stop: int, estimate: int) -> int:
        """Return the index of the first element above `value` in the sorted range `[start:stop]`, or else `stop`.

        This is a binary search over blocks that begins at the index `estimate`. A good estimate makes it one read.
        """
        search_value = self._dtype.type(value)  # NumPy would compare uint64 with a Python int as floats.
        probe = estimate
        while start < stop:
            block_index = probe // self._block_length
            block_start = block_index * self._block_length
            first = max(start, block_start)
            elements = _read_cached_block(self, block_index)[first - block_start : stop - block_start]
            count = int(elements.searchsorted(search_value, "right"))
            if count == 0:
                stop = first
            elif count == len(elements):
                start = first + count
            else:
                return first + count
            probe = (start + stop) // 2
        return start


class _ShardReader:
    """Random access to one shard, by indices that are local to it."""

    def __init__(self, directory: Path, shard: Shard, dtype: str) -> None:
        files = shard.open_files(directory)
        self.elements = _FileArray(files, 0, np.dtype(dtype), shard.length)
        self.ends = _FileArray(files, 1, INDEX_DTYPE, shard.records)

    def get_record_bounds(self, index: int) -> tuple[int, int]:
        ends = self.ends.read(max(index - 1, 0), index + 1).tolist()
        return ends[0] if index else 0, ends[-1]

    def find_record(self, position: int) -> int:
        """Return the index of the record that holds the element at `position`, or the record count at the end."""
        estimate = min(position * self.ends.length // self.elements.length, self.ends.length - 1)
        return self.ends.find_upper_bound(position, 0, self.ends.length, estimate)

    def iter_records(self) -> Iterator[np.ndarray]:
        chunk = self.elements.read(0, 0)
        chunk_start = 0
        start = 0
        for first_record in range(0, self.ends.length, self.ends.chunk_length):
            for stop in self.ends.read(first_record, first_record + self.ends.chunk_length).tolist():
                if stop > chunk_start + len(chunk):
                    chunk = self.elements.read(start, max(stop, start + self.elements.chunk_length))
                    chunk_start = start
                yield chunk[start - chunk_start : stop - chunk_start]
                start = stop


class ShardedArray:
    """The shards of one split, read as a single array of records.

    Every read is verified, and raises CorruptShardError rather than return corrupt data. Reads are thread-safe and
    hold no file descriptor or memory map afterwards, so neither of those limits the number of shards.
    """

    def __init__(self, directory: str | Path, shards: Sequence[Shard], dtype: str) -> None:
        shard_directory = parse_directory(directory)
        self._shard_count = len(shards)
        self._element_starts = list(itertools.accumulate((shard.length for shard in shards), initial=0))
        self._record_starts = list(itertools.accumulate((shard.records for shard in shards), initial=0))
        self.element_count = self._element_starts[-1]
        self.record_count = self._record_starts[-1]
        self._get_reader = functools.cache(lambda index: _ShardReader(shard_directory, shards[index], dtype))

    def _iter_readers(self) -> Iterator[_ShardReader]:
        return map(self._get_reader, range(self._shard_count))

    def _locate_record(self, index: int) -> tuple[_FileArray, int, int]:
        """Return the array that holds the record `index`, and the record's start and stop in it."""
        shard_index = bisect.bisect(self._record_starts, index) - 1
        reader = self._get_reader(shard_index)
        return reader.elements, *reader.get_record_bounds(int(index) - self._record_starts[shard_index])

    def _locate_element(self, position: int) -> tuple[int, int]:
        """Return the shard index and the offset in that shard of `position`, modulo the length."""
        position = int(position) % self.element_count
        shard_index = bisect.bisect(self._element_starts, position) - 1
        return shard_index, position - self._element_starts[shard_index]

    def read_record(self, index: int) -> np.ndarray:
        elements, start, stop = self._locate_record(index)
        return elements.read(start, stop)

    def get_record_length(self, index: int) -> int:
        _, start, stop = self._locate_record(index)
        return stop - start

    def read_record_slice(self, index: int, start: int, stop: int) -> np.ndarray:
        """Return `read_record(index)[start:stop]` for non-negative bounds, without reading the rest of the record."""
        elements, record_start, record_stop = self._locate_record(index)
        return elements.read(record_start + start, min(record_start + stop, record_stop))

    def count_elements_below(self, index: int, value: int) -> int:
        """Return how many elements of the sorted, unsigned record `index` are less than `value`, by binary search."""
        if value <= 0:
            return 0
        elements, start, stop = self._locate_record(index)
        return elements.find_upper_bound(value - 1, start, stop, (start + stop) // 2) - start

    def find_record_index(self, position: int) -> int:
        """Return the index of the record that holds the element at `position`."""
        shard_index, offset = self._locate_element(position)
        return self._record_starts[shard_index] + self._get_reader(shard_index).find_record(offset)

    def __iter__(self) -> Iterator[np.ndarray]:
        for reader in self._iter_readers():
            yield from reader.iter_records()

    def iter_element_chunks(self) -> Iterator[np.ndarray]:
        """Yield all elements in order, in chunks of bounded size."""
        for reader in self._iter_readers():
            for start in range(0, reader.elements.length, reader.elements.chunk_length):
                yield reader.elements.read(start, start + reader.elements.chunk_length)

    def iter_record_lengths(self) -> Iterator[np.ndarray]:
        """Yield the lengths of the records, as one array for each shard."""
        return (np.diff(reader.ends.read(0, reader.ends.length), prepend=0) for reader in self._iter_readers())

    def read_window(self, start: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `size` elements from `start`, wrapping at the end, and the indices in them where a record ends."""
        pieces = []
        last_indices = []
        element_count = 0
        while element_count < size:
            shard_index, offset = self._locate_element(start + element_count)
            reader = self._get_reader(shard_index)
            piece = reader.elements.read(offset, offset + int(size) - element_count)
            ends = reader.ends.read(reader.find_record(offset), reader.find_record(offset + len(piece)))
            pieces.append(piece)
            last_indices.append(ends + (element_count - offset - 1))
            element_count += len(piece)
        return np.concatenate(pieces, dtype=np.int64), np.concatenate(last_indices)
