"""Drops every document that shares a key with an earlier one, in three resumable passes.

1. Each work unit stores its cleaned texts, and their keys in sorted runs.
2. Each partition of the key space gathers its keys, and stores the duplicates that it finds.
3. Each work unit gathers its duplicates, and yields its other texts.

No pass holds more than a few million keys in memory, whatever the size of the corpus. exchange.py routes the keys and
the duplicates from one pass to the next.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lexkiln import storage
from lexkiln.data.prepared.shards import ShardedArray, ShardWriter
from lexkiln.data_prep import executor
from lexkiln.data_prep.cleaning.pipeline import iter_document_batches
from lexkiln.data_prep.config import TextPrepareConfig
from lexkiln.data_prep.directory import WORK_SUBDIRECTORY
from lexkiln.data_prep.drop_log import DocumentBatch, DropLog, make_document_id
from lexkiln.data_prep.exchange import SelectionUnit, TableStore, append_table, route_tables, sort_columns
from lexkiln.data_prep.executor import WORK_VERSION, MapFunction, WorkUnitResult
from lexkiln.data_prep.minhash import DUPLICATE_REASONS, NEAR_DUPLICATE_BIT, compute_dedup_keys
from lexkiln.data_prep.work_units import WorkUnit

MAX_KEYS_PER_RUN = 1 << 21
DocumentSource = Callable[[WorkUnit, DropLog], Iterator[DocumentBatch]]


def _open_key_store(work_directory: Path) -> TableStore:
    """Return the tables whose rows are the key and the document id."""
    return TableStore(work_directory.absolute(), "keys", row_count=2)


def _open_duplicate_store(work_directory: Path) -> TableStore:
    """Return the tables whose rows are the document id, the index in DUPLICATE_REASONS and the original's id."""
    return TableStore(work_directory.absolute(), "copies", row_count=3)


def write_dedup_inputs(
    source: DocumentSource,
    units: list[WorkUnit],
    output_directory: Path,
    config: TextPrepareConfig,
    map_function: MapFunction,
) -> list[WorkUnitResult]:
    """Run pass 1 on the documents that `source` yields, and return the result of each of `units`."""
    work_directory = output_directory / WORK_SUBDIRECTORY
    work_directory.mkdir(exist_ok=True)
    writer = _DedupInputWriter(source, config, MAX_KEYS_PER_RUN)
    return executor.run_work_units(writer, units, work_directory, WORK_VERSION, map_function)


