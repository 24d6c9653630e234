"""Reads Parquet and Arrow files, including the class names that the `datasets` library stores in them."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lexkiln.data.io.files import FileRange, get_compression_suffix, get_content_suffix
from lexkiln.data.io.hub_datasets import download_arrow_files
from lexkiln.data.io.remote import DATASETS_PREFIX, is_remote
from lexkiln.errors import UserError

ARROW_SUFFIXES = {".parquet", ".arrow"}
_BATCH_ROW_COUNT = 256
_PARQUET_BUFFER_BYTES = 1 << 20
_FEATHER_MAGIC = b"ARROW1"


def download_dataset_files(name: str, subset: str | None = None) -> dict[str, list[Path]]:
    """Return the Arrow files of `datasets:NAME[:SUBSET]` by split. A SUBSET in `name` overrides `subset`."""
    dataset, _, subset_in_name = name.removeprefix(DATASETS_PREFIX).partition(":")
    return download_arrow_files(dataset, subset_in_name or subset)


class ArrowFile:
    """A Parquet, Arrow stream or Feather file. If `file_format` is `auto`, the suffix tells Parquet from the others."""

    def __init__(self, path: Path, file_format: str = "auto") -> None:
        self.path = path
        has_parquet_suffix = get_content_suffix(path) == ".parquet"
        self._is_parquet = file_format == "parquet" or (file_format == "auto" and has_parquet_suffix)
        with self._open() as (reader, _):
            schema = reader.schema_arrow if self._is_parquet else reader.schema
        self.column_names: list[str] = schema.names
        datasets_metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        self._features = datasets_metadata.get("info", {}).get("features", {})

    def get_class_names(self, column: str | None) -> list[str] | None:
        """Return the class names of `column` if it is a `ClassLabel` or a list of them, and otherwise None."""
        feature = self._features.get(column, {})
        if isinstance(feature, list):
            feature = feature[0]
        return feature.get("feature", feature).get("names")

    def iter_rows(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        return (row for batch in self.iter_batches(columns) for row in batch.to_pylist())

    def iter_batches(self, columns: list[str]) -> Iterator[Any]:
        """Yield `columns` of the whole file as `pyarrow.RecordBatch` objects."""
        return (batch for _, batch in self.iter_batches_in_range(FileRange(self.path), columns))

    def iter_batches_in_range(
        self, file_range: FileRange, columns: list[str], max_row_bytes: float = math.inf
    ) -> Iterator[tuple[int, Any]]:
        """Yield (index of the first row in the file, record batch) for the data that starts within `file_range`.

        Disjoint ranges that cover the file therefore yield each row once. A Parquet row group whose mean row size
        exceeds `max_row_bytes` is rejected before it is decompressed.
        """
        byte_range = range(file_range.start, file_range.start + file_range.size)
        with self._open() as (reader, source):
            if self._is_parquet:
                yield from self._iter_parquet_batches(reader, byte_range, columns, max_row_bytes)
            elif not hasattr(reader, "get_batch"):
                yield from _iter_stream_batches(reader, source, byte_range, columns)
            elif file_range.start == 0:  # Feather exposes no batch offsets, so the first range gets every batch.
                yield from _iter_feather_batches(reader, columns)

    def _iter_parquet_batches(
        self, reader: Any, byte_range: range, columns: list[str], max_row_bytes: float
    ) -> Iterator[tuple[int, Any]]:
        row_count = 0
        for group_index in range(reader.num_row_groups):
            group = reader.metadata.row_group(group_index)
            row_index = row_count
            row_count += group.num_rows
            if not group.num_rows or group.column(0).data_page_offset not in byte_range:
                continue
            if group.total_byte_size > max_row_bytes * group.num_rows:
                raise UserError(
                    f"{self.path}, row {row_index + 1}: the mean row size of this row group, "
                    f"{group.total_byte_size // group.num_rows:,} bytes, is over max_document_mb; increase that limit"
                )
            for batch in reader.iter_batches(_BATCH_ROW_COUNT, [group_index], columns, use_threads=False):
                yield row_index, batch
                row_index += len(batch)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Yield pyarrow's reader and the binary file under it. Errors in the content are raised as UserError."""
        import pyarrow
        import pyarrow.parquet

        if get_compression_suffix(self.path):
            raise UserError(f"{self.path}: decompress it first, because Parquet and Arrow files need random access")
        try:
            # Skipping a batch of a memory-mapped file does not read its data.
            use_memory_map = not (self._is_parquet or is_remote(self.path))
            with pyarrow.memory_map(str(self.path)) if use_memory_map else self.path.open("rb") as source:
                if self._is_parquet:
                    reader = pyarrow.parquet.ParquetFile(source, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
                else:
                    is_feather = source.read(len(_FEATHER_MAGIC)) == _FEATHER_MAGIC
                    source.seek(0)
                    reader = pyarrow.ipc.open_file(source) if is_feather else pyarrow.ipc.open_stream(source)
                yield reader, source
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The file system failed, so the content may be intact.
                raise
            raise UserError(f"{self.path} is corrupt or truncated ({error})") from None


def _iter_stream_batches(reader: Any, source: Any, byte_range: range, columns: list[str]) -> Iterator[tuple[int, Any]]:
    row_index = 0
    offset = source.tell()
    for batch in reader:
        if offset in byte_range:
            yield from _slice_batch(batch.select(columns), row_index)
        offset = source.tell()
        if offset >= byte_range.stop:
            return
        row_index += len(batch)


def _iter_feather_batches(reader: Any, columns: list[str]) -> Iterator[tuple[int, Any]]:
    row_index = 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        yield from _slice_batch(batch.select(columns), row_index)
        row_index += len(batch)


def _slice_batch(batch: Any, first_row_index: int) -> Iterator[tuple[int, Any]]:
    """Yield slices of at most _BATCH_ROW_COUNT rows, each with the index of its first row in the file."""
    for start in range(0, len(batch), _BATCH_ROW_COUNT):
        yield first_row_index + start, batch[start : start + _BATCH_ROW_COUNT]
