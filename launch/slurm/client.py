"""Runs Slurm's commands, and manages the directory that holds a job's script, record and log."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lexkiln import storage
from lexkiln.errors import RunError, UserError

_COMMAND_TIMEOUT_SECONDS = 120
_TERMINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_REVOKED_STATE = "REVOKED"  # on the cluster of a federation that accepted a job, once another has started it
_OPTION_VARIABLE = re.compile("SLURM_(?!CONF|JWT|CLUSTERS)|SQUEUE_|SCANCEL_")
# Slurm logs a reason, such as DUE TO TIME LIMIT, before the asterisks unless a user ran scancel.
_SCANCEL_LOG_LINE = re.compile(r"JOB .* CANCELLED AT \S+ \*")
_LOG_TAIL_BYTES = 1 << 16
_SCRIPT_FILE = "job.sh"
_RECORD_FILE = "job.json"
_CRASH_LOG_FILE = "crashes"  # the script appends one line per consecutive crash
SUSPECT_HOSTS_FILE = "suspect-hosts"  # the script appends the host that each crash names
JOB_DIRECTORY_VARIABLE = "LEXKILN_JOB_DIRECTORY"
JOB_START_LOG_PREFIX = "lexkiln: starting job"


def run_slurm_command(*command: str, working_directory: Path | None = None) -> str:
    """Run `command` and return its standard output. Raise UserError if it fails, or RunError if it times out."""
    if shutil.which(command[0]) is None:
        raise UserError(f"{command[0]} is not on the PATH; use a login node of the cluster, or --dry-run")
    # Inside an allocation, Slurm would apply the allocation's SLURM_* variables as options of the new job.
    # A user's SQUEUE_* and SCANCEL_* variables are filters, which would silently skip the job.
    environment = {name: value for name, value in os.environ.items() if not _OPTION_VARIABLE.match(name)}
    try:
        process = subprocess.run(
            command,
            cwd=working_directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise RunError(
            f"{command[0]} timed out after {_COMMAND_TIMEOUT_SECONDS} seconds; check Slurm with `scontrol ping`"
        ) from None
    if process.returncode:
        raise UserError(process.stderr.strip() or process.stdout.strip())
    return process.stdout.strip()


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job. Slurm names its `cluster` only if several were on offer, and each may use the same ids."""

    id: str
    cluster: str | None = None

    @property
    def cluster_options(self) -> list[str]:
        """The options that direct a Slurm command to this job's cluster."""
        return [f"--clusters={self.cluster}"] if self.cluster else []

    @property
    def cancel_command(self) -> list[str]:
        return ["scancel", *self.cluster_options, self.id]

    def to_dict(self) -> dict[str, str]:
        return {"id": self.id, "cluster": self.cluster} if self.cluster else {"id": self.id}


