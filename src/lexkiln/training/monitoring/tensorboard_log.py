"""A copy of metrics.jsonl as a TensorBoard event file, which rank 0 keeps if `monitor.tensorboard` is set.

The file is rebuilt each time the run starts. It therefore has the steps from before TensorBoard was enabled, and none
of those that a resume discards.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)
_FILE_PATTERN = "events.out.tfevents.{}.lexkiln"


class TensorBoardLog:
    """Writes `RUN/tensorboard/`. A failure is logged as a warning, and is never raised.

    It uses the synchronous `RecordWriter`, because `SummaryWriter` loses its queue on a kill and fails in a thread.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._metrics = run.metrics
        self._directory = run.directory / "tensorboard"
        self._path = None
        with self._suppress_errors():
            self._path = max(self._directory.glob(_FILE_PATTERN.format("*")), default=None)

    def rebuild(self) -> None:
        """Replace the event file with one that has the current rows of metrics.jsonl."""
        with self._suppress_errors():
            self._directory.mkdir(exist_ok=True)
            for stale_path in self._directory.glob(_FILE_PATTERN.format("*")):
                stale_path.write_bytes(b"")  # If it were deleted, TensorBoard's Python loader would never move on.
            temporary_path = self._directory / "events.tmp"
            with temporary_path.open("wb") as file:
                self._write_stored_rows(file)
            # A running TensorBoard reads files in the order of their names.
            self._path = temporary_path.rename(self._directory / _FILE_PATTERN.format(time.time_ns()))

    def append_row(self, row: Mapping[str, Any]) -> None:
        """Add a row of metrics.jsonl to the file of the latest `rebuild`, if that succeeded."""
        if self._path:
            with self._suppress_errors(), self._path.open("ab") as file:
                _write_event(file, _build_row_event(row, time.time()))

    def _write_stored_rows(self, file: IO[bytes]) -> None:
        """Rows store no time of day, so they are dated as if training had run without a pause until now."""
        step_seconds = self._metrics.compute_step_seconds()
        wall_time = time.time() - sum(step_seconds)
        rows = list(self._metrics.read_rows())
        step_seconds = [0.0] * (len(rows) - len(step_seconds)) + step_seconds  # A fork's first step is not timed.
        _write_event(file, Event(wall_time=wall_time, file_version="brain.Event:2"))
        # This makes a running TensorBoard discard the steps that it has read from the previous file.
        _write_event(file, Event(wall_time=wall_time, step=0, session_log=SessionLog(status=SessionLog.START)))
        for row, seconds in zip(rows, step_seconds, strict=True):
            wall_time += seconds
            _write_event(file, _build_row_event(row, wall_time))

    @contextlib.contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._path = None
            log.warning(f"TensorBoard logging failed, and training continues: {type(error).__name__}: {error}")


def _build_row_event(row: Mapping[str, Any], wall_time: float) -> Event:
    """metrics.jsonl stores a non-finite value as None, and TensorBoard marks a NaN in its chart."""
    values = [
        Summary.Value(tag=name, simple_value=float("nan" if value is None else value))
        for name, value in row.items()
        if name != "step"
    ]
    return Event(wall_time=wall_time, step=row["step"], summary=Summary(value=values))


def _write_event(file: IO[bytes], event: Event) -> None:
    RecordWriter(file).write(event.SerializeToString())
