"""Parses the arguments of `submit` into stages. A single command is a pipeline of one stage."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.commands.parser import parse_command_arguments
from lexkiln.commands.registry import load_commands
from lexkiln.config import format_suggestion, parse_overrides
from lexkiln.errors import UserError
from lexkiln.launch.slurm.client import JobDirectory
from lexkiln.launch.slurm.cluster_config import parse_shell_arguments
from lexkiln.launch.slurm.pipeline import PipelineStage, is_pipeline_file, read_pipeline

_UNSUBMITTABLE_COMMANDS = ("submit", "status", "logs", "cancel")
_WANDB_COMMANDS = ("pretrain", "finetune", "baseline")


@dataclass(frozen=True)
class ParsedStage:
    """A stage, with the value of every parameter of its command's `lexkiln.api` function."""

    definition: PipelineStage
    arguments: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def command(self) -> str:
        return self.definition.argv[0]

    @property
    def output_path(self) -> Path:
        """The command's --out. For a command without one, this path only determines the job directory's name."""
        return Path(self.arguments.get("out") or self.name).expanduser()

    @property
    def job_directory(self) -> JobDirectory:
        return JobDirectory.from_output_path(self.output_path)


def read_stages(command: Sequence[str], overrides: Sequence[str]) -> list[PipelineStage]:
    """Return the stages of `command`, a lexkiln command or a pipeline file, with `overrides` applied to them."""
    if not command:
        raise UserError(
            "submit needs a command, such as `pretrain gpt-tiny --data data --out run`, or a pipeline's YAML file"
        )
    if not is_pipeline_file(command[0]):
        argv = _normalize_argv(command)
        has_out = any(argument.startswith("--out") for argument in argv)
        # Without --out, the stage's name has to distinguish its job directory from those of similar commands.
        name = argv[0] if has_out else f"{argv[0]}-{storage.compute_fingerprint(argv)[:4]}"
        return [_apply_overrides(PipelineStage(name, argv), overrides)]
    if command[1:]:
        raise UserError(f"a pipeline file takes no {command[1]!r}; change a stage with --set STAGE.KEY=VALUE")
    pipeline = read_pipeline(Path(command[0]).expanduser())
    stages = [replace(stage, argv=_normalize_argv(stage.argv)) for stage in pipeline]
    overrides_by_stage = _assign_overrides(stages, overrides)
    return [_apply_overrides(stage, overrides_by_stage[stage.name]) for stage in stages]


def _normalize_argv(argv: Sequence[str]) -> tuple[str, ...]:
    """Return `argv` without a leading `lexkiln`. A single argument is a quoted command, and is split first."""
    if len(argv) == 1:
        try:
            argv = parse_shell_arguments(argv[0])
        except ValueError as error:
            raise UserError(str(error)) from None
    return tuple(argv[1:] if argv and argv[0] == "lexkiln" else argv) or ("",)


def _assign_overrides(stages: Sequence[PipelineStage], overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return each stage's overrides: those prefixed with its name, and the `wandb.` ones if it trains a model."""
    overrides_by_stage: dict[str, list[str]] = {stage.name: [] for stage in stages}
    for override in overrides:
        prefix, _, stage_override = override.strip().partition(".")
        if prefix.lower() == "wandb":
            for stage in stages:
                if stage.argv[0] in _WANDB_COMMANDS:
                    overrides_by_stage[stage.name].append(override)
        elif prefix.lower() in overrides_by_stage:
            overrides_by_stage[prefix.lower()].append(stage_override)
        else:
            stage_names = ", ".join(overrides_by_stage)
            raise UserError(f"{override!r} must start with `cluster.`, `wandb.` or the name of a stage: {stage_names}")
    return overrides_by_stage


def is_cluster_override(override: str) -> bool:
    return override.strip().lower().startswith("cluster.")


def _apply_overrides(stage: PipelineStage, overrides: Sequence[str]) -> PipelineStage:
    """Return `stage` with the `cluster.` overrides added to its resources, and the others added to its command."""
    resources = {
        key.removeprefix("cluster."): value
        for key, value in parse_overrides(overrides).items()
        if key.startswith("cluster.")
    }
    command_overrides = [override for override in dict.fromkeys(overrides) if not is_cluster_override(override)]
    argv = (*stage.argv, "--set", *command_overrides) if command_overrides else stage.argv
    return replace(stage, argv=argv, resources={**stage.resources, **resources})


def list_submittable_commands() -> list[str]:
    return [name for name in load_commands() if name not in _UNSUBMITTABLE_COMMANDS]


def parse_stages(definitions: Sequence[PipelineStage]) -> list[ParsedStage]:
    """Parse each stage's command line, and check that no stage's output is inside another's."""
    commands = list_submittable_commands()
    stages: list[ParsedStage] = []
    for definition in definitions:
        with prefix_errors(definition.name, is_enabled=len(definitions) > 1):
            command, *argv = _normalize_argv(definition.argv)
            if command not in commands:
                raise UserError(f"cannot submit the command {command!r}; {format_suggestion(command, commands)}")
            stage = ParsedStage(replace(definition, argv=(command, *argv)), parse_command_arguments(command, argv))
            if "://" in str(stage.arguments.get("out")):
                raise UserError("--out must be a local path; to copy a run to a store, set checkpoint.mirror")
            for earlier_stage in stages:
                first_path, second_path = sorted([stage.output_path.resolve(), earlier_stage.output_path.resolve()])
                if second_path.is_relative_to(first_path):
                    raise UserError(f"the stage {earlier_stage.name} has the same --out, or one is inside the other")
            stages.append(stage)
    return stages


@contextlib.contextmanager
def prefix_errors(stage_name: str, *, is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, put `stage_name` before the message of any UserError that the block raises."""
    try:
        yield
    except UserError as error:
        if not is_enabled:
            raise
        raise UserError(f"stage {stage_name}: {error}") from None
