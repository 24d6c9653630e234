"""Uploads a run's committed checkpoints to its mirror, in one background thread on each node.

Training never waits for these threads. The first node always uploads the newest checkpoint that the mirror lacks, so a
slow store makes it skip checkpoints. It publishes that step in a request file in the run directory, every node uploads
a part of the tensor files and writes a response, and the first node then uploads the index. The threads use files
rather than collectives, which would have to be ordered with those of the checkpoint writer.
"""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from lexkiln import storage
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.errors import RunError, Stopped, UserError
from lexkiln.training.checkpoint.mirror import MARKER_FILES, MirrorListing, RunMirror
from lexkiln.training.checkpoint.reader import (
    CheckpointReader,
    CorruptCheckpointError,
    read_checkpoint_index,
    require_checksum,
)
from lexkiln.training.checkpoint.store import BEST_MARKER, CHECKPOINT_INDEX_FILE, PINNED_MARKER
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1.0
_RESPONSE_POLL_INTERVAL_SECONDS = 0.1  # Only the first node polls for responses.
_RETRY_DELAY_SECONDS = 60.0
_COORDINATION_DIRECTORY = ".mirror"
_REQUEST_FILE = "request.json"


@contextlib.contextmanager
def upload_in_background(
    mirror: RunMirror | None, run: RunDirectory, keep: int, group: ParallelGroup, local_rank: int
) -> Iterator[None]:
    """Upload `run`, which is locked, to any `mirror` during the block. All ranks of `group` call this.

    If the block succeeds or is `Stopped`, the ranks wait for the remaining uploads.
    """
    if mirror is None:
        yield
        return
    directory = run.directory / _COORDINATION_DIRECTORY
    if group.rank == 0:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        # This claims the mirror, and reports missing permissions before any training.
        (mirror.directory / storage.RUN_FILE).upload(run.directory / storage.RUN_FILE)
    is_uploader = group.all_gather_object(local_rank == 0 or group.rank == 0)
    uploader = MirrorUploader(mirror, run, keep, sum(is_uploader[: group.rank]), sum(is_uploader))
    if is_uploader[group.rank]:
        uploader.start()

    def finish_uploads(is_newest_only: bool) -> None:
        group.barrier()
        error = uploader.finish(is_newest_only) if group.rank == 0 else None
        if error := group.all_gather_object(error)[0]:  # The other nodes serve requests until here.
            raise RunError(f"the run is saved, but its mirror is not up to date: {error}. Repeat the command")

    try:
        yield
    except Stopped:
        try:
            finish_uploads(is_newest_only=True)
        except RunError as error:  # The exit code must still tell the job script that the run has stopped cleanly.
            log.warning(str(error))
        raise
    else:
        finish_uploads(is_newest_only=False)
    finally:
        uploader.stop()


