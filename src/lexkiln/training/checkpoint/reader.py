"""Reads checkpoints, and reshards them for any parallel layout.

A checkpoint is a directory with an index and one safetensors file of parameter shards for each rank that wrote it. A
shard is identified by its range along the tensor-parallel dimension, and by a range of the flattened elements within
that, which is how ZeRO partitions it. See docs/formats.md.
"""

import logging
import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.config import FrozenModel
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, ParallelGroup
from lexkiln.distributed.parameter_shard import ParameterShard
from lexkiln.distributed.parameter_spec import ALL_ROWS, ParameterSpec
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.shard_file import ShardFile
from lexkiln.training.checkpoint.store import CHECKPOINT_INDEX_FILE, CheckpointStore
from lexkiln.training.stability import StabilityState

log = logging.getLogger(__name__)
_MAX_OPEN_FILES = 128


class TrainerState(FrozenModel):
    """The scalar state that the trainer needs to resume. It is stored as `progress` in the checkpoint index."""

    step: int = 0
    tokens: int = 0
    updates: int = 0  # The number of steps that were not skipped.
    loss_scale: float = 1.0
    steps_at_scale: int = 0  # The number of steps since `loss_scale` last changed.


class CorruptCheckpointError(UserError):
    """A checkpoint's files were read without error, and are missing or have the wrong content."""


def read_checkpoint_index(path: Path) -> dict[str, Any]:
    """Return the content of the index file at `path`, or raise CorruptCheckpointError."""
    try:
        index = storage.retry_io(lambda: storage.read_versioned(path, "checkpoint"))
    except storage.NewerFormatError:
        raise
    except UserError as error:
        raise CorruptCheckpointError(str(error)) from None
    checksum = index.pop("checksum", None)
    if checksum != storage.compute_fingerprint(index):
        raise CorruptCheckpointError(f"{path} does not match its checksum")
    return index | {"checksum": checksum}


def require_checksum(path: Path, expected: str) -> None:
    """Read the tensor file at `path`, and raise CorruptCheckpointError unless its checksum is `expected`."""
    if storage.retry_io(partial(storage.compute_file_checksum, path)) != expected:
        raise CorruptCheckpointError(f"{path} does not match its checksum")


