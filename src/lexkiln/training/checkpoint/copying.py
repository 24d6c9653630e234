"""Gives a fork its own copy of a checkpoint of its parent."""

import shutil
from pathlib import Path

from lexkiln import storage
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.training.checkpoint.reader import CheckpointReader
from lexkiln.training.checkpoint.store import CHECKPOINT_INDEX_FILE, CheckpointStore


def copy_checkpoint(source: CheckpointStore, step: int, destination: CheckpointStore, group: ParallelGroup) -> None:
    """Copy the checkpoint of `step`. The ranks of `group` divide the files, and all of them must call this."""
    checkpoint = CheckpointReader(source.get_path(source.resolve_step(step)))
    partial_directory = destination.get_partial_path(step)
    partial_directory.mkdir(parents=True, exist_ok=True)
    paths = [checkpoint.directory / CHECKPOINT_INDEX_FILE, *checkpoint.tensor_paths]
    for path in paths[group.rank :: group.size]:
        _link_or_copy(path, partial_directory / path.name)
    group.barrier()
    if group.rank == 0:
        destination.commit(step, keep=1)
    group.barrier()


def _link_or_copy(source: Path, destination: Path) -> None:
    """A checkpoint's files never change, so a hard link is as good as a copy, and takes no time or space."""
    destination.unlink(missing_ok=True)
    try:
        destination.hardlink_to(source)
    except OSError:  # The source is on another file system, or belongs to another user.
        shutil.copyfile(source, destination)
        storage.sync_path(destination)
