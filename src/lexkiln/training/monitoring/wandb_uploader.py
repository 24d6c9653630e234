"""The process that sends a run's `WandbOutbox` to Weights & Biases (W&B). It is the only module that imports wandb.

Usage: `python -m lexkiln.training.monitoring.wandb_uploader RUN [TRAINER_PID]`

The client acknowledges nothing: `log` and `finish` return normally after it has given up on a row. Only the server
knows which rows it has stored, so each connection continues from the length of the server's history, and a connection
is replaced if that history stays behind what was logged.
"""

import functools
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import wandb

from lexkiln import storage
from lexkiln.errors import RunError, UserError
from lexkiln.training.monitoring.wandb_outbox import WandbOutbox

log = logging.getLogger("lexkiln.wandb")

_POLL_INTERVAL_SECONDS = 0.25
_PROGRESS_CHECK_SECONDS = 300
_CONFIRMATION_SECONDS = 10  # The server counts rows shortly after it has received them.
_MAX_RETRY_DELAY_SECONDS = 600
_MAX_FINAL_ATTEMPTS = 3
_WANDB_SETTINGS: dict[str, Any] = {
    # By default, W&B uploads the command line, the code diff and the console, and probes cloud metadata addresses.
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "console": "off",
    "silent": True,
    "init_timeout": 60,
    "finish_timeout": _PROGRESS_CHECK_SECONDS,
}


class _Connection:
    """One `wandb.init`, which sends the entries that the W&B run lacks. The entry `i` has the W&B step `offset + i`."""

    def __init__(self, run_directory: Path) -> None:
        self._outbox = WandbOutbox(run_directory)
        self._state_path = self._outbox.directory / "uploader.json"
        self._state = storage.read_json(self._state_path) if self._state_path.exists() else {}
        settings = self._outbox.read_settings()
        self._run = wandb.init(
            **settings["init"], resume="allow", dir=run_directory, settings=wandb.Settings(**_WANDB_SETTINGS)
        )
        # The parallel layout may change when a run resumes.
        self._run.config.update(settings["config"], allow_val_change=True)
        # W&B's built-in step must increase, so it cannot be the training step, which is repeated after a crash.
        self._run.define_metric("*", step_metric="step")
        self._is_online = not (self._run.offline or self._run.disabled)
        if self._is_online:
            log.info(f"Logging to {self._run.url}")
            self._run.log({}, commit=False)  # Until the first `log`, the step of a resumed run is 0.
            self._stored_row_count = self._run.step
            # The W&B run may have rows that predate the outbox, or may have been deleted and created again.
            self._next_step = min(self._state.get(self._run.path, self._stored_row_count), self._stored_row_count)
            self._update_state(self._run.path, self._next_step)
        else:
            self._stored_row_count = self._state.get("offline", 0)
            self._next_step = 0

    def upload(self, is_training: bool) -> None:
        """Send entries until training has ended, and finish the run. Raise RunError if rows do not reach the server."""
        expected_row_count = 0
        last_check_time = time.monotonic()
        while is_training and self._outbox.read_settings()["exit_code"] is None:
            self._log_new_entries()
            if self._is_online and time.monotonic() - last_check_time > _PROGRESS_CHECK_SECONDS:
                previous_row_count = self._stored_row_count
                if not self._confirm_rows(expected_row_count) and self._stored_row_count == previous_row_count:
                    raise RunError(f"the server has stored no row for {_PROGRESS_CHECK_SECONDS} seconds")
                expected_row_count = self._next_step
                last_check_time = time.monotonic()
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._log_new_entries()
        self._finish_run()

    def _log_new_entries(self) -> None:
        for entry in self._outbox.read_new_entries():
            if self._next_step >= self._stored_row_count:
                self._log_entry(entry)
            self._next_step += 1

    def _log_entry(self, entry: Mapping[str, Any]) -> None:
        log_row = functools.partial(self._run.log, step=self._next_step, commit=True)
        if "metrics" in entry:
            log_row(entry["metrics"])
            return
        name = entry["table"]
        rows = entry["rows"]
        try:
            log_row({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})
        except Exception as error:  # A table that is always rejected must not block the entries after it.
            log.warning(f"W&B rejected the table {name}, so it is logged as text: {type(error).__name__}: {error}")
            log_row({f"{name}_json": json.dumps(rows, ensure_ascii=False)})

    def _finish_run(self) -> None:
        settings = self._outbox.read_settings()
        self._run.summary.update(settings.get("summary", {}))
        was_killed = settings["exit_code"] is None
        self._run.finish(exit_code=RunError.exit_code if was_killed else settings["exit_code"])
        if self._run.offline:
            self._update_state("offline", self._next_step)
        deadline = time.monotonic() + _CONFIRMATION_SECONDS
        while self._is_online and not self._confirm_rows(self._next_step):
            if time.monotonic() > deadline:
                raise RunError(f"the server has stored {self._stored_row_count} of {self._next_step} rows")
            time.sleep(1)

    def _confirm_rows(self, row_count: int) -> bool:
        """Return True if the server has at least `row_count` rows."""
        if self._stored_row_count < row_count:
            reported_row_count = wandb.Api().run(self._run.path).lastHistoryStep + 1
            self._stored_row_count = max(self._stored_row_count, reported_row_count)
        return self._stored_row_count >= row_count

    def _update_state(self, key: str, value: int) -> None:
        """Store the offset of the W&B run whose path is `key`, or for "offline" the number of entries logged."""
        storage.write_json(self._state_path, self._state | {key: value})


