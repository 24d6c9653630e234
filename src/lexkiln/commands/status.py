"""The `status` command, for a run, for the output of a submitted command, or for a pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from lexkiln.commands.results import StatusResult
from lexkiln.commands.submit_stages import parse_stages
from lexkiln.commands.validation import require_no_overrides
from lexkiln.errors import UserError
from lexkiln.launch.slurm.client import JobDirectory
from lexkiln.launch.slurm.pipeline import is_pipeline_file, read_pipeline
from lexkiln.launch.status import NOT_SUBMITTED, get_output_status


def run_status(*, run: Path, overrides: Sequence[str]) -> StatusResult:
    require_no_overrides(overrides)
    if is_pipeline_file(run) and not run.is_dir():
        stages = parse_stages(read_pipeline(run))
        statuses = {stage.name: get_output_status(stage.output_path, stage.job_directory) for stage in stages}
        return cast(StatusResult, {"stages": statuses})
    status = get_output_status(run, JobDirectory.from_output_path(run))
    if status["state"] == NOT_SUBMITTED:
        raise UserError(f"{run} is neither a run nor the --out of a submitted command")
    return cast(StatusResult, status)
