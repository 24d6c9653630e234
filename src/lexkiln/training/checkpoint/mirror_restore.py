"""Downloads from a run's mirror whatever its directory lacks to resume from the newest checkpoint."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.errors import RunError, UserError
from lexkiln.training.checkpoint.mirror import MARKER_FILES, MirrorListing, RunMirror
from lexkiln.training.checkpoint.reader import CorruptCheckpointError, read_checkpoint_index, require_checksum
from lexkiln.training.checkpoint.store import BEST_MARKER, CHECKPOINT_INDEX_FILE, PINNED_MARKER
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)
_MAX_DOWNLOAD_ATTEMPTS = 3
_ERROR_CLASSES = {error.__name__: error for error in (CorruptCheckpointError, UserError, RunError)}


def restore_run(mirror: RunMirror, run: RunDirectory, group: ParallelGroup) -> None:
    """Bring `run` up to date with `mirror`. All ranks of `group` call this, and they divide the tensor files.

    Besides the newest checkpoint, it restores those that `checkpoint.keep` and `checkpoint.keep_best` retain. Earlier
    milestones stay only in the mirror.
    """
    with contextlib.ExitStack() as locks:
        _Restorer(mirror, run, group, locks).restore()


class _Restorer:
    def __init__(self, mirror: RunMirror, run: RunDirectory, group: ParallelGroup, locks: contextlib.ExitStack) -> None:
        self._locks = locks
        self._mirror = mirror
        self._run = run
        self._store = run.checkpoints
        self._group = group
        self._listing = MirrorListing({})  # Only the first rank lists the mirror.

    def restore(self) -> None:
        newer_steps, retained_steps = self._call_on_first_rank(self._plan_restore)
        restored_steps: list[int] = []
        damaged_steps = []
        for step in newer_steps:
            if restored_steps and step not in retained_steps:
                continue
            try:
                self._download_checkpoint(step)
                restored_steps.append(step)
            except CorruptCheckpointError as error:
                log.warning(f"Skipping the damaged checkpoint {self._mirror.get_checkpoint_directory(step)}: {error}")
                damaged_steps.append(step)
        if newer_steps:
            self._call_on_first_rank(lambda: self._finish_restore(restored_steps, damaged_steps))

    def _plan_restore(self) -> tuple[list[int], list[int]]:
        """Return the mirror's steps after the local ones, newest first, and the steps that the run should have."""
        self._listing = listing = self._mirror.read_listing()
        self._mirror.validate_contents(self._run, listing)
        if listing.is_empty:
            return [], []
        self._locks.enter_context(storage.lock_directory(self._run.directory))
        if not self._run.exists:
            storage.require_empty_directory(self._run.directory, ignore=[self._run.prepared_directory])
            self._download_run_file(storage.RUN_FILE)
        latest_step = self._store.get_latest_step()
        steps = listing.list_steps()
        retained_steps = {*listing.list_steps(BEST_MARKER)[:1], *set(steps) - set(listing.list_steps(PINNED_MARKER))}
        return [step for step in steps if step > latest_step], sorted(retained_steps)

    def _download_checkpoint(self, step: int) -> None:
        """Download and verify the checkpoint of `step`, into a directory that is not yet committed."""
        log.info(f"Downloading step {step} from {self._mirror.address}")
        checksums = self._call_on_first_rank(lambda: self._download_index(step))

        def download_local_part() -> None:
            for name, checksum in sorted(checksums.items())[self._group.rank :: self._group.size]:
                self._download_verified(step, name, functools.partial(require_checksum, expected=checksum))

        self._call_on_all_ranks(download_local_part)

    def _download_index(self, step: int) -> dict[str, str]:
        """Download the index and the markers of `step`, and return the checksum of each tensor file by name."""
        directory = self._store.get_partial_path(step)
        shutil.rmtree(directory, ignore_errors=True)
        self._download_verified(step, CHECKPOINT_INDEX_FILE, read_checkpoint_index)
        checksums = read_checkpoint_index(directory / CHECKPOINT_INDEX_FILE)["files"]
        listed_names = self._listing.checkpoint_sizes[step].keys()
        if missing_names := checksums.keys() - listed_names:
            raise CorruptCheckpointError(f"{min(missing_names)} is missing")
        for name in listed_names & MARKER_FILES:
            (self._mirror.get_checkpoint_directory(step) / name).download(directory / name)
        return checksums

    def _download_verified(self, step: int, name: str, verify: Callable[[Path], object]) -> None:
        """Download one file of `step`. It counts as damaged only if two downloads give the same invalid content."""
        source = self._mirror.get_checkpoint_directory(step) / name
        path = self._store.get_partial_path(step) / name
        invalid_checksums = set()
        for _ in range(_MAX_DOWNLOAD_ATTEMPTS):
            source.download(path)
            try:
                verify(path)
            except CorruptCheckpointError:
                if (checksum := storage.compute_file_checksum(path)) in invalid_checksums:
                    raise CorruptCheckpointError(f"{name} does not match its checksum") from None
                invalid_checksums.add(checksum)
            else:
                storage.sync_path(path)
                return
        raise RunError(f"repeated downloads of {source} return different bytes; check the network connection")

    def _finish_restore(self, restored_steps: list[int], damaged_steps: list[int]) -> None:
        """Commit the checkpoints. The newest comes last, so that the next attempt continues an interrupted restore."""
        if not restored_steps and not self._store.list_steps():
            raise UserError(
                f"every checkpoint in {self._mirror.address} is damaged; restore one, "
                "or use a different checkpoint.mirror and --out"
            )
        for step in damaged_steps:  # Without its index it is an incomplete upload, which the uploader replaces.
            self._mirror.delete_checkpoint(step, [CHECKPOINT_INDEX_FILE])
        if restored_steps:
            for path in self._listing.run_files:
                self._download_run_file(path)
        for step in sorted(restored_steps):
            self._store.publish(step)

    def _download_run_file(self, path: str) -> None:
        destination = self._run.directory / path
        temporary_path = storage.make_temporary_path(destination)
        (self._mirror.directory / path).download(temporary_path)
        storage.sync_path(temporary_path)
        temporary_path.replace(destination)

    def _call_on_first_rank(self, function: Callable[[], Any]) -> Any:
        return self._call_on_all_ranks(function if self._group.rank == 0 else lambda: None)[0]

    def _call_on_all_ranks(self, function: Callable[[], Any]) -> list[Any]:
        """Return every rank's result. If any rank fails, all raise its error, so that none is left waiting."""
        outcome: dict[str, Any]
        try:
            outcome = {"result": function()}
        except (UserError, RunError, OSError) as error:
            name = next((name for name, base in _ERROR_CLASSES.items() if isinstance(error, base)), RunError.__name__)
            outcome = {"error": name, "message": str(error)}
        outcomes = self._group.all_gather_object(outcome)
        for failure in (outcome for outcome in outcomes if "error" in outcome):
            raise _ERROR_CLASSES[failure["error"]](failure["message"])
        return [outcome["result"] for outcome in outcomes]