class CheckpointReader:
    """One checkpoint, for one rank of `group`. The constructor validates the index, and `verify_checksums` the tensors.

    A rank's elements are in the files that ranks at about the same relative position wrote, unless the tensor-parallel
    size or the ZeRO stage has changed. So it searches outward from that position, until it has found all of them.
    """

    def __init__(self, directory: Path, group: ParallelGroup = SINGLE_RANK_GROUP) -> None:
        self.directory = directory
        self._group = group
        self._require_files([CHECKPOINT_INDEX_FILE])
        index = read_checkpoint_index(directory / CHECKPOINT_INDEX_FILE)
        self.checksum = index["checksum"]
        self.trainer_state = TrainerState.model_validate(index["progress"])
        self.stability_state = StabilityState.model_validate(index.get("stability", {"step": self.trainer_state.step}))
        self.optimizer_scalar_state = index.get("optimizer", {})
        self.file_checksums: dict[str, str] = index["files"]
        self._require_files(list(self.file_checksums))
        self._files = [ShardFile(directory / name) for name in sorted(self.file_checksums)]
        nearest_index = group.rank * len(self._files) // group.size
        indices = sorted(range(len(self._files)), key=lambda index: abs(index - nearest_index))
        self._nearest_files = [self._files[index] for index in indices]

    def _require_files(self, names: list[str]) -> None:
        if missing_names := set(names) - {path.name for path in storage.list_directory(self.directory)}:
            raise CorruptCheckpointError(f"{self.directory / min(missing_names)} is missing")

    @property
    def tensor_paths(self) -> list[Path]:
        return [file.path for file in self._files]

    @cached_property
    def parameter_names(self) -> set[str]:
        return {name for file in self._files for name in file.ranges}

    def verify_checksums(self, is_resuming: bool = False) -> None:
        """Raise CorruptCheckpointError if a file in this rank's subset of the files does not match its checksum.

        If `is_resuming`, files stay open until `close`. If the rank count is also unchanged, the file that this rank
        verifies is the one that it needs, so it stays in memory instead of being read again.
        """
        for file in self._nearest_files[:_MAX_OPEN_FILES]:
            file.keep_open = is_resuming
        for file in self._files[self._group.rank :: self._group.size]:
            expected = self.file_checksums[file.path.name]
            if not (is_resuming and len(self._files) == self._group.size):
                require_checksum(file.path, expected)
            elif file.load_into_memory() != expected:
                raise CorruptCheckpointError(f"{file.path} does not match its checksum")

    def close(self) -> None:
        for file in self._files:
            file.close()

    def read_shard(self, shard: ParameterShard, slot: str = "weight") -> Tensor:
        """Return the flat values of `shard`. `slot` is "weight" or the name of an optimizer state tensor."""
        if next(self._iter_stored_tp_ranges(shard.name, shard.tp_range)) == shard.tp_range:
            return self._read_elements(shard.name, slot, shard.tp_range, shard.element_range)
        return shard.load_elements(partial(self.read_parameter, slot=slot))

    def read_parameter(
        self, name: str, spec: ParameterSpec, tp_range: range, rows: slice = ALL_ROWS, slot: str = "weight"
    ) -> Tensor:
        """Return `rows` of the shard `tp_range` of a parameter or of its optimizer state, whatever layout wrote it."""
        global_rows = (range(spec.shape[0]) if spec.shard_dim else tp_range)[rows]
        required_range = tp_range if spec.shard_dim else global_rows
        parts = []
        for stored_range in sorted(self._iter_stored_tp_ranges(name, required_range), key=lambda part: part.start):
            overlap = _make_relative(_intersect_ranges(required_range, stored_range), stored_range)
            stored_rows = global_rows if spec.shard_dim else overlap
            row_shape = spec.get_shard_shape(stored_range)[1:]
            row_size = math.prod(row_shape)
            elements = range(stored_rows.start * row_size, stored_rows.stop * row_size)
            values = self._read_elements(name, slot, stored_range, elements).view(len(stored_rows), *row_shape)
            parts.append(spec.get_shard(values, overlap) if spec.shard_dim else values)
        return parts[0] if len(parts) == 1 else torch.cat(parts, spec.shard_dim or 0)

    def _iter_stored_tp_ranges(self, name: str, tp_range: range) -> Iterator[range]:
        """Yield the stored tensor-parallel ranges of the parameter `name` that together cover `tp_range`."""
        overlap_sizes: dict[range, int] = {}
        for file in self._iter_files(name):
            stored_range = file.ranges[name].tp_range
            if stored_range not in overlap_sizes and (overlap := _intersect_ranges(tp_range, stored_range)):
                yield stored_range
                overlap_sizes[stored_range] = len(overlap)
                if sum(overlap_sizes.values()) == len(tp_range):
                    return

    def _read_elements(self, name: str, slot: str, tp_range: range, element_range: range) -> Tensor:
        """Return `element_range` of the flattened stored shard `tp_range`, from all ZeRO partitions that overlap it."""
        output = torch.empty(len(element_range))
        missing_count = len(element_range)
        files = self._iter_files(name)
        while missing_count:
            file = next(files)
            stored = file.ranges[name]
            if stored.tp_range == tp_range and (overlap := _intersect_ranges(element_range, stored.element_range)):
                destination = output.narrow(0, overlap.start - element_range.start, len(overlap))
                file.read_elements(f"{slot}/{name}", overlap.start - stored.element_range.start, destination)
                missing_count -= len(overlap)
        return output

    def _iter_files(self, name: str) -> Iterator[ShardFile]:
        """Yield the files that hold a part of the parameter `name`, nearest first. Asking for more is an error."""
        yield from (file for file in self._nearest_files if name in file.ranges)
        raise UserError(f"the checkpoint {self.directory} is missing all or part of the parameter {name}")


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _make_relative(inner: range, outer: range) -> range:
    """Return `inner` as offsets from the start of `outer`."""
    return range(inner.start - outer.start, inner.stop - outer.start)


def find_latest_valid_checkpoint(
    store: CheckpointStore, reader_group: ParallelGroup = SINGLE_RANK_GROUP, is_resuming: bool = False
) -> CheckpointReader | None:
    """Return the newest checkpoint that passes its checksums, or None if `store` has no checkpoint at all.

    The ranks in `reader_group` divide the files among them, and all reach the same result. An I/O error is raised
    rather than treated as corruption, because falling back to an older checkpoint would discard valid work.
    """
    steps = reader_group.all_gather_object(store.list_steps())[0]
    for step in steps:
        checkpoint = None
        try:
            candidate = CheckpointReader(store.get_path(step), reader_group)
            candidate.verify_checksums(is_resuming)
            checkpoint = candidate
        except CorruptCheckpointError as error:
            log.warning(f"Skipping the damaged checkpoint {store.get_path(step)}: {error}")
        failed_rank_count = reader_group.all_reduce_(torch.tensor(int(checkpoint is None)))
        if not failed_rank_count:
            return checkpoint
    if steps:
        raise UserError(f"every checkpoint in {store.directory} is damaged; restore one, or use a different --out")
    return None
