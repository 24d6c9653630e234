"""Renders one self-contained HTML page that compares runs. Its layout is in templates/report.html.jinja."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from lexkiln.reporting.charts import BranchPoint, format_stroke_attributes, render_line_chart
from lexkiln.reporting.formatting import format_cell, select_dataset_size_columns
from lexkiln.training.run_directory import RunDirectory

# Every report starts with this text, which distinguishes it from a user's file.
_PREAMBLE = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="lexkiln">'
_UNPLOTTED_METRICS = {"step", "tokens", "skipped"}
_MAX_PREDICTION_LINES = 8
_MAX_LINE_LENGTH = 200


class _Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def is_html_report(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_PREAMBLE.encode())


def render_html_report(runs: Mapping[str, RunDirectory]) -> str:
    """Return the page for `runs`, whose keys are the names to display."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lexkiln.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["format_cell"] = lambda value: format_cell(value)[:_MAX_LINE_LENGTH]
    environment.filters["format_stroke_attributes"] = format_stroke_attributes
    datasets, dropped = _build_data_tables(runs)
    return environment.get_template("report.html.jinja").render(
        preamble=_PREAMBLE,
        run_names=list(runs),
        forks={name: run.read_record().get("fork") for name, run in runs.items()},
        scores=_build_comparison_table({name: run.summarize_metrics() for name, run in runs.items()}),
        charts=_render_metric_charts(runs),
        settings=_build_settings_table(runs),
        datasets=datasets,
        dropped=dropped,
        samples={name: texts for name, run in runs.items() if (texts := _collect_samples(run))},
    )


def _build_comparison_table(values_by_run: Mapping[str, Mapping[str, Any]]) -> _Table:
    """Return a table with one column for each run, and one row for each key that any run has."""
    keys = dict.fromkeys(key for values in values_by_run.values() for key in values)
    rows = [[key, *(values.get(key) for values in values_by_run.values())] for key in keys]
    return _Table(["", *values_by_run], rows)


def _build_settings_table(runs: Mapping[str, RunDirectory]) -> _Table:
    """Return all settings of a single run, or the settings that differ between several runs."""
    settings_by_run = {name: run.read_record()["config"] for name, run in runs.items()}
    table = _build_comparison_table(settings_by_run)

    def has_different_values(key: str) -> bool:
        return len({str(settings[key]) for settings in settings_by_run.values() if key in settings}) > 1

    return _Table(table.header, [row for row in table.rows if len(runs) == 1 or has_different_values(row[0])])


def _render_metric_charts(runs: Mapping[str, RunDirectory]) -> list[str]:
    """Return one chart for each metric. The x axis counts tokens, so that batch sizes do not distort a comparison."""
    lines_by_metric: dict[str, dict[int, list[tuple[float, float]]]] = {"loss": {}, "val_loss": {}}
    for run_index, run in enumerate(runs.values()):
        for row in run.metrics.read_rows():
            for metric, value in row.items():
                if metric not in _UNPLOTTED_METRICS and value is not None:
                    lines_by_metric.setdefault(metric, {}).setdefault(run_index, []).append((row["tokens"], value))
    branch_points = _find_branch_points(list(runs.values()))
    return [
        render_line_chart(metric, "tokens", lines, branch_points)
        for metric, lines in lines_by_metric.items()
        if any(len(points) > 1 for points in lines.values())
    ]


def _find_branch_points(runs: Sequence[RunDirectory]) -> dict[int, BranchPoint]:
    """Return the branch point of each fork that has metrics, by its index in `runs`.

    Only the parent's metrics have the exact token count at that point. Without them, the fork's first step stands in.
    """
    fingerprints = [run.fingerprint for run in runs]
    branch_points = {}
    for index, run in enumerate(runs):
        fork = run.read_record().get("fork")
        if not fork or not (first_row := next(run.metrics.read_rows(), None)):
            continue
        # Two runs of one command have the same fingerprint, so the directory's name decides between them.
        candidates = [other for other, value in enumerate(fingerprints) if value == fork["parent_fingerprint"]]
        namesakes = [other for other in candidates if runs[other].directory.name == fork["parent"]]
        parent_index = next(iter(namesakes + candidates), None)
        parent_rows = iter(()) if parent_index is None else runs[parent_index].metrics.read_rows()
        branch_row = next((row for row in parent_rows if row["step"] == fork["position"]["step"]), first_row)
        branch_points[index] = BranchPoint(branch_row["tokens"], parent_index)
    return branch_points


def _build_data_tables(runs: Mapping[str, RunDirectory]) -> tuple[_Table, _Table]:
    """Return the table of each run's datasets, and the table of the documents that `prepare` dropped from them."""
    entries = [(name, dataset) for name, run in runs.items() for dataset in run.read_provenance().get("data", [])]
    columns = select_dataset_size_columns([dataset for _, dataset in entries])
    dataset_rows = [[name, dataset["name"], *map(dataset.get, columns)] for name, dataset in entries]
    dropped_rows = dict.fromkeys(
        (dataset["name"], reason, count)
        for _, dataset in entries
        for reason, count in dataset.get("dropped", {}).items()
    )
    return _Table(["run", "data", *columns], dataset_rows), _Table(["data", "reason", "documents"], list(dropped_rows))


def _collect_samples(run: RunDirectory) -> list[str]:
    """Return the first lines of the run's dev predictions, or else texts that a pre-trained GPT generates."""
    if prediction_paths := sorted(run.predictions_directory.glob("dev*")):
        with prediction_paths[0].open(encoding="utf-8") as file:
            lines = [line.rstrip()[:_MAX_LINE_LENGTH] for line in itertools.islice(file, _MAX_PREDICTION_LINES)]
        return ["\n".join(lines)]
    if run.baseline_name or not run.checkpoints.list_steps():
        return []
    if run.has_custom_model or run.read_model_config().architecture.model_class != "gpt":
        return []
    from lexkiln.inference.samples import generate_sample_texts

    return [sample["text"] for sample in generate_sample_texts(run)]
