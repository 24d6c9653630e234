"""Routes the columns of many sorted tables on disk to many destinations, each of which owns a range of values.

If every destination read its slice of every table, the number of reads would be the product of the two counts. Instead,
while both exceed MAX_FAN_IN, a round of tasks merges slices of MAX_FAN_IN tables into one that covers a narrower range.
A round divides both counts by MAX_FAN_IN and keeps the size of a table, so a task's reads and memory stay bounded.

A table of shape [row_count, column_count] is sorted by its first row, and is stored as one shard record per row.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lexkiln.data.prepared.shards import Shard, ShardedArray, ShardWriter
from lexkiln.data_prep import executor
from lexkiln.data_prep.executor import WORK_VERSION, MapFunction, WorkUnitResult
from lexkiln.data_prep.work_units import WorkUnit

# One round serves 65,536 destinations. This value determines the numbering of stored results, as WORK_VERSION does.
MAX_FAN_IN = 256


class StoredTable(NamedTuple):
    """The table whose rows are the records of `shard` from `first_record` on."""

    shard: Shard
    first_record: int


class TableSelection(NamedTuple):
    """The columns of `tables` whose first value is in `value_range`."""

    tables: Sequence[StoredTable]
    value_range: range


@dataclass(frozen=True)
class SelectionUnit(WorkUnit):
    """A work unit that reads `selection`. Each task receives only its own, not a list of every table."""

    selection: TableSelection


@dataclass(frozen=True)
class TableStore:
    """The tables of `row_count` rows in the shards of `directory` whose names start with `name`."""

    directory: Path
    name: str
    row_count: int

    def write_table(self, unit_index: int, table: np.ndarray) -> WorkUnitResult:
        """Store the sorted `table` as the only output of a unit, and return that unit's result."""
        writer = ShardWriter(self.directory, f"{self.name}-{unit_index:05}", "<u8")
        append_table(writer, table)
        return WorkUnitResult(shards={self.name: writer.finish()})

    def list_tables(self, results: Iterable[WorkUnitResult]) -> list[StoredTable]:
        shards = [shard for result in results if (shard := result.shards[self.name])]
        return [StoredTable(shard, record) for shard in shards for record in range(0, shard.records, self.row_count)]

    def read_columns(self, selection: TableSelection) -> np.ndarray:
        """Return the selected columns, unsorted, with shape [row_count, column_count]."""
        slices = [np.empty((self.row_count, 0), np.uint64)]
        for shard, tables in itertools.groupby(selection.tables, lambda table: table.shard):
            records = ShardedArray(self.directory, [shard], "<u8")
            for _, first_record in tables:
                start = records.count_elements_below(first_record, selection.value_range.start)
                stop = records.count_elements_below(first_record, selection.value_range.stop)
                rows = [records.read_record_slice(first_record + row, start, stop) for row in range(self.row_count)]
                slices.append(np.stack(rows))
        return np.concatenate(slices, axis=1)

    def merge_selection(self, unit: WorkUnit, work_directory: Path, threshold: int) -> WorkUnitResult:
        """Store the columns that `unit` selects as one sorted table."""
        assert isinstance(unit, SelectionUnit)
        return self.write_table(unit.index, sort_columns(self.read_columns(unit.selection)))


def append_table(writer: ShardWriter, table: np.ndarray) -> None:
    if table.size:
        writer.append_records(table.ravel(), np.full(len(table), table.shape[1]))


def sort_columns(table: np.ndarray) -> np.ndarray:
    return table[:, table[0].argsort()]


def route_tables(
    store: TableStore,
    tables: list[StoredTable],
    boundaries: Sequence[int],
    unit_indices: Iterator[int],
    map_function: MapFunction,
) -> list[TableSelection]:
    """Return a selection for each pair of consecutive `boundaries`, with the columns of `tables` between them.

    Merging tasks take their numbers from `unit_indices`, and are resumable like any other work unit.
    """
    # Each group is the tables that may hold columns for a range of destination indices.
    groups = [(tables, range(len(boundaries) - 1))]
    # All groups of a round have about the same counts, so they finish together.
    while any(min(len(sources), len(destinations)) > MAX_FAN_IN for sources, destinations in groups):
        units: list[WorkUnit] = []
        subgroups = []
        for sources, destinations in groups:
            source_batches = list(itertools.batched(sources, MAX_FAN_IN, strict=False))
            for subrange in _split_range(destinations, MAX_FAN_IN):
                value_range = range(boundaries[subrange.start], boundaries[subrange.stop])
                units += [
                    SelectionUnit(next(unit_indices), (), TableSelection(batch, value_range))
                    for batch in source_batches
                ]
                subgroups.append((len(source_batches), subrange))
        results = iter(
            executor.run_work_units(store.merge_selection, units, store.directory, WORK_VERSION, map_function)
        )
        groups = [(store.list_tables(itertools.islice(results, count)), subrange) for count, subrange in subgroups]
    return [
        TableSelection(sources, range(boundaries[index], boundaries[index + 1]))
        for sources, destinations in groups
        for index in destinations
    ]


def _split_range(indices: range, part_count: int) -> list[range]:
    """Return at most `part_count` non-empty, consecutive parts of `indices`, whose lengths differ by at most 1."""
    offsets = [len(indices) * part // part_count for part in range(part_count + 1)]
    return [indices[start:stop] for start, stop in itertools.pairwise(offsets) if start < stop]
