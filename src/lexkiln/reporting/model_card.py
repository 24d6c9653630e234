"""Renders the README of an exported run: its data, its scores and its recipe. It contains no local path."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lexkiln.reporting.formatting import (
    escape_markdown,
    format_cell,
    format_markdown_table,
    select_dataset_size_columns,
)
from lexkiln.training.run_directory import RunDirectory

_RECIPE_SECTIONS = ("model.", "objective.", "train.", "optimizer.", "lora.", "stages")
# config.json has the labels and the relations, and the teacher may be a local path.
_OMITTED_KEYS = {"model.labels", "model.relations", "objective.teacher"}
_OMITTED_SCORES = {"tokens_per_s", "val_step"}


def render_model_card(run: RunDirectory, step: int, averaged_steps: Sequence[int] = ()) -> str:
    """Return the Markdown model card for the weights that `run` had after `step`, or their mean at `averaged_steps`."""
    record = run.read_record()
    provenance = run.read_provenance()
    settings = record["config"]
    purpose = f"Fine-tuned for {provenance['task']}" if "task" in provenance else "Pre-trained"
    origin = escape_markdown(provenance["start"]) if provenance.get("start") else "random weights"
    total_steps = settings["train.steps"]
    paragraphs = [
        "---\nlibrary_name: transformers\ntags: [lexkiln]\n---",
        f"# A {settings['model.family']} model",
        f"{purpose} with lexkiln {record['lexkiln']}, from {origin}, for {step:,} of {total_steps:,} steps.",
    ]
    if averaged_steps:
        paragraphs.append(
            f"The weights are the mean of those at steps {', '.join(map(str, averaged_steps))}. "
            "The scores were measured without averaging."
        )
    if datasets := provenance.get("data"):
        columns = ["name", *select_dataset_size_columns(datasets)]
        paragraphs += ["## Data", _format_table(columns, (map(dataset.get, columns) for dataset in datasets))]
    recipe_lines = [
        f"{key}: {json.dumps(value)}"
        for key, value in settings.items()
        if key.startswith(_RECIPE_SECTIONS) and key not in _OMITTED_KEYS and value is not None
    ]
    paragraphs += [
        "## Scores",
        _describe_scored_data(provenance),
        _format_table(["", "value"], _iter_score_rows(run.summarize_metrics(step), step)),
        "## Recipe",
        "\n".join(["```yaml", *recipe_lines, "```"]),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_scored_data(provenance: Mapping[str, Any]) -> str:
    """Return the sentences that say whether the scored examples were also trained on."""
    subject = "Names that begin with `val_`, `dev.` or `test.` are measured on"
    if "task" in provenance and "overlap" not in provenance:
        return f"{subject} the validation and test splits. This run did not check them for copies of training examples."
    if not provenance.get("overlap"):
        return f"{subject} data that was held out of this run."
    sizes = {split["name"]: split["examples"] for split in provenance["data"]}
    counts = ", ".join(f"{count:,} of {sizes[name]:,} in `{name}`" for name, count in provenance["overlap"].items())
    return f"{subject} splits that overlap the training data. Examples whose input was also trained on: {counts}."


def _iter_score_rows(scores: Mapping[str, Any], step: int) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each score. One that was measured before `step` names its own step."""
    val_step = scores.get("val_step")
    for name, value in scores.items():
        if name in _OMITTED_SCORES or value is None:
            continue
        is_outdated = name.startswith("val_") and val_step != step
        yield f"{name} at step {val_step:,}, before these weights" if is_outdated else name, value


def _format_table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    return format_markdown_table(header, ([escape_markdown(format_cell(value)) for value in row] for row in rows))
