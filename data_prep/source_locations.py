"""Records where each training document came from, so that `inspect --step` can name its file and line.

Each training shard has a zstd file `NAME.src` with one entry for each record. For text, that is the difference between
consecutive document ids, as an int64. For images, the file is a JSON list of locations. Training never reads it.
"""

import bisect
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from compression import zstd
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln import storage
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.prepared.shards import Shard
from lexkiln.data_prep.directory import SOURCE_FILE
from lexkiln.data_prep.drop_log import read_location_index
from lexkiln.errors import UserError

DOCUMENT_ID_DTYPE = "<i8"
_SUFFIX = ".src"
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_MAX_CACHED_SHARDS = 8


def write_document_ids(shard_directory: Path, shard: Shard, document_ids: np.ndarray) -> None:
    _write_entries(shard_directory, shard, np.diff(document_ids, prepend=0).astype(DOCUMENT_ID_DTYPE).tobytes())


def write_image_locations(shard_directory: Path, shard: Shard, locations: Sequence[str]) -> None:
    _write_entries(shard_directory, shard, json.dumps(locations).encode())


def _write_entries(shard_directory: Path, shard: Shard, content: bytes) -> None:
    storage.write_bytes(shard_directory / f"{shard.name}{_SUFFIX}", zstd.compress(content, options=_ZSTD_OPTIONS))


class SourceLocator:
    """Finds the source of the training records of `dataset`."""

    def __init__(self, dataset: PreparedDataset) -> None:
        self._dataset = dataset
        self._shards = dataset.manifest.splits["train"]
        self._record_starts = list(itertools.accumulate((shard.records for shard in self._shards), initial=0))
        self._read_entries = functools.lru_cache(_MAX_CACHED_SHARDS)(self._read_shard_entries)

    def describe_document(self, document_index: int) -> dict[str, Any]:
        """Return the shard and the source of the training split's record `document_index`."""
        shard_index = bisect.bisect(self._record_starts, document_index) - 1
        shard = self._shards[shard_index]
        source = self._locate_record(shard, document_index - self._record_starts[shard_index])
        return {"shard": shard.name, "document": document_index, "source": source}

    def _locate_record(self, shard: Shard, index: int) -> str | None:
        """Return the file and the position in it of the record `index` of `shard`, or None if they are unknown."""
        entries = self._read_entries(shard)
        if entries is not None and self._dataset.manifest.kind == "images":
            return entries[index]
        if entries is not None and self._format_location:
            return self._format_location(int(entries[index]))
        return self._only_input

    def _read_shard_entries(self, shard: Shard) -> np.ndarray | list[str] | None:
        path = self._dataset.shard_directory / f"{shard.name}{_SUFFIX}"
        if not path.exists():  # lexkiln 0.1.0 did not write it.
            return None
        try:
            content = zstd.decompress(path.read_bytes())
            is_text = self._dataset.manifest.kind == "text"
            entries = np.frombuffer(content, DOCUMENT_ID_DTYPE).cumsum() if is_text else json.loads(content)
        except zstd.ZstdError, ValueError:
            entries = []
        if len(entries) != shard.records:
            raise UserError(f"{path} is damaged; restore it, or delete it to list the documents without their sources")
        return entries

    @functools.cached_property
    def _format_location(self) -> Callable[[int], str] | None:
        return read_location_index(self._dataset.directory)

    @functools.cached_property
    def _only_input(self) -> str | None:
        path = self._dataset.directory / SOURCE_FILE
        inputs = storage.read_versioned(path, "data")["inputs"] if path.exists() else []
        return inputs[0] if len(inputs) == 1 else None
