"""Writes the train and validation shards from staged tokens, and reassembles the documents that were cut."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lexkiln import storage
from lexkiln.data.prepared.dataset import SHARDS_SUBDIRECTORY, SPLIT_NAMES, DatasetManifest, PreparedDataset
from lexkiln.data.prepared.shards import ShardedArray, ShardWriter
from lexkiln.data_prep import executor
from lexkiln.data_prep.directory import CUTS_FILE, HOLDOUT_FILE, STAGED_PREFIX, WORK_SUBDIRECTORY
from lexkiln.data_prep.executor import MapFunction, WorkUnitResult
from lexkiln.data_prep.holdout import HoldoutPlan, plan_holdout
from lexkiln.data_prep.sketches import SKETCH_DTYPE
from lexkiln.data_prep.source_locations import DOCUMENT_ID_DTYPE, write_document_ids
from lexkiln.data_prep.work_units import WorkUnit


def load_holdout_plan(output_directory: Path) -> HoldoutPlan | None:
    path = output_directory / SHARDS_SUBDIRECTORY / HOLDOUT_FILE
    return HoldoutPlan.model_validate(storage.read_versioned(path, "data")) if path.exists() else None


def save_holdout_plan(output_directory: Path, plan: HoldoutPlan) -> None:
    storage.write_versioned(output_directory / SHARDS_SUBDIRECTORY / HOLDOUT_FILE, "data", plan.model_dump())


def get_holdout_plan_id(plan: HoldoutPlan) -> int:
    """Return the value that marks a unit's result, so that shards written under another plan are never reused."""
    return int(storage.compute_fingerprint(plan.model_dump()), 16)


def create_holdout_plan(
    output_directory: Path, staged_results: Sequence[WorkUnitResult], dtype: str, val_fraction: float
) -> HoldoutPlan:
    """Plan the holdout from the results of all units' staged tokens."""
    work_directory = output_directory / WORK_SUBDIRECTORY

    def read_sketches() -> Iterator[np.ndarray]:
        for result in staged_results:
            yield from _iter_sketches(work_directory, result)

    def read_document(key: int) -> np.ndarray:
        for result in staged_results:
            for batch_index, sketches in enumerate(_iter_sketches(work_directory, result)):
                for index in np.flatnonzero(sketches["key"] == key):
                    start = (sketches["length"][:index] + 1).sum()
                    token_ids = _open_staged(work_directory, result, "tokens", dtype).read_record(batch_index)
                    return token_ids[start : start + sketches["length"][index]]
        raise KeyError(key)

    document_count = sum(result.documents for result in staged_results)
    token_count = sum(result.tokens for result in staged_results)
    return plan_holdout(read_sketches, read_document, document_count, token_count, val_fraction)


def _open_staged(work_directory: Path, result: WorkUnitResult, name: str, dtype: str) -> ShardedArray:
    shard = result.shards[name]
    return ShardedArray(work_directory, [shard] if shard else [], dtype)


def _iter_sketches(work_directory: Path, result: WorkUnitResult) -> Iterator[np.ndarray]:
    return (record.view(SKETCH_DTYPE) for record in _open_staged(work_directory, result, "sketches", "<u1"))


def write_splits(
    units: Sequence[WorkUnit], output_directory: Path, plan: HoldoutPlan, dtype: str, map_function: MapFunction
) -> list[WorkUnitResult]:
    """Write the shards of `units` according to `plan`, and return their results."""
    writer = SplitWriter(output_directory.absolute(), plan, get_holdout_plan_id(plan), dtype)
    return list(map_function(writer, units))


