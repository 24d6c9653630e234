"""The `logs` and `cancel` commands, for the output of a submitted command or for a pipeline."""

from collections.abc import Sequence
from pathlib import Path

from lexkiln.commands.results import CancelResult, JobCancellation, JobLog, LogsResult
from lexkiln.commands.submit_stages import parse_stages
from lexkiln.commands.validation import require_no_overrides
from lexkiln.errors import RunError, UserError
from lexkiln.launch.slurm.client import JobDirectory
from lexkiln.launch.slurm.pipeline import is_pipeline_file, read_pipeline


def validate_logs(*, lines: int, overrides: Sequence[str]) -> None:
    require_no_overrides(overrides)
    if lines < 0:
        raise UserError(f"--lines should be positive, or 0 for the whole log; got {lines}")


def validate_cancel(*, overrides: Sequence[str]) -> None:
    require_no_overrides(overrides)


def run_logs(*, run: Path, lines: int, overrides: Sequence[str]) -> LogsResult:
    validate_logs(lines=lines, overrides=overrides)
    jobs: dict[str, JobLog] = {
        name: {"id": directory.read_job().id, "log": str(directory.log_path), "text": directory.read_log(lines or None)}
        for name, directory in _find_submitted_jobs(run).items()
    }
    return {"jobs": jobs}


def run_cancel(*, run: Path, overrides: Sequence[str]) -> CancelResult:
    validate_cancel(overrides=overrides)
    jobs: dict[str, JobCancellation] = {}
    failures = []
    # Later stages go first, so that none starts because the stage before it has just finished.
    for name, directory in reversed(_find_submitted_jobs(run).items()):
        job_id = directory.read_job().id
        try:
            jobs[name] = {"id": job_id, "state": "canceled" if directory.cancel_job() else "already ended"}
        except (UserError, RunError) as error:
            failures.append(f"job {job_id} ({name}): {error}")
    if failures:
        raise RunError(f"could not cancel {'; '.join(failures)}")
    return {"jobs": dict(reversed(jobs.items()))}


def _find_submitted_jobs(run: Path) -> dict[str, JobDirectory]:
    """Return the job directory of each submitted stage of the pipeline `run` by name, or that of the output `run`."""
    if is_pipeline_file(run) and not run.is_dir():
        directories = {stage.name: stage.job_directory for stage in parse_stages(read_pipeline(run))}
        problem = f"no stage of {run} has been submitted from this working directory"
    else:
        directory = JobDirectory.from_output_path(run)
        directories = {directory.path.stem: directory}
        problem = f"{run} is not the --out of a submitted command"
    submitted_directories = {name: directory for name, directory in directories.items() if directory.read_record()}
    if not submitted_directories:
        raise UserError(problem)
    return submitted_directories