class MirrorUploader:
    """The thread of the node `node_index`. Besides what `run` keeps, the mirror retains its `keep` newest steps."""

    def __init__(self, mirror: RunMirror, run: RunDirectory, keep: int, node_index: int, node_count: int) -> None:
        self._mirror = mirror
        self._run = run
        self._store = run.checkpoints
        self._keep = keep
        self._node_index = node_index
        self._node_count = node_count
        self._directory = run.directory / _COORDINATION_DIRECTORY
        target = self._serve_requests if node_index else self._run_coordinator
        self._thread = threading.Thread(target=target, daemon=True)
        self._finish_event = threading.Event()
        self._stop_event = threading.Event()
        self._is_newest_only = False
        self._last_error: str | None = None
        self._damaged_checkpoints: set[tuple[int, int]] = set()  # The step and the inode of each local one.

    def start(self) -> None:
        self._thread.start()

    def finish(self, is_newest_only: bool) -> str | None:
        """Wait for a last attempt to bring the mirror up to date, and return its error if it fails."""
        log.info(f"Finishing the uploads to {self._mirror.address}")
        self._is_newest_only = is_newest_only
        self._finish_event.set()
        self._thread.join()
        shutil.rmtree(self._directory, ignore_errors=True)
        return self._last_error

    def stop(self) -> None:
        """End the thread without waiting. An upload that is in progress is not completed."""
        self._stop_event.set()
        self._finish_event.set()

    def _run_coordinator(self) -> None:
        mirrored_steps = None
        is_last_attempt = False
        while not is_last_attempt and not self._stop_event.is_set():
            is_last_attempt = self._finish_event.is_set()
            try:
                if (steps := self._store.list_steps()) != mirrored_steps or is_last_attempt:
                    self._last_error = None
                    self._update_mirror()
                    mirrored_steps = steps
            except Exception as error:  # Training continues whatever happens to the mirror.
                self._last_error = _describe_error(error)
                mirrored_steps = None
                if not is_last_attempt:
                    log.warning(f"The mirror is behind, and the upload will be repeated: {self._last_error}")
            self._finish_event.wait(_RETRY_DELAY_SECONDS if mirrored_steps is None else _POLL_INTERVAL_SECONDS)

    def _update_mirror(self) -> None:
        """Upload the checkpoints that the mirror lacks, newest first, and apply retention after each."""
        while not self._stop_event.is_set():
            listing = self._mirror.read_listing()
            self._apply_retention(listing)
            local_steps = self._store.list_steps()[: 1 if self._is_newest_only else None]
            missing_steps = sorted(set(local_steps) - set(listing.list_steps()), reverse=True)
            if not any(self._upload_if_valid(step, listing) for step in missing_steps):
                return

    def _upload_if_valid(self, step: int, listing: MirrorListing) -> bool:
        """Upload the checkpoint of `step`. Return False if it is damaged, or has been deleted since it was listed."""
        with self._store.protect_from_deletion(step):
            if step not in self._store.list_steps():
                return False
            directory = self._store.get_path(step)
            identity = (step, directory.stat().st_ino)  # A resume replaces a damaged checkpoint with a new directory.
            if identity in self._damaged_checkpoints:
                return False
            start_time = time.monotonic()
            try:
                self._upload_checkpoint(step, listing)
            except CorruptCheckpointError as error:
                log.warning(f"The checkpoint {directory} is damaged, and is not mirrored: {error}")
                self._damaged_checkpoints.add(identity)
                return False
            self._store.upload_seconds = time.monotonic() - start_time
        return True

    def _upload_checkpoint(self, step: int, listing: MirrorListing) -> None:
        source = self._store.get_path(step)
        destination = self._mirror.get_checkpoint_directory(step)
        checksums = CheckpointReader(source).file_checksums
        self._mirror.delete_checkpoint(step, listing.checkpoint_sizes[step])  # An interrupted upload left these.
        self._upload_on_all_nodes(step)
        uploaded_sizes = destination.list_files()
        for name in checksums:
            if uploaded_sizes.get(name) != storage.get_file_size(source / name):
                raise RunError(f"{destination / name} is missing or has the wrong size after its upload")
        self._upload_markers(step, uploaded_sizes)
        if step > max(listing.list_steps(), default=0):  # The metrics must cover the mirror's newest checkpoint.
            self._mirror.upload_run_files(self._run)
        if not self._stop_event.is_set():  # Otherwise the run's lock has been released.
            (destination / CHECKPOINT_INDEX_FILE).upload(source / CHECKPOINT_INDEX_FILE)

    def _upload_markers(self, step: int, uploaded_names: Collection[str]) -> None:
        for path in storage.list_directory(self._store.get_path(step)):
            if path.name in MARKER_FILES and path.name not in uploaded_names:
                (self._mirror.get_checkpoint_directory(step) / path.name).upload(path)

    def _apply_retention(self, listing: MirrorListing) -> None:
        """Delete incomplete uploads, and old checkpoints that the run has deleted and that no marker retains."""
        steps = listing.list_steps()
        local_steps = self._store.list_steps()
        kept_steps = {
            *steps[: self._keep],
            *listing.list_steps(PINNED_MARKER),
            *listing.list_steps(BEST_MARKER)[:1],
            *local_steps,
        }
        for step, sizes in listing.checkpoint_sizes.items():
            if step not in kept_steps:
                self._mirror.delete_checkpoint(step, sizes)
            elif step in steps and step in local_steps:  # It may have been pinned after its upload.
                with self._store.protect_from_deletion(step):
                    self._upload_markers(step, sizes)

    def _upload_on_all_nodes(self, step: int) -> None:
        request_id = os.urandom(8).hex()
        storage.write_json(self._directory / _REQUEST_FILE, {"id": request_id, "step": step})
        self._answer_request(request_id, step)
        response_paths = [self._get_response_path(request_id, index) for index in range(self._node_count)]
        while not set(response_paths) <= set(storage.list_directory(self._directory)):
            if self._stop_event.wait(_RESPONSE_POLL_INTERVAL_SECONDS):
                raise RunError("the run has ended")
        responses = list(map(storage.read_json, response_paths))
        for path in response_paths:
            path.unlink()
        for response in filter(None, responses):
            raise (CorruptCheckpointError if response["is_damaged"] else RunError)(response["error"])

    def _serve_requests(self) -> None:
        answered_id = None
        request_path = self._directory / _REQUEST_FILE
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):  # The next poll tries again.
                # Listing the directory invalidates NFS's negative lookup cache.
                request = storage.read_json(request_path) if request_path in self._directory.iterdir() else None
                if request and request["id"] != answered_id:
                    self._answer_request(request["id"], request["step"])
                    answered_id = request["id"]

    def _answer_request(self, request_id: str, step: int) -> None:
        """Verify and upload this node's part of the tensor files of `step`, and write a response with any error."""
        response = None
        try:
            directory = self._store.get_path(step)
            checksums = read_checkpoint_index(directory / CHECKPOINT_INDEX_FILE)["files"]
            for name in sorted(checksums)[self._node_index :: self._node_count]:
                require_checksum(directory / name, checksums[name])
                (self._mirror.get_checkpoint_directory(step) / name).upload(directory / name)
        except Exception as error:  # The first node waits for a response in any case.
            response = {"error": _describe_error(error), "is_damaged": isinstance(error, CorruptCheckpointError)}
        storage.write_json(self._get_response_path(request_id, self._node_index), response)

    def _get_response_path(self, request_id: str, node_index: int) -> Path:
        return self._directory / f"{request_id}-{node_index}.json"


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