@dataclass(frozen=True)
class SplitWriter:
    """Replaces one unit's staged tokens by its two shards, so the corpus is never on disk twice."""

    output_directory: Path
    plan: HoldoutPlan
    plan_id: int
    dtype: str

    def __call__(self, unit: WorkUnit) -> WorkUnitResult:
        work_directory = self.output_directory / WORK_SUBDIRECTORY
        shard_directory = self.output_directory / SHARDS_SUBDIRECTORY
        result_path = executor.get_result_path(shard_directory, unit.index)
        stored = executor.read_stored_result(result_path)
        if stored and stored.is_reusable(shard_directory, self.plan_id):  # Ray repeats a task whose result was lost.
            return stored.result
        staged_path = executor.get_result_path(work_directory, unit.index, STAGED_PREFIX)
        staged = executor.StoredWorkUnitResult.model_validate(storage.read_json(staged_path))
        result = self._write_shards(unit.index, staged.result)
        executor.StoredWorkUnitResult(inputs=staged.inputs, threshold=self.plan_id, result=result).save(result_path)
        for shard in filter(None, staged.result.shards.values()):
            shard.remove(work_directory)
        return result

    @functools.cached_property
    def _flipped_keys(self) -> np.ndarray:
        return np.array(self.plan.flipped_keys, np.uint64)

    def _write_shards(self, unit_index: int, staged: WorkUnitResult) -> WorkUnitResult:
        work_directory = self.output_directory / WORK_SUBDIRECTORY
        writers = [
            ShardWriter(self.output_directory / SHARDS_SUBDIRECTORY, f"{name}-{unit_index:05}", self.dtype)
            for name in SPLIT_NAMES
        ]
        record_counts = np.zeros(len(SPLIT_NAMES), np.int64)
        cuts = []
        batches = _open_staged(work_directory, staged, "tokens", self.dtype)
        id_batches = _open_staged(work_directory, staged, "sources", DOCUMENT_ID_DTYPE)
        train_ids = []
        for token_ids, sketches, ids in zip(batches, _iter_sketches(work_directory, staged), id_batches, strict=True):
            for document_indices, pieces in self._split_batch(token_ids, sketches):
                if 0 in pieces:
                    train_ids.append(ids[document_indices])
                if len(pieces) == len(SPLIT_NAMES):
                    cuts.append((int(record_counts[0]), int(record_counts[1])))
                for split_index, (elements, lengths) in pieces.items():
                    writers[split_index].append_records(elements, lengths)
                    record_counts[split_index] += len(lengths)
        shards = {name: writer.finish() for name, writer in zip(SPLIT_NAMES, writers, strict=True)}
        if train_shard := shards["train"]:
            write_document_ids(self.output_directory / SHARDS_SUBDIRECTORY, train_shard, np.concatenate(train_ids))
        return staged.model_copy(update={"shards": shards, "cuts": cuts})

    def _split_batch(
        self, token_ids: np.ndarray, sketches: np.ndarray
    ) -> Iterator[tuple[np.ndarray, dict[int, tuple[np.ndarray, np.ndarray]]]]:
        """Yield the indices of some documents, with their records and lengths by index in SPLIT_NAMES.

        Only a document that is cut has both splits.
        """
        keys = sketches["key"]
        lengths = sketches["length"] + 1
        is_held_out = keys < self.plan.threshold
        if len(self._flipped_keys):
            is_held_out ^= self._flipped_keys.take(np.searchsorted(self._flipped_keys, keys), mode="clip") == keys
        cut = self.plan.cut
        is_cut = np.isin(keys, np.array(cut.keys if cut else [], np.uint64)) & (sketches["length"] >= 2)
        for split_index, is_selected in enumerate([~is_held_out & ~is_cut, is_held_out]):
            if is_selected.any():
                records = _select_records(token_ids, lengths, is_selected)
                yield np.flatnonzero(is_selected), {split_index: (records, lengths[is_selected])}
        for index, stop, length in zip(np.flatnonzero(is_cut), lengths.cumsum()[is_cut], lengths[is_cut], strict=True):
            assert cut is not None
            record = token_ids[stop - length : stop]
            position = cut.find_position(record[:-1])
            head = np.concatenate([record[:position], record[-1:]])
            tail = record[position:]
            yield np.array([index]), {0: (head, np.array([len(head)])), 1: (tail, np.array([len(tail)]))}


def _select_records(elements: np.ndarray, lengths: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return the selected records end to end. Copying consecutive ones as a slice is much faster than a mask."""
    offsets = np.concatenate([[0], lengths.cumsum()])
    run_bounds = offsets[np.diff(is_selected, prepend=False, append=False)].reshape(-1, 2)
    return np.concatenate([elements[start:stop] for start, stop in run_bounds.tolist()])


def save_cuts(output_directory: Path, results: Sequence[WorkUnitResult]) -> None:
    """Store the train and validation record indices of each document that was cut."""
    cuts = []
    offsets = np.zeros(len(SPLIT_NAMES), np.int64)
    for result in results:
        cuts += [(offsets + indices).tolist() for indices in result.cuts]
        offsets += [shard.records if (shard := result.shards[split]) else 0 for split in SPLIT_NAMES]
    storage.write_versioned(output_directory / SHARDS_SUBDIRECTORY / CUTS_FILE, "data", {"cuts": cuts})


def load_cuts(data_directory: Path, manifest: DatasetManifest) -> dict[int, int]:
    """Return the validation record index of each cut document's tail, by the train record index of its head."""
    if manifest.tail_split:  # Earlier releases cut either every document or none.
        return {index: index for index in range(manifest.documents_out)}
    path = data_directory / SHARDS_SUBDIRECTORY / CUTS_FILE
    return dict(storage.read_versioned(path, "data")["cuts"]) if path.exists() else {}


def iter_prepared_documents(dataset: PreparedDataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the split name and the token ids of every document, whole and without its separator."""
    cuts = load_cuts(dataset.directory, dataset.manifest)
    train, validation = map(dataset.open_split, SPLIT_NAMES)
    for index, record in enumerate(train):
        if index in cuts:
            yield "train+validation", np.concatenate([record[:-1], validation.read_record(cuts[index])[:-1]])
        else:
            yield "train", record[:-1]
    tail_indices = set(cuts.values())
    yield from (("validation", record[:-1]) for index, record in enumerate(validation) if index not in tail_indices)
