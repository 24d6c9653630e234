"""Reads and writes the indexed dataset format of Megatron-LM and GPT-NeoX: a `.bin` file and an `.idx` file.

The index holds a header and three tables: each sequence's length (int32), each sequence's byte offset (int64), and the
index of each document's first sequence (int64). The last table ends with the number of sequences.
"""

import bisect
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lexkiln.data.io.files import FileRange
from lexkiln.data.prepared.shards import ShardedArray
from lexkiln.errors import UserError

MEGATRON_SUFFIXES = (".bin", ".idx")
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # The magic, version, dtype code, sequence count and document index count.
_DTYPES_BY_CODE = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Codes 6 and 7 are floats.
_INT32_CODE = 4
_UINT16_CODE = 8
_LENGTH_DTYPE = np.dtype("<i4")
_OFFSET_DTYPE = np.dtype("<i8")
_BATCH_TOKENS = 1 << 20


class MegatronIndexedDataset:
    """A reader of the token file `bin_path` and of the `.idx` file with the same stem."""

    def __init__(self, bin_path: Path) -> None:
        self._bin_path = bin_path
        index_path = bin_path.with_suffix(".idx")
        if not (bin_path.is_file() and index_path.is_file()):
            raise UserError(f"a Megatron dataset needs both {bin_path} and {index_path.name}, but one is missing")
        with index_path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size)
        magic, version, dtype_code, sequence_count, document_index_count = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, _VERSION) or dtype_code not in _DTYPES_BY_CODE:
            raise UserError(f"{index_path} is not an index of token ids in Megatron's mmap format")
        self._dtype = np.dtype(_DTYPES_BY_CODE[dtype_code])
        self._mismatch_error = UserError(
            f"{bin_path} does not match {index_path.name}; one of them is damaged or truncated"
        )

        lengths_end = _HEADER.size + _LENGTH_DTYPE.itemsize * sequence_count
        pointers_end = lengths_end + _OFFSET_DTYPE.itemsize * sequence_count
        index_end = pointers_end + _OFFSET_DTYPE.itemsize * document_index_count
        if index_path.stat().st_size < index_end:
            raise self._mismatch_error
        index_bytes = np.memmap(index_path, np.uint8, "r")
        self._sequence_lengths = index_bytes[_HEADER.size : lengths_end].view(_LENGTH_DTYPE)
        self._sequence_pointers = index_bytes[lengths_end:pointers_end].view(_OFFSET_DTYPE)
        self._document_indices = index_bytes[pointers_end:index_end].view(_OFFSET_DTYPE)
        if document_index_count < 2:  # The writer never ended a document, so each sequence is one.
            self._document_indices = np.arange(sequence_count + 1)

        expected_size = 0
        if sequence_count:
            expected_size = int(self._sequence_pointers[-1]) + int(self._sequence_lengths[-1]) * self._dtype.itemsize
        covers_all_sequences = (self._document_indices[0], self._document_indices[-1]) == (0, sequence_count)
        if expected_size != bin_path.stat().st_size or not covers_all_sequences:
            raise self._mismatch_error

    def iter_documents_in_range(self, file_range: FileRange) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of the documents that begin in `file_range`, as concatenated token ids and their lengths."""
        range_end = file_range.start + file_range.size
        is_last_range = range_end == self._bin_path.stat().st_size
        batch_start = self.find_document(file_range.start)
        stop_document = len(self._document_indices) - 1 if is_last_range else self.find_document(range_end)
        while batch_start < stop_document:
            max_offset = self._get_byte_offset(batch_start) + _BATCH_TOKENS * self._dtype.itemsize
            batch_stop = min(max(self.find_document(max_offset), batch_start + 1), stop_document)
            yield self._read_documents(batch_start, batch_stop)
            batch_start = batch_stop

    def _read_documents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token ids and the lengths of the documents in `range(start, stop)`."""
        sequence_bounds = self._document_indices[start : stop + 1]
        sequence_lengths = self._sequence_lengths[sequence_bounds[0] : sequence_bounds[-1]]
        token_offsets = np.concatenate([[0], sequence_lengths.cumsum(dtype=np.int64)])
        start_byte = self._get_byte_offset(start)
        stop_byte = self._get_byte_offset(stop)
        if (np.diff(sequence_bounds) < 0).any() or token_offsets[-1] * self._dtype.itemsize != stop_byte - start_byte:
            raise self._mismatch_error
        with FileRange(self._bin_path, start_byte, stop_byte).open() as file:
            token_ids = np.frombuffer(file.read(), self._dtype)
        return token_ids, np.diff(token_offsets[sequence_bounds - sequence_bounds[0]])

    def _get_byte_offset(self, document_index: int) -> int:
        sequence_index = self._document_indices[document_index]
        if sequence_index < len(self._sequence_pointers):
            return int(self._sequence_pointers[sequence_index])
        return self._bin_path.stat().st_size

    def find_document(self, byte_offset: int) -> int:
        """Return the index of the first document that begins at or after `byte_offset`."""
        # The header leaves the tables unaligned, so np.searchsorted would copy them completely.
        return bisect.bisect_left(range(len(self._document_indices) - 1), byte_offset, key=self._get_byte_offset)


def find_megatron_bin_files(files: Sequence[Path]) -> list[Path]:
    """Return the `.bin` path of each Megatron dataset that has either of its files in `files`."""
    return list(dict.fromkeys(path.with_suffix(".bin") for path in files if path.suffix in MEGATRON_SUFFIXES))


def write_megatron_dataset(documents: ShardedArray, dtype: str, prefix: Path) -> None:
    """Write `prefix`.bin and `prefix`.idx. Each document is one sequence with its separator, as with `--append-eod`."""
    dtype_code = _UINT16_CODE if dtype == "<u2" else _INT32_CODE  # The format has no uint32.
    token_bytes = np.dtype(_DTYPES_BY_CODE[dtype_code]).itemsize
    document_index_count = documents.record_count + 1
    with prefix.with_suffix(".bin").open("wb") as bin_file:
        for elements in documents.iter_element_chunks():
            bin_file.write(elements.data)
    with prefix.with_suffix(".idx").open("wb") as index_file:
        index_file.write(_HEADER.pack(_MAGIC, _VERSION, dtype_code, documents.record_count, document_index_count))
        for lengths in documents.iter_record_lengths():
            index_file.write(lengths.astype(_LENGTH_DTYPE).data)
        token_offset = 0
        for lengths in documents.iter_record_lengths():
            pointers = (token_offset + lengths.cumsum() - lengths) * token_bytes
            index_file.write(pointers.astype(_OFFSET_DTYPE).data)
            token_offset += int(lengths.sum())
        for start in range(0, document_index_count, _BATCH_TOKENS):
            stop = min(start + _BATCH_TOKENS, document_index_count)
            index_file.write(np.arange(start, stop, dtype=_OFFSET_DTYPE).data)
