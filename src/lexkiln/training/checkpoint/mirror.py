"""A run's copy in an object store. It has the layout of a run directory, so that a plain download of it is a run.

A store cannot rename a directory, so a checkpoint's index is uploaded last and deleted first: a checkpoint is complete
if and only if it has one. See mirror_upload.py and mirror_restore.py for the two directions.
"""

import contextlib
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lexkiln import storage
from lexkiln.data.io.remote import parse_directory
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.config import CheckpointConfig
from lexkiln.training.checkpoint.store import BEST_MARKER, CHECKPOINT_INDEX_FILE, PINNED_MARKER, CheckpointStore
from lexkiln.training.monitoring.wandb_sweeps import get_sweep_trial_id
from lexkiln.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from lexkiln.data.io.remote_path import RemotePath

METRICS_FILE = "metrics.jsonl"
MARKER_FILES = (PINNED_MARKER, BEST_MARKER)
# Only files whose paths match these two patterns are ever written, read or deleted. Any other file is the user's.
_RUN_FILE_PATH = re.compile(
    r"(run|schedule|about|inherited|custom_sources|parameters)\.json|config\.yaml|metrics\.jsonl|wandb/id"
    r"|tokenizer/\w[\w.-]*(?<!\.partial)"
)
_CHECKPOINT_FILE_PATH = re.compile(
    r"checkpoints/step-(\d{8}|[1-9]\d{8,})/(checkpoint\.json|rank-\d{5,}\.safetensors|pinned|best\.json)"
)


class MirrorListing:
    """The files of a mirror at one time."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.is_empty = all(path.endswith(storage.PARTIAL_SUFFIX) for path in sizes)
        self.run_files = sorted(filter(_RUN_FILE_PATH.fullmatch, sizes), key=lambda path: path != storage.RUN_FILE)
        self.checkpoint_sizes: dict[int, dict[str, int]] = defaultdict(dict)  # by step and file name
        for match in filter(None, map(_CHECKPOINT_FILE_PATH.fullmatch, sizes)):
            self.checkpoint_sizes[int(match[1])][match[2]] = sizes[match[0]]

    def list_steps(self, marker: str = CHECKPOINT_INDEX_FILE) -> list[int]:
        """Return the steps of the complete checkpoints that have the file `marker`, newest first."""
        required_names = {CHECKPOINT_INDEX_FILE, marker}
        steps = (step for step, sizes in self.checkpoint_sizes.items() if required_names <= sizes.keys())
        return sorted(steps, reverse=True)


class RunMirror:
    """The mirror at the fsspec address `address`. Creating an instance contacts nothing."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.directory = cast("RemotePath", parse_directory(address))

    def read_listing(self) -> MirrorListing:
        return MirrorListing(self.directory.list_files())

    def get_checkpoint_directory(self, step: int) -> RemotePath:
        return cast("RemotePath", CheckpointStore(cast(Path, self.directory)).get_path(step))

    def validate_contents(self, run: RunDirectory, listing: MirrorListing) -> None:
        """Raise UserError unless the mirror is empty, or holds a run that is `run` if that exists."""
        if storage.RUN_FILE not in listing.run_files:
            if not listing.is_empty:
                raise UserError(f"{self.address} is not empty and holds no run; use a different checkpoint.mirror")
        elif run.exists and self._read_record() != storage.read_json(run.directory / storage.RUN_FILE):
            raise UserError(f"{self.address} holds another run than {run.directory}; use a different checkpoint.mirror")

    def _read_record(self) -> object:
        return storage.read_json(cast(Path, self.directory / storage.RUN_FILE))

    def upload_run_files(self, run: RunDirectory) -> None:
        """Upload everything that a resume needs besides a checkpoint."""
        subdirectories = (run.directory, run.directory / "tokenizer", run.directory / "wandb")
        paths = [path for directory in subdirectories for path in storage.list_directory(directory)]
        with tempfile.TemporaryDirectory(prefix="lexkiln-") as temporary_directory:
            for name in filter(_RUN_FILE_PATH.fullmatch, (str(path.relative_to(run.directory)) for path in paths)):
                snapshot_path = Path(temporary_directory) / "snapshot"  # Training appends to the metrics meanwhile.
                shutil.copyfile(run.directory / name, snapshot_path)
                (self.directory / name).upload(snapshot_path)

    def delete_checkpoint(self, step: int, names: Collection[str]) -> None:
        """Delete the files `names` of the checkpoint of `step`, and its index before any other."""
        directory = self.get_checkpoint_directory(step)
        directory.delete_files([name for name in names if name == CHECKPOINT_INDEX_FILE])
        directory.delete_files([name for name in names if name != CHECKPOINT_INDEX_FILE])

    @contextlib.contextmanager
    def locate_record(self, run: RunDirectory) -> Iterator[Path]:
        """Yield the directory against which a command that resumes `run` is validated. Nothing is written to `run`.

        If `run` has lost what the mirror has, that is a temporary directory with the mirror's settings, and with an
        empty directory for each of its checkpoints. A UserError of the block then names the mirror instead.
        """
        listing = self.read_listing()
        self.validate_contents(run, listing)
        if listing.is_empty or (run.exists and (run.checkpoints.list_steps() or not listing.list_steps())):
            yield run.directory
            return
        if not run.exists:
            storage.require_empty_directory(run.directory, ignore=[run.prepared_directory])
        with tempfile.TemporaryDirectory(prefix="lexkiln-") as name:
            for path in listing.run_files:
                if path != METRICS_FILE:
                    (self.directory / path).download(Path(name) / path)
            for step in listing.list_steps():
                CheckpointStore(Path(name)).get_path(step).mkdir(parents=True)
            try:
                yield Path(name)
            except UserError as error:
                if name not in str(error):
                    raise
                raise UserError(str(error).replace(name, self.address).replace("--out", "checkpoint.mirror")) from None


def open_mirror(config: CheckpointConfig, run: RunDirectory) -> RunMirror | None:
    """Return the mirror that `config` names, or if it does not set that key, the one of the run's previous attempt."""
    address = config.mirror if "mirror" in config.model_fields_set else run.read_checkpoint_settings().get("mirror")
    if not address:
        return None
    trial_id = get_sweep_trial_id()  # All trials of a sweep have the same settings.
    return RunMirror(f"{address}/{trial_id}" if trial_id else address)
