"""The `report` command, which writes one HTML page that compares runs."""

from collections.abc import Sequence
from pathlib import Path

from lexkiln import storage
from lexkiln.commands.results import ReportResult
from lexkiln.commands.validation import ValidationContext, require_no_overrides
from lexkiln.errors import UserError
from lexkiln.reporting.html_report import is_html_report, render_html_report
from lexkiln.training.run_directory import RunDirectory, find_runs


def validate_report(
    *, runs: Sequence[str | Path], out: Path, overrides: Sequence[str], context: ValidationContext
) -> list[Path]:
    """Return the resolved directory of each existing run. A directory of seeds or GLUE tasks expands to its runs."""
    require_no_overrides(overrides)
    if not runs:
        raise UserError("report needs at least one run directory")
    run_directories = []
    for name in runs:
        if context.is_pending(name):
            continue
        matches = find_runs(Path(name).expanduser())
        if not matches:
            raise UserError(f"{name} is not a run directory, and contains none")
        run_directories += [run.directory.resolve() for run in matches]
    if out.exists() and not is_html_report(out):
        raise UserError(f"{out} exists and is not a report; choose another --out")
    return list(dict.fromkeys(run_directories))


def run_report(*, runs: Sequence[str | Path], out: Path, overrides: Sequence[str]) -> ReportResult:
    run_directories = validate_report(runs=runs, out=out, overrides=overrides, context=ValidationContext())
    names = storage.get_shortest_unique_names(run_directories)
    page = render_html_report(dict(zip(names, map(RunDirectory, run_directories), strict=True)))
    out.parent.mkdir(parents=True, exist_ok=True)
    storage.write_text(out, page)
    return {"out": str(out), "runs": names}