def _run_connection(run_directory: Path, trainer_pid: int | None) -> NoReturn:
    """Upload over one connection, and exit without wandb's exit handlers, which would wait for the server again."""
    if trainer_pid:  # wandb raises SIGINT when a user stops the run on its web page.
        signal.signal(signal.SIGINT, lambda *_: os.kill(trainer_pid, signal.SIGINT))
    try:
        _Connection(run_directory).upload(is_training=bool(trainer_pid))
    except Exception as error:
        log.warning(f"The upload to W&B failed, and no row is lost: {type(error).__name__}: {error}")
        os._exit(RunError.exit_code)
    os._exit(0)


def upload_with_retries(run_directory: Path, trainer_pid: int | None) -> bool:
    """Connect repeatedly, and return True once W&B has every entry.

    There is no limit on attempts while the parent process `trainer_pid` is training. If it dies, this process exits.
    """
    outbox = WandbOutbox(run_directory)

    def is_training() -> bool:
        if trainer_pid and os.getppid() != trainer_pid:
            sys.exit(RunError.exit_code)  # The run is no longer locked, so its next attempt may already be uploading.
        return bool(trainer_pid) and outbox.read_settings()["exit_code"] is None

    retry_delay = 1
    final_attempt_count = 0
    while final_attempt_count < _MAX_FINAL_ATTEMPTS:
        # Ending a process is the only way to abandon a connection without marking its W&B run as finished.
        process = multiprocessing.get_context("fork").Process(target=_run_connection, args=(run_directory, trainer_pid))
        process.start()
        try:
            while process.is_alive():
                is_training()
                process.join(_POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
        if process.exitcode == 0:
            return True
        retry_time = time.monotonic() + retry_delay
        retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY_SECONDS)
        while is_training() and time.monotonic() < retry_time:
            time.sleep(_POLL_INTERVAL_SECONDS)
        if not is_training():
            final_attempt_count += 1
    return False


def main(run_directory: Path, trainer_pid: int | None = None) -> int:
    """Upload the outbox of `run_directory`, and return the exit code. Without a trainer, lock the directory first."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    outbox = WandbOutbox(run_directory)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ["WANDB_DIR"] = str(outbox.directory)  # wandb.Api creates directories there.
    os.environ.pop("WANDB_SERVICE", None)  # A sweep agent's service process would outlive an abandoned connection.
    try:
        if trainer_pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and training saves first.
            return 0 if upload_with_retries(run_directory, trainer_pid) else RunError.exit_code
        if not outbox.read_settings():
            raise UserError(f"{run_directory} is not a run that logs to W&B: {outbox.settings_path} does not exist")
        with storage.lock_directory(run_directory):
            return 0 if upload_with_retries(run_directory, None) else RunError.exit_code
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:])))
