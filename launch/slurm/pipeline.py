"""Parses a pipeline file: named stages, each of which is a lexkiln command, and the dependencies between them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from lexkiln.config import Config, build_config, format_key_suggestion, read_yaml
from lexkiln.errors import UserError
from lexkiln.launch.slurm.cluster_config import ClusterConfig, ShellArguments

_RESERVED_STAGE_NAMES = ("cluster", "wandb")  # `--set` keys with these prefixes apply to every stage


class _StageConfig(Config):
    """The keys of a stage in a pipeline file, other than those of `ClusterConfig`."""

    run: ShellArguments = Field(description="The lexkiln command that the stage runs, with its arguments.")
    after: ShellArguments | None = Field(
        None,
        description="The earlier stages that must succeed before this one starts, or `[]` for none. The default is "
        "the previous stage in the file.",
    )


@dataclass(frozen=True)
class PipelineStage:
    """One lexkiln command of a pipeline, which becomes one Slurm job."""

    name: str
    argv: tuple[str, ...]
    dependencies: tuple[str, ...] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)  # `ClusterConfig` overrides for this stage


def is_pipeline_file(argument: str | Path) -> bool:
    """Return True if the command-line `argument` names a YAML file rather than a command or a directory."""
    return Path(argument).suffix.lower() in (".yaml", ".yml")


def read_pipeline(path: Path) -> list[PipelineStage]:
    """Return the stages in the YAML file `path`, in file order. `NAME: COMMAND` is short for `NAME: {run: COMMAND}`."""
    values_by_stage: dict[str, dict[str, Any]] = {}
    for dotted_key, value in read_yaml(path, as_text=True).items():
        name, _, key = dotted_key.partition(".")
        values_by_stage.setdefault(name, {})[key or "run"] = value
    stages: list[PipelineStage] = []
    for name, values in values_by_stage.items():
        try:
            stages.append(_parse_stage(name, values, [stage.name for stage in stages]))
        except UserError as error:
            raise UserError(f"{path}, stage {name}: {error}") from None
    if not stages:
        raise UserError(f"{path} has no stages; add a line of the form `NAME: COMMAND`")
    return stages


def _parse_stage(name: str, values: Mapping[str, Any], earlier_names: list[str]) -> PipelineStage:
    if name in _RESERVED_STAGE_NAMES or not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(
            f"a stage name must consist of letters, digits, - and _, and not be {' or '.join(_RESERVED_STAGE_NAMES)}"
        )
    valid_keys = [*_StageConfig.model_fields, *ClusterConfig.model_fields]
    for key in values:
        if key not in valid_keys:
            raise UserError(f"unknown key {key!r}; {format_key_suggestion(key, valid_keys)}")
    stage_values = {key: value for key, value in values.items() if key in _StageConfig.model_fields}
    resources = {key: value for key, value in values.items() if key not in stage_values}
    config = build_config(_StageConfig, base=stage_values)
    if config.after is None:
        dependencies = earlier_names[-1:]
    else:
        dependencies = [dependency.lower().strip(",") for dependency in config.after]
    for dependency in dependencies:
        if dependency not in earlier_names:
            raise UserError(f"`after` names {dependency!r}, which is not an earlier stage in the file")
    return PipelineStage(name, config.run, tuple(dependencies), resources)
