"""The settings of W&B, TensorBoard and the profiler."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lexkiln.config import Config, parse_list
from lexkiln.training.step_ranges import format_step_ranges, parse_step_ranges

_MAX_PROFILED_STEPS = 100  # The profiler holds every event in memory until it writes the trace.


class WandbConfig(Config):
    project: str | None = Field(None, description="The W&B project. Setting it enables W&B.")
    entity: str | None = Field(None, description="The W&B team or user that owns the project.")
    group: str | None = Field(None, description="The W&B group of the run.")
    name: str | None = Field(
        None, description="The W&B run name. By default it is the end of the run directory's path."
    )
    mode: Literal["online", "offline"] | None = Field(
        None, description="Whether W&B sends its logs or only stores them. By default WANDB_MODE decides."
    )

    @model_validator(mode="after")
    def _require_project(self) -> Self:
        if self.project is None and any(dict(self).values()):
            raise ValueError("the wandb keys do nothing without wandb.project")
        return self


class MonitorConfig(Config):
    tensorboard: bool = Field(False, description="Whether to also write the metrics to RUN/tensorboard.")
    profile_steps: str | None = Field(
        None,
        description="The steps that torch.profiler records, as in 10-12,500, and at most 100. "
        "The traces are written to RUN/profiles.",
    )
    profile_ranks: tuple[int, ...] | Literal["all"] = Field(
        (0,), description="The ranks that record monitor.profile_steps, separated by commas, or all."
    )

    @field_validator("profile_steps", mode="before")
    @classmethod
    def _normalize_profile_steps(cls, value: Any) -> str | None:
        text = ",".join(parse_list(str(value) if isinstance(value, int) else value))
        ranges = parse_step_ranges(text, "monitor.profile_steps")
        if ranges and ranges[0][0] == 0:
            raise ValueError(f"monitor.profile_steps={text} includes step 0, and steps count from 1")
        if sum(last - first + 1 for first, last in ranges) > _MAX_PROFILED_STEPS:
            raise ValueError(f"monitor.profile_steps={text} has more than {_MAX_PROFILED_STEPS} steps")
        return format_step_ranges(ranges) or None

    @field_validator("profile_ranks", mode="before")
    @classmethod
    def _parse_profile_ranks(cls, value: Any) -> list[int] | str:
        items = [item.lower() for item in parse_list(str(value) if isinstance(value, int) else value)]
        if items == ["all"]:
            return "all"
        if not items or not all(item.isdecimal() for item in items):
            raise ValueError(f"monitor.profile_ranks={value} should be ranks separated by commas, as in 0,8, or all")
        return list(map(int, items))

    def list_profiled_steps(self) -> list[int]:
        ranges = parse_step_ranges(self.profile_steps, "monitor.profile_steps")
        return [step for first, last in ranges for step in range(first, last + 1)]
