"""Reads a run's progress, its Slurm job's state, and the cause of its failure. Nothing here writes a file."""

import statistics
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.errors import RunError, UserError
from lexkiln.launch.slurm.client import JobDirectory, is_job_active
from lexkiln.training.fault_tolerance.failure_reports import read_failure_reports, read_stragglers
from lexkiln.training.run_directory import RunDirectory, find_runs

NOT_SUBMITTED = "not submitted"
# A directory of several runs has the first of these states that any of its runs has.
_STATE_PRECEDENCE = ("running", "failed", "stopped", "finished")
_TIMED_STEP_COUNT = 50  # The remaining time is estimated from this many of the latest steps.
_SECONDS_PER_HOUR = 3600


def get_output_status(output_path: Path, job_directory: JobDirectory) -> dict[str, Any]:
    """Return the status of `output_path`, which is the --out of any command, and of its job if it was submitted."""
    status: dict[str, Any] = {"state": NOT_SUBMITTED}
    if RunDirectory(output_path).exists:
        status = _get_run_status(RunDirectory(output_path))
    elif runs := find_runs(output_path):
        run_statuses = {str(run.directory.relative_to(output_path)): _get_run_status(run) for run in runs}
        states = [run_status["state"] for run_status in run_statuses.values()]
        status = {"state": min(states, key=_STATE_PRECEDENCE.index), "runs": run_statuses}
    return _add_job_status(status, job_directory) if job_directory.read_record() else status


def _get_run_status(run: RunDirectory) -> dict[str, Any]:
    total_steps = run.read_record()["config"].get("train.steps")
    is_running = storage.is_locked(run.directory)
    if total_steps is None:  # This is a baseline that is trained without steps.
        final_state = "finished" if run.has_result() else "stopped"
        return {"state": "running" if is_running else final_state}
    summary = run.metrics.summarize()
    current_step = summary.pop("steps")
    saved_step = run.checkpoints.get_latest_step()
    failure_reports = read_failure_reports(run.failure_reports_directory)
    needs_evaluation = run.baseline_name or (run.directory / storage.TASK_FILE).exists()
    if is_running:
        state = "running"
    elif failure_reports:
        state = "failed"
    elif saved_step == total_steps and (run.result_path.exists() or not needs_evaluation):
        state = "finished"
    else:
        state = "stopped"
    status = {"state": state, "step": current_step, "steps": total_steps, "saved_step": saved_step, **summary}
    if step_seconds := run.metrics.compute_step_seconds()[-_TIMED_STEP_COUNT:]:
        remaining_steps = total_steps - (current_step if is_running else saved_step)
        status["hours_left"] = remaining_steps * statistics.median(step_seconds) / _SECONDS_PER_HOUR
    if failure_reports:
        status["fault"] = {key: failure_reports[0][key] for key in ("error", "rank", "host", "step")}
    if stragglers := read_stragglers(run.failure_reports_directory):
        status["stragglers"] = stragglers
    return status


def _add_job_status(status: dict[str, Any], job_directory: JobDirectory) -> dict[str, Any]:
    """Return `status` with the key `job`, and with a `state` that takes the job's state into account."""
    job = job_directory.read_job().to_dict() | {"log": str(job_directory.log_path)}
    has_run = status["state"] != NOT_SUBMITTED
    try:
        slurm_state = job_directory.query_state()
    except (UserError, RunError) as error:
        state = status["state"] if has_run else "unknown"
        return status | {"state": state, "job": job | {"state": f"unknown: {error}"}}
    status = status | {"job": job | (slurm_state or {"state": "ended"})}
    if is_job_active(slurm_state):
        return status | {"state": "queued" if slurm_state["state"] == "PENDING" else "running"}
    if job_directory.done_marker_path.exists():
        return status if has_run else status | {"state": "finished"}
    if has_run and status["state"] != "stopped":
        return status
    if slurm_state.get("state") != "CANCELLED" and (logged_error := job_directory.find_logged_error()):
        return status | {"state": "failed", "fault": {"error": logged_error}}
    return status | {"state": "stopped"}
