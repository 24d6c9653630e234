"""The log of dropped documents. Each work unit writes its part, and the report and `inspect` read it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.data.io.files import FileRange
from lexkiln.data_prep.cleaning.pii import mask_addresses
from lexkiln.data_prep.directory import DROPPED_SUBDIRECTORY, LOCATION_INDEX_FILE, list_generated_files
from lexkiln.data_prep.executor import WorkUnitResult

_POSITION_BITS = 36
_EXCERPT_CHARACTERS = 1000
_MAX_ADDRESS_CHARACTERS = 600
_ROWS_PER_WRITE = 2048
DocumentBatch = dict[int, bytes]  # UTF-8 texts by document id.


def make_document_id(range_index: int, position: int) -> int:
    """Return the id of the document at the line or record `position` of a file range. Ids increase in input order."""
    return range_index << _POSITION_BITS | position


def split_document_id(document_id: int) -> tuple[int, int]:
    """Return the `range_index` and the `position` that `make_document_id` combined."""
    return divmod(document_id, 1 << _POSITION_BITS)


class DropLog:
    """The dropped documents and the counters of one pass over one work unit.

    If `mask_pii`, the addresses that are masked in the data are masked in the stored excerpts too.
    """

    def __init__(self, output_directory: Path, name: str, mask_pii: bool) -> None:
        self._path = output_directory / DROPPED_SUBDIRECTORY / f"{name}.jsonl.zst"
        self._temporary_path = storage.make_temporary_path(self._path)
        self._mask_pii = mask_pii
        self._pending_rows: list[str] = []
        self.drop_counts: Counter[str] = Counter()
        self.dropped_bytes: Counter[str] = Counter()
        self.edit_counts: Counter[str] = Counter()
        self.range_line_counts: list[tuple[str, int]] = []

    def record_drop(
        self,
        document_id: int,
        reason: str,
        text: str,
        detail: str = "",
        original_id: int | None = None,
        store_excerpt: bool = True,
    ) -> None:
        """Count and log a dropped document. For a duplicate, `original_id` is the document that it matched.

        If `store_excerpt` is False, only the size of `text` is used.
        """
        self.drop_counts[reason] += 1
        self.dropped_bytes[reason] += len(text.encode())
        # The excerpt gets its final length after masking, so that no partial address is left.
        excerpt = text[: _EXCERPT_CHARACTERS + _MAX_ADDRESS_CHARACTERS] if store_excerpt else ""
        if self._mask_pii:
            excerpt, detail = mask_addresses([excerpt, detail], Counter())
        row = [document_id, reason, detail, original_id, excerpt[:_EXCERPT_CHARACTERS]]
        self._pending_rows.append(json.dumps(row) + "\n")
        if len(self._pending_rows) == _ROWS_PER_WRITE:
            self._flush()

    def record_file_range(self, location_unit: str, line_count: int) -> None:
        """Record that a file range has been read. `location_unit` is what its positions count, such as "line"."""
        self.range_line_counts.append((location_unit, line_count))

    def merge_counts(self, earlier_result: WorkUnitResult) -> None:
        """Add the counters of an earlier pass over the same work unit."""
        self.drop_counts.update(earlier_result.dropped)
        self.dropped_bytes.update(earlier_result.dropped_bytes)
        self.edit_counts.update(earlier_result.edits)
        self.range_line_counts += earlier_result.parts

    def _flush(self) -> None:
        if self._pending_rows:
            self._path.parent.mkdir(exist_ok=True)
            with self._temporary_path.open("ab") as file:
                file.write(zstd.compress("".join(self._pending_rows).encode(), level=1))
            self._pending_rows.clear()

    def finish(self) -> dict[str, Any]:
        """Give the log its final name, and return the non-zero counters as keyword arguments of `WorkUnitResult`."""
        self._flush()
        if self._temporary_path.exists():
            storage.sync_path(self._temporary_path)
            self._temporary_path.replace(self._path)
        counters = {"dropped": self.drop_counts, "dropped_bytes": self.dropped_bytes, "edits": self.edit_counts}
        return {name: +counter for name, counter in counters.items()} | {"parts": self.range_line_counts}


def write_location_index(
    output_directory: Path, file_ranges: Sequence[FileRange], range_line_counts: Sequence[tuple[str, int]]
) -> None:
    """Store the path, the location unit and the line offset of each of `file_ranges`.

    A range numbers its lines from its own start, so the offsets are known only after all ranges have been read.
    """
    entries = []
    line_offset = 0
    for file_range, (location_unit, line_count) in zip(file_ranges, range_line_counts, strict=True):
        if not file_range.start or location_unit != "line":
            line_offset = 0
        entries.append((str(file_range.path), location_unit, line_offset))
        line_offset += line_count
    index_path = output_directory / DROPPED_SUBDIRECTORY / LOCATION_INDEX_FILE
    index_path.parent.mkdir(exist_ok=True)
    storage.write_versioned(index_path, "data", {"parts": entries})


def read_location_index(output_directory: Path) -> Callable[[int], str] | None:
    """Return a function that gives the file and the position of a document id, or None if there is no index."""
    index_path = output_directory / DROPPED_SUBDIRECTORY / LOCATION_INDEX_FILE
    if not index_path.exists():
        return None
    entries = storage.read_versioned(index_path, "data")["parts"]

    def format_location(document_id: int) -> str:
        range_index, position = split_document_id(document_id)
        path, location_unit, line_offset = entries[range_index]
        return f"{path}, {location_unit} {line_offset + position}"

    return format_location


def iter_dropped_documents(
    output_directory: Path, unit_indices: Sequence[int] | None = None
) -> Iterator[dict[str, str]]:
    """Yield the reason, location, detail and excerpt of each dropped document, of `unit_indices` or of all units."""
    format_location = read_location_index(output_directory)
    if format_location is None:
        return
    selected_units = None if unit_indices is None else set(unit_indices)
    for path in list_generated_files(output_directory, DROPPED_SUBDIRECTORY):
        if path.name == LOCATION_INDEX_FILE:
            continue
        if selected_units is not None and int(path.name.partition("-")[0]) not in selected_units:
            continue
        with zstd.open(path, "rb") as lines:
            for document_id, reason, detail, original_id, excerpt in map(json.loads, lines):
                detail = detail if original_id is None else f"of {format_location(original_id)}"
                yield {"reason": reason, "place": format_location(document_id), "detail": detail, "excerpt": excerpt}
