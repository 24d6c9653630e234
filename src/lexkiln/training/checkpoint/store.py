"""Lists, commits and deletes the checkpoints in a run's checkpoints/ directory."""

import contextlib
import itertools
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from lexkiln import storage
from lexkiln.errors import UserError

CHECKPOINT_INDEX_FILE = "checkpoint.json"
PINNED_MARKER = "pinned"  # A checkpoint directory that contains this file is never deleted.
BEST_MARKER = "best.json"  # The metric and its value, in a checkpoint that was the best by it when it was saved.
_MAX_LISTED_STEPS = 10
_CHECKPOINT_NAME = re.compile(r"step-(\d+)")
_DELETION_LOCK = threading.Lock()  # between the threads that commit and that upload checkpoints


class CheckpointStore:
    """Manages checkpoint directories by step. It never reads their tensors."""

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / "checkpoints"
        # This file is outside that directory, so that a resume can detect that the checkpoints have been removed.
        self.last_step_path = run_directory / "last_checkpoint.txt"
        self.upload_seconds = 0.0  # The duration of the latest upload to a mirror.
        self._protected_path: Path | None = None
        self._is_deletion_deferred = False

    def get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:08}"

    def list_steps(self) -> list[int]:
        """Return the steps that have a complete checkpoint, newest first."""
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in storage.list_directory(self.directory))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def get_latest_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 if there is none."""
        return max(self.list_steps(), default=0)

    def get_partial_path(self, step: int) -> Path:
        """Return the directory in which the checkpoint of `step` is written, until `commit`."""
        return self.get_path(step).with_suffix(storage.PARTIAL_SUFFIX)

    def resolve_step(self, step: int | Literal["best"] | None) -> int:
        """Return the stored step that `step` names, by default the newest. Raise UserError if there is none."""
        steps = self.list_steps()
        run_directory = self.directory.parent
        if not steps:
            raise UserError(f"the run {run_directory} has no checkpoint yet; wait for its first one, or resume the run")
        if step == "best":
            if best_steps := [best_step for best_step, _ in self._read_best_scores().values()]:
                return max(best_steps)
            raise UserError(f"the run {run_directory} has no best checkpoint, because it has no checkpoint.keep_best")
        if step is None or step in steps:
            return step or steps[0]
        nearest_steps = sorted(sorted(steps, key=lambda stored: abs(stored - step))[:_MAX_LISTED_STEPS])
        raise UserError(
            f"the run {run_directory} has no checkpoint at step {step}; "
            f"the nearest are at {', '.join(map(str, nearest_steps))}"
        )

    def mark_if_best(self, step: int, metric: str, value: float) -> None:
        """Exempt the uncommitted checkpoint of `step` from deletion for as long as it is the best by `metric`."""
        _, best_value = self._read_best_scores().get(metric, (None, None))
        if best_value is None or (value > best_value if "accuracy" in metric else value < best_value):
            storage.write_json(self.get_partial_path(step) / BEST_MARKER, {"metric": metric, "value": value})

    def commit(self, step: int, keep: int, healthy_step: int | None = None) -> None:
        """Publish a fully written checkpoint, and only then delete unpinned ones beyond the newest `keep`.

        `healthy_step` is also kept: it is the last checkpoint before a rise of the loss that has not ended.
        """
        self.publish(step)
        with _DELETION_LOCK:
            kept_steps = filter(None, [*self.list_steps()[:keep], healthy_step])
            for path in set(self.list_unpinned()) - set(map(self.get_path, kept_steps)):
                if path == self._protected_path:
                    self._is_deletion_deferred = True
                else:
                    _delete_checkpoint(path)

    def publish(self, step: int) -> None:
        """Give the fully written checkpoint of `step` its final name."""
        storage.sync_path(self.get_partial_path(step))
        self.get_partial_path(step).rename(self.get_path(step))
        storage.sync_path(self.directory)
        storage.write_text(self.last_step_path, f"{step}\n")

    @contextlib.contextmanager
    def protect_from_deletion(self, step: int) -> Iterator[None]:
        """Defer any deletion of the checkpoint of `step` to the end of the block, in which it is being uploaded."""
        with _DELETION_LOCK:
            self._protected_path = self.get_path(step)
            self._is_deletion_deferred = False
        try:
            yield
        finally:
            with _DELETION_LOCK:
                self._protected_path = None
                if self._is_deletion_deferred:
                    _delete_checkpoint(self.get_path(step))

    def list_unpinned(self) -> list[Path]:
        """Return the checkpoint directories that checkpoint.keep may delete, newest first."""
        best_steps = {step for step, _ in self._read_best_scores().values()}
        paths = (self.get_path(step) for step in self.list_steps() if step not in best_steps)
        return [path for path in paths if path / PINNED_MARKER not in storage.list_directory(path)]

    def pin(self, directory: Path) -> None:
        """Exempt the checkpoint in `directory` from deletion by checkpoint.keep."""
        text = "Delete this file to let checkpoint.keep apply to this checkpoint.\n"
        storage.write_text(directory / PINNED_MARKER, text)

    def _read_best_scores(self) -> dict[str, tuple[int, float]]:
        """Return the step and the value of the best checkpoint by each metric, which is the newest that is marked."""
        scores = {}
        for step in reversed(self.list_steps()):
            if (path := self.get_path(step) / BEST_MARKER) in storage.list_directory(path.parent):
                marker = storage.read_json(path)
                scores[marker["metric"]] = (step, marker["value"])
        return scores

    def roll_back(self, step: int) -> None:
        """Prepare to resume from `step`: delete incomplete saves, and rename later, corrupt checkpoints."""
        self.directory.mkdir(exist_ok=True)
        for path in storage.list_directory(self.directory):
            if path.suffix == storage.PARTIAL_SUFFIX and _CHECKPOINT_NAME.fullmatch(path.stem):
                shutil.rmtree(path)
        for later_step in self.list_steps():
            if later_step > step:
                _mark_as_corrupt(self.get_path(later_step))


def _delete_checkpoint(directory: Path) -> None:
    """Rename `directory` and then delete it, so that a kill leaves no half-deleted checkpoint under a valid name."""
    shutil.rmtree(directory.rename(directory.with_suffix(storage.PARTIAL_SUFFIX)))


def _mark_as_corrupt(checkpoint_directory: Path) -> None:
    """Rename `checkpoint_directory` with the first unused suffix of .damaged, .damaged-2, and so on."""
    suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
    candidate_paths = map(checkpoint_directory.with_suffix, suffixes)
    checkpoint_directory.rename(next(path for path in candidate_paths if not path.exists()))