@dataclass(frozen=True)
class JobDirectory:
    """The directory `OUT.job`, which holds the sbatch script, the log and the markers of the job that writes `OUT`."""

    path: Path

    @classmethod
    def from_output_path(cls, output_path: Path) -> Self:
        """Return the job directory next to `output_path`. It is not inside, as most commands require an empty --out."""
        return cls(Path(f"{os.path.abspath(output_path.expanduser())}.job"))  # noqa: PTH100

    @property
    def log_path(self) -> Path:
        return self.path / "job.log"

    @property
    def done_marker_path(self) -> Path:
        return self.path / "done"

    @property
    def input_fingerprints_path(self) -> Path:
        return self.path / "inputs.json"

    def require_available(self) -> None:
        """Raise UserError if the directory contains files and `submit` did not create it."""
        script_path = self.path / _SCRIPT_FILE
        is_job_directory = script_path.is_file() and JOB_START_LOG_PREFIX.encode() in script_path.read_bytes()
        if storage.list_contents(self.path) and not is_job_directory:
            raise UserError(f"{self.path} holds files that `submit` did not write; move it, or use a different --out")

    def read_record(self) -> dict[str, Any]:
        """Return the `id`, `command` and any `cluster` of the latest submitted job, or an empty dict without one."""
        self.require_available()
        record_path = self.path / _RECORD_FILE
        return storage.read_json(record_path) if record_path.exists() else {}

    def read_job(self) -> SlurmJob:
        """Return the most recently submitted job, which must exist."""
        record = self.read_record()
        return SlurmJob(record["id"], record.get("cluster"))

    def query_state(self) -> dict[str, str]:
        """Return the job's `state` in Slurm and its `reason`, if any, or an empty dict if Slurm no longer lists it.

        Slurm purges a job a few minutes after it ends and may reuse its id, so the working directory must match too.
        """
        job = self.read_job()
        states = self._query_queue(job.id, job.cluster_options)
        if any(state["state"] == _REVOKED_STATE for state in states):
            states = self._query_queue(job.id, ["--clusters=all"])
        return next((state for state in states if state["state"] != _REVOKED_STATE), {})

    def _query_queue(self, job_id: str, options: Sequence[str]) -> list[dict[str, str]]:
        """Return the state of this directory's job on each of the clusters that `options` select and that list it."""
        command = ["squeue", *options, "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r|%Z"]
        try:
            output = run_slurm_command(*command)
        except UserError as error:
            if "Invalid job id" not in str(error):  # squeue has the same exit code for every error
                raise
            return []
        matches = re.findall(rf"^(\w+)\|([^|]*)\|{re.escape(str(self.path.resolve()))}$", output, re.MULTILINE)
        return [{"state": state} | ({} if reason == "None" else {"reason": reason}) for state, reason in matches]

    def is_queued(self) -> bool:
        """Return True if the most recently submitted job is pending or running."""
        return bool(self.read_record()) and is_job_active(self.query_state())

    def submit(
        self, script: str, argv: Sequence[str], options: Sequence[str], dependencies: Sequence[SlurmJob]
    ) -> SlurmJob:
        """Submit `script`, which runs the lexkiln command `argv`, and return the job.

        The job starts after the jobs in `dependencies` have succeeded. The sbatch `options` are also in the script,
        but are repeated on the command line because the user's SBATCH_* variables override #SBATCH directives.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        crash_log_paths = (self.path / _CRASH_LOG_FILE, self.path / SUSPECT_HOSTS_FILE)
        for stale_path in (self.done_marker_path, self.input_fingerprints_path, *crash_log_paths):
            stale_path.unlink(missing_ok=True)
        storage.write_text(self.path / _SCRIPT_FILE, script)
        command = ["sbatch", "--parsable", *options, f"--output={_escape_filename_pattern(self.log_path)}"]
        if dependencies:
            command.append(f"--dependency=afterok:{':'.join(dependency.id for dependency in dependencies)}")
            if _has_cluster_choice(options):  # Outside a federation, another cluster would not know those ids.
                command += dependencies[0].cluster_options
        output = run_slurm_command(*command, _SCRIPT_FILE, working_directory=self.path)
        job = SlurmJob(*output.splitlines()[-1].split(";"))  # the line is "ID" or "ID;CLUSTER"
        storage.write_json(self.path / _RECORD_FILE, job.to_dict() | {"command": list(argv)})
        return job

    def cancel_job(self) -> bool:
        """Cancel the most recently submitted job. Return False, and do nothing, if it has already ended."""
        if not self.is_queued():
            return False
        job = self.read_job()
        # The job's script may be about to run `scontrol requeue`, which would restart even a canceled job. The update
        # fails if the job has just ended or the site forbids updates, and neither must prevent the cancellation.
        with contextlib.suppress(UserError):
            run_slurm_command("scontrol", *job.cluster_options, "update", f"JobId={job.id}", "Requeue=0")
        run_slurm_command(*job.cancel_command)
        return True

    def read_log(self, line_count: int | None) -> str:
        """Return the last `line_count` lines of the log, or all of them if it is None."""
        if line_count is None:
            return self._read_log_tail(sys.maxsize).decode(errors="replace")
        byte_count = _LOG_TAIL_BYTES
        while len(tail := self._read_log_tail(byte_count)) == byte_count and tail.count(b"\n") <= line_count:
            byte_count *= 2
        return b"".join(io.BytesIO(tail).readlines()[-line_count:]).decode(errors="replace")

    def _read_log_tail(self, byte_count: int) -> bytes:
        """Return at most the last `byte_count` bytes of the log, which does not exist until the job starts."""
        if not self.log_path.exists():
            return b""
        with self.log_path.open("rb") as file:
            byte_count = min(byte_count, file.seek(0, os.SEEK_END))
            file.seek(-byte_count, os.SEEK_CUR)
            return file.read(byte_count)

    def find_logged_error(self) -> str | None:
        """Return the first error logged since the job last started, preferring lexkiln's to Python's or Slurm's."""
        log_tail = self._read_log_tail(_LOG_TAIL_BYTES).decode(errors="replace")
        lines = log_tail.rpartition(JOB_START_LOG_PREFIX)[2].splitlines()
        for line in lines:
            if line.startswith("error: "):
                return line.removeprefix("error: ")
        if any(_SCANCEL_LOG_LINE.search(line) for line in lines):
            return None
        return next((line for line in lines if re.search("[Ee]rror: ", line)), None)


def _has_cluster_choice(options: Sequence[str]) -> bool:
    """Return False if the sbatch `options` name exactly one cluster."""
    values = [option.partition("=")[2] for option in options if option.startswith(("--cluster=", "--clusters="))]
    return not values or values[-1] == "all" or "," in values[-1]


def _escape_filename_pattern(path: Path) -> str:
    """Escape `path` for `sbatch --output`, which expands % anywhere in the path unless the path has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def is_job_active(state: dict[str, str]) -> bool:
    """Return True if `state`, from `JobDirectory.query_state`, describes a job that has not ended."""
    return bool(state) and state["state"] not in _TERMINAL_STATES