def find_duplicates(
    units: list[WorkUnit], input_results: list[WorkUnitResult], output_directory: Path, map_function: MapFunction
) -> list[WorkUnit]:
    """Run pass 2 on the results of `write_dedup_inputs`, and return `units` as `DeduplicatedSource` needs them."""
    work_directory = output_directory / WORK_SUBDIRECTORY
    key_store = _open_key_store(work_directory)
    duplicate_store = _open_duplicate_store(work_directory)
    key_count = sum(shard.length for result in input_results if (shard := result.shards["keys"])) // key_store.row_count
    partition_count = max(-(-key_count // MAX_KEYS_PER_RUN), 1)
    # All tasks store their results in one directory, so they are numbered in turn: units, partitions, merges.
    merge_indices = itertools.count(len(units) + partition_count)

    key_boundaries = [executor.HASH_RANGE * index // partition_count for index in range(partition_count + 1)]
    key_tables = key_store.list_tables(input_results)
    key_selections = route_tables(key_store, key_tables, key_boundaries, merge_indices, map_function)
    partitions: list[WorkUnit] = [
        SelectionUnit(index, (), selection) for index, selection in enumerate(key_selections, len(units))
    ]
    results = executor.run_work_units(_DuplicateFinder(), partitions, work_directory, WORK_VERSION, map_function)

    range_offsets = itertools.accumulate((len(unit.file_ranges) for unit in units), initial=0)
    id_boundaries = [make_document_id(range_index, 0) for range_index in range_offsets]
    duplicate_tables = duplicate_store.list_tables(results)
    duplicate_selections = route_tables(duplicate_store, duplicate_tables, id_boundaries, merge_indices, map_function)
    return [
        SelectionUnit(unit.index, unit.file_ranges, selection, first_range_index=unit.first_range_index)
        for unit, selection in zip(units, duplicate_selections, strict=True)
    ]


@dataclass(frozen=True)
class _DedupInputWriter:
    """Pass 1: stores one unit's texts, document ids and sorted runs of keys."""

    source: DocumentSource
    config: TextPrepareConfig
    max_keys_per_run: int

    def __call__(self, unit: WorkUnit, work_directory: Path, threshold: int) -> WorkUnitResult:
        drop_log = DropLog(work_directory.parent, f"{unit.index:05}-cleaning", self.config.clean.mask)
        dtypes = {"texts": "<u1", "ids": "<u8", "keys": "<u8"}
        writers = {
            name: ShardWriter(work_directory, f"{name}-{unit.index:05}", dtype) for name, dtype in dtypes.items()
        }
        pending_tables: list[np.ndarray] = []
        pending_key_count = 0
        document_count = 0

        def write_run() -> None:
            append_table(writers["keys"], sort_columns(np.concatenate(pending_tables, axis=1)))
            pending_tables.clear()

        for batch in self.source(unit, drop_log):
            texts = list(batch.values())
            writers["texts"].append_records(np.frombuffer(b"".join(texts), np.uint8), np.array(list(map(len, texts))))
            append_table(writers["ids"], np.array([list(batch)], np.uint64))
            pending_tables.append(np.stack(compute_dedup_keys(batch, self.config.dedup)))
            document_count += len(batch)
            pending_key_count += pending_tables[-1].shape[1]
            if pending_key_count >= self.max_keys_per_run:
                write_run()
                pending_key_count = 0
        if pending_tables:
            write_run()
        shards = {name: writer.finish() for name, writer in writers.items()}
        return WorkUnitResult(shards=shards, documents=document_count, **drop_log.finish())


class _DuplicateFinder:
    """Pass 2: stores the duplicates whose keys are in one partition of the key space."""

    def __call__(self, unit: WorkUnit, work_directory: Path, threshold: int) -> WorkUnitResult:
        assert isinstance(unit, SelectionUnit)
        keys, document_ids = _open_key_store(work_directory).read_columns(unit.selection)
        order = np.lexsort([document_ids, keys])
        keys = keys[order]
        document_ids = document_ids[order]
        original_ids = document_ids[np.searchsorted(keys, keys)]
        duplicates = np.stack([document_ids, keys & NEAR_DUPLICATE_BIT, original_ids])[:, document_ids != original_ids]
        return _open_duplicate_store(work_directory).write_table(unit.index, _select_best_matches(duplicates))


@dataclass(frozen=True)
class DeduplicatedSource:
    """Pass 3: yields the documents of a unit from `find_duplicates`, and logs its duplicates as dropped."""

    work_directory: Path

    def __call__(self, unit: WorkUnit, drop_log: DropLog) -> Iterator[DocumentBatch]:
        assert isinstance(unit, SelectionUnit)
        result_path = executor.get_result_path(self.work_directory, unit.index)
        input_result = executor.StoredWorkUnitResult.model_validate(storage.read_json(result_path)).result
        drop_log.merge_counts(input_result)
        return iter_document_batches(self._iter_documents(unit, input_result, drop_log))

    def _iter_documents(
        self, unit: SelectionUnit, input_result: WorkUnitResult, drop_log: DropLog
    ) -> Iterator[tuple[int, bytes]]:
        shards = input_result.shards
        if not (shards["texts"] and shards["ids"]):
            return
        matches = _open_duplicate_store(self.work_directory).read_columns(unit.selection)
        duplicates = iter(_select_best_matches(matches).T)
        next_duplicate = next(duplicates, None)
        id_records = ShardedArray(self.work_directory, [shards["ids"]], "<u8")
        document_ids = itertools.chain.from_iterable(record.tolist() for record in id_records)
        texts = ShardedArray(self.work_directory, [shards["texts"]], "<u1")
        for document_id, text in zip(document_ids, texts, strict=True):
            if next_duplicate is not None and next_duplicate[0] == document_id:
                _, reason_index, original_id = next_duplicate.tolist()
                reason = DUPLICATE_REASONS[reason_index]
                drop_log.record_drop(document_id, reason, text.tobytes().decode(), original_id=original_id)
                next_duplicate = next(duplicates, None)
            else:
                yield document_id, text.tobytes()


def _select_best_matches(duplicates: np.ndarray) -> np.ndarray:
    """Return one column of `duplicates` per document, sorted by id: an exact match if any, with the first original."""
    duplicates = duplicates[:, np.lexsort(duplicates[::-1])]
    return duplicates[:, np.unique(duplicates[0], return_index=True)[1]]
