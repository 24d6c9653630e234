"""Runs work units on threads or on Ray, and stores their results so that a second run redoes only unfinished ones."""

import contextlib
import functools
import itertools
import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt
from tqdm import tqdm

from lexkiln import storage
from lexkiln.config import Config, FrozenModel, get_available_cpu_count
from lexkiln.data.prepared.dataset import SHARDS_SUBDIRECTORY, SPLIT_NAMES, DatasetManifest, PreparedDataset
from lexkiln.data.prepared.shards import Shard
from lexkiln.data_prep.snapshots import InputSnapshot
from lexkiln.data_prep.work_units import WorkUnit
from lexkiln.errors import UserError

log = logging.getLogger(__name__)
RAY_START_SECONDS = 6
HASH_RANGE = 1 << 64
# The `threshold` of the results in work/, where no holdout rule applies. Increase it to invalidate older results.
WORK_VERSION = 2


class PrepareOutputConfig(Config):
    """The settings that `prepare` has for both text and images."""

    val_fraction: float = Field(
        0.01,
        gt=0,
        lt=1,
        description="The fraction of the tokens, or of the images, that is held out for validation. "
        "It is ignored for images that already have a validation split.",
    )
    executor: Literal["auto", "ray", "local"] = Field(
        "auto",
        description="Whether workers are Ray processes (ray) or threads (local). "
        "auto starts Ray only if it is expected to save more than its startup time.",
    )
    workers: PositiveInt | None = Field(
        None, description="The number of workers on this machine. The default is the number of available CPUs."
    )


class WorkUnitResult(FrozenModel):
    """The shards and counts that one work unit produced. It is stored after the shards, so it marks them complete."""

    shards: dict[str, Shard | None]
    documents: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)
    dropped_bytes: dict[str, int] = Field(default_factory=dict)
    edits: dict[str, int] = Field(default_factory=dict)
    parts: list[tuple[str, int]] = Field(default_factory=list)  # Each file range's location unit and line count.
    hashes: tuple[int, int] | None = None  # The lowest and the highest content hash.
    tokens: int = 0
    text_bytes: int = 0
    image_sides: int = 0  # The sum of the images' shorter sides.
    channels: int = 0
    cuts: list[tuple[int, int]] = Field(default_factory=list)  # Each cut document's train and validation record index.


