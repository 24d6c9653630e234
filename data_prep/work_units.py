"""Partitions the input into work units. They depend only on the input, so any worker count gives the same output."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from lexkiln.data.io.files import FileRange, get_compression_suffix
from lexkiln.data.io.remote import is_remote
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import resolve_file_format

WORK_UNIT_BYTES = 8 << 20
_TARGET_MAX_UNIT_COUNT = 4096  # Beyond this count units grow, so that a huge corpus does not become a million shards.
_MAX_UNIT_BYTES = 512 << 20
_TYPICAL_COMPRESSION_RATIO = 4
_FILE_OPEN_COST_BYTES = 4096  # Opening a file takes as long as reading this many bytes.
_SEARCH_BLOCK_BYTES = 1 << 16
_MAX_DELIMITER_BYTES = 64
_DOCUMENT_DELIMITERS = {
    "jsonl": re.compile(rb"\n"),
    "line": re.compile(rb"\n"),
    "paragraph": re.compile(rb"\n[ \t\r]{0,32}\n"),
    "wiki": re.compile(rb"\n</doc>\r?\n", re.IGNORECASE),
}


@dataclass(frozen=True)
class WorkUnit:
    """The input of one task, which becomes at most one shard in each split."""

    index: int
    file_ranges: tuple[FileRange, ...]
    first_range_index: int = field(default=0, kw_only=True)  # The number of file ranges in all earlier units.


def estimate_text_bytes(file_range: FileRange) -> int:
    """Return the size of `file_range`, multiplied by a typical ratio if its file is compressed."""
    return file_range.size * (_TYPICAL_COMPRESSION_RATIO if get_compression_suffix(file_range.path) else 1)


def plan_work_units(files: Sequence[Path], config: CorpusReadConfig) -> list[WorkUnit]:
    """Return work units of similar size. Large files are split if their format allows it, and small ones grouped."""
    unit_bytes = _compute_unit_bytes([FileRange(path) for path in files])
    groups = group_file_ranges([file_range for path in files for file_range in _split_file(path, config, unit_bytes)])
    range_offsets = list(itertools.accumulate(map(len, groups), initial=0))
    return [WorkUnit(index, tuple(group), first_range_index=range_offsets[index]) for index, group in enumerate(groups)]


def group_file_ranges(file_ranges: Sequence[FileRange]) -> list[list[FileRange]]:
    """Return consecutive groups of `file_ranges`. Each group ends once it has reached the size of a work unit."""
    unit_bytes = _compute_unit_bytes(file_ranges)
    groups: list[list[FileRange]] = []
    group_bytes = 0
    for file_range in file_ranges:
        if not groups or group_bytes >= unit_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(file_range)
        group_bytes += max(estimate_text_bytes(file_range), _FILE_OPEN_COST_BYTES)
    return groups


def _compute_unit_bytes(file_ranges: Sequence[FileRange]) -> int:
    total_bytes = sum(map(estimate_text_bytes, file_ranges))
    return min(max(WORK_UNIT_BYTES, total_bytes // _TARGET_MAX_UNIT_COUNT), _MAX_UNIT_BYTES)


def _split_file(path: Path, config: CorpusReadConfig, unit_bytes: int) -> Iterator[FileRange]:
    """Yield ranges of about `unit_bytes` that can be read independently, or else the whole file."""
    size = path.stat().st_size
    if size < 2 * unit_bytes or get_compression_suffix(path):
        yield FileRange(path)
        return
    file_format = "megatron" if path.suffix == ".bin" and config.format == "auto" else resolve_file_format(path, config)
    delimiter = _DOCUMENT_DELIMITERS.get(config.document if file_format == "text" else file_format)
    # These readers return the records that begin within a range, so any offset is a valid boundary.
    if file_format in ("parquet", "megatron") or (file_format == "arrow" and not is_remote(path)):
        yield from (FileRange(path, start, min(start + unit_bytes, size)) for start in range(0, size, unit_bytes))
    elif delimiter and config.encoding == "utf-8":  # In other encodings, a newline byte can be part of a character.
        with path.open("rb") as file:
            start = 0
            while start < size:
                stop = _find_document_end(file, start + unit_bytes, delimiter) or size
                yield FileRange(path, start, stop) if stop - start < size else FileRange(path)
                start = stop
    else:
        yield FileRange(path)


def _find_document_end(file: IO[bytes], start: int, delimiter: re.Pattern[bytes]) -> int | None:
    """Return the offset after the first `delimiter` from `start` on, or None if there is none."""
    file.seek(start)
    while block := file.read(_SEARCH_BLOCK_BYTES + _MAX_DELIMITER_BYTES):
        if match := delimiter.search(block):
            return start + match.end()
        start += _SEARCH_BLOCK_BYTES
        file.seek(start)
    return None