class StoredWorkUnitResult(FrozenModel):
    """A result on disk, with the values that determine whether a later run can reuse it."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    inputs: list[str]  # The checksum of each file range.
    threshold: int  # Identifies the holdout rule that the shards were written under.
    result: WorkUnitResult = Field(validation_alias="receipt", serialization_alias="receipt")

    def is_reusable(self, directory: Path, threshold: int) -> bool:
        shards = filter(None, self.result.shards.values())
        return self.threshold == threshold and all(shard.is_intact(directory) for shard in shards)

    def save(self, path: Path) -> None:
        storage.write_json(path, self.model_dump())


# The arguments are a work unit, the directory for its shards, and the content hash below which a document is held out.
WorkUnitWriter = Callable[[WorkUnit, Path, int], WorkUnitResult]
# A parallel `map`, which yields the results in the order of the items.
MapFunction = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]


def get_result_path(directory: Path, unit_index: int, prefix: str = "") -> Path:
    return directory / f"{prefix}{unit_index:05}.json"


def read_stored_result(path: Path) -> StoredWorkUnitResult | None:
    return StoredWorkUnitResult.model_validate(storage.read_json(path)) if path.exists() else None


def read_finished_manifest(output_directory: Path) -> DatasetManifest | None:
    """Return the manifest in `output_directory`, or None if the dataset is unfinished or cannot be opened."""
    try:
        return PreparedDataset(output_directory).manifest
    except UserError:
        return None


@contextlib.contextmanager
def open_executor(
    config: PrepareOutputConfig, unit_count: int, serial_seconds: float, ray_address: str | None
) -> Iterator[MapFunction]:
    """Yield a map function that runs on the cluster at `ray_address`, on a local Ray cluster or on threads.

    `serial_seconds` estimates the time on one CPU. With `executor=auto`, Ray starts only if it saves more of that time
    than its startup takes.
    """
    worker_count = config.workers or min(get_available_cpu_count(), unit_count)
    is_ray_faster = serial_seconds * (1 - 1 / worker_count) > RAY_START_SECONDS
    if ray_address or config.executor == "ray" or (config.executor == "auto" and is_ray_faster):
        from lexkiln.distributed.ray_cluster import connect_to_cluster, map_on_cluster, start_local_cluster

        if not ray_address:
            log.info(f"Starting Ray with {worker_count} worker(s)")
        with connect_to_cluster(ray_address) if ray_address else start_local_cluster(worker_count):
            yield map_on_cluster
    else:
        thread_pool = ThreadPoolExecutor(worker_count)
        try:
            yield thread_pool.map
        finally:
            thread_pool.shutdown(cancel_futures=True)


def run_work_units(
    writer: WorkUnitWriter,
    units: list[WorkUnit],
    directory: Path,
    threshold: int,
    map_function: MapFunction,
    result_prefix: str = "",
) -> list[WorkUnitResult]:
    """Return the results of `units`, calling `writer` for those that have no reusable result in `directory`."""
    snapshot = _create_snapshot(units)
    run_unit = functools.partial(_run_work_unit, writer, directory.absolute(), threshold, result_prefix)
    progress_bar = tqdm(map_function(run_unit, units), total=len(units), unit="shard", disable=None, leave=False)
    results = []
    kept_count = 0
    dropped_count = 0
    for result in progress_bar:
        results.append(result)
        kept_count += result.documents
        dropped_count += sum(result.dropped.values())
        if kept_count or dropped_count:
            progress_bar.set_postfix_str(f"{kept_count:,} documents kept, {dropped_count:,} dropped", refresh=False)
    snapshot.require_unchanged()
    return results


def _run_work_unit(
    writer: WorkUnitWriter, directory: Path, threshold: int, result_prefix: str, unit: WorkUnit
) -> WorkUnitResult:
    """Return the stored result of `unit` if it is reusable. Otherwise, call `writer` and store its result."""
    _require_shared_directory(directory)
    snapshot = _create_snapshot([unit])
    result_path = get_result_path(directory, unit.index, result_prefix)
    stored = read_stored_result(result_path)
    checksums = _compute_input_checksums(directory, unit, stored)
    if stored and stored.is_reusable(directory, threshold):
        return stored.result
    result_path.unlink(missing_ok=True)
    try:
        result = writer(unit, directory, threshold)
    finally:  # If the input was modified, that is also the cause of any parse error.
        snapshot.require_unchanged()
    StoredWorkUnitResult(inputs=checksums, threshold=threshold, result=result).save(result_path)
    return result


def _create_snapshot(units: Sequence[WorkUnit]) -> InputSnapshot:
    return InputSnapshot(file_range.path for unit in units for file_range in unit.file_ranges)


def require_documents(results: Sequence[WorkUnitResult]) -> None:
    """Raise UserError, with the drop counts, if `results` contain no document."""
    if not any(result.documents for result in results):
        drop_counts = sum_result_counters(results, "dropped")
        summary = ", ".join(f"{reason} {count:,}" for reason, count in drop_counts.most_common())
        raise UserError("the input holds no documents" + (f" that are kept (dropped: {summary})" if summary else ""))


def clamp_threshold(val_fraction: float, results: Sequence[WorkUnitResult]) -> int:
    """Return the threshold nearest to `val_fraction` that leaves no split empty, given two distinct documents."""
    hashes = [content_hash for result in results for content_hash in result.hashes or ()]
    return min(max(int(val_fraction * HASH_RANGE), min(hashes) + 1), max(hashes))


def write_units_with_holdout(
    writer: WorkUnitWriter,
    units: list[WorkUnit],
    output_directory: Path,
    val_fraction: float,
    map_function: MapFunction,
) -> list[WorkUnitResult]:
    """Write `units`, holding documents out by content hash so that all copies of a document share a split.

    If a split would be empty, the threshold is clamped, and the units that this affects are written again.
    """
    shard_directory = output_directory / SHARDS_SUBDIRECTORY
    threshold = int(val_fraction * HASH_RANGE)
    results = run_work_units(writer, units, shard_directory, threshold, map_function)
    require_documents(results)
    clamped_threshold = clamp_threshold(val_fraction, results)
    affected_units = [
        unit
        for unit, result in zip(units, results, strict=True)
        if any((content_hash < threshold) != (content_hash < clamped_threshold) for content_hash in result.hashes or ())
    ]
    new_results = run_work_units(writer, affected_units, shard_directory, clamped_threshold, map_function)
    for unit, result in zip(affected_units, new_results, strict=True):
        results[unit.index] = result
    return results


def require_unchanged_inputs(units: list[WorkUnit], output_directory: Path, map_function: MapFunction) -> None:
    """Raise UserError if the input of a finished unit has changed."""
    load_reusable_results(units, output_directory, None, map_function)


def load_reusable_results(
    units: list[WorkUnit], output_directory: Path, threshold: int | None, map_function: MapFunction
) -> list[WorkUnitResult | None]:
    """Return each unit's result if its shards are intact and were written under `threshold`, and otherwise None.

    Raise UserError if the input of a finished unit has changed.
    """
    shard_directory = (output_directory / SHARDS_SUBDIRECTORY).absolute()
    return list(map_function(functools.partial(_load_reusable_result, shard_directory, threshold), units))


def _load_reusable_result(directory: Path, threshold: int | None, unit: WorkUnit) -> WorkUnitResult | None:
    _require_shared_directory(directory)
    stored = read_stored_result(get_result_path(directory, unit.index))
    if stored is None:
        return None
    _compute_input_checksums(directory, unit, stored)
    return stored.result if threshold is not None and stored.is_reusable(directory, threshold) else None


def _require_shared_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise UserError(
            f"{socket.gethostname()} cannot access {directory.parent}; --out must have the same path on every node"
        )


def _compute_input_checksums(directory: Path, unit: WorkUnit, stored: StoredWorkUnitResult | None) -> list[str]:
    """Return the checksum of each file range of `unit`. Raise UserError if they differ from those in `stored`."""
    checksums = [file_range.compute_checksum() for file_range in unit.file_ranges]
    if stored and stored.inputs != checksums:
        pairs = itertools.zip_longest(checksums, stored.inputs)
        changed_index = next(index for index, (actual, expected) in enumerate(pairs) if actual != expected)
        path = unit.file_ranges[min(changed_index, len(checksums) - 1)].path
        raise UserError(
            f"{path} has changed since {directory.parent} was started; restore it, or use a different --out"
        )
    return checksums


def sum_result_counters(
    results: Sequence[WorkUnitResult], field: Literal["dropped", "dropped_bytes", "edits"]
) -> Counter[str]:
    return sum((Counter(getattr(result, field)) for result in results), Counter())


def compute_manifest_totals(results: Sequence[WorkUnitResult]) -> dict[str, Any]:
    """Return the fields of `DatasetManifest` that are sums or concatenations over `results`."""
    kept_count = sum(result.documents for result in results)
    drop_counts = sum_result_counters(results, "dropped")
    return {
        "documents_in": kept_count + drop_counts.total(),
        "documents_out": kept_count,
        "dropped": dict(sorted(drop_counts.items())),
        "tokens": sum(result.tokens for result in results),
        "text_bytes": sum(result.text_bytes for result in results),
        "splits": {split: [shard for result in results if (shard := result.shards[split])] for split in SPLIT_NAMES},
    }
