"""The `cluster.*` settings: the resources to request from Slurm, and how to start Python on the nodes."""

import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lexkiln.config import Config, build_config, flatten_dict, read_yaml

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SBATCH_VALUE_PATTERN = r"[\w.,:+@&|*/\[\]()=%-]+"  # excludes every character that could end or split an #SBATCH line
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")  # sbatch rejects any two of these together.
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
_DEFAULT_CPUS_PER_RANK = 4
_DEFAULT_MARGIN_DIVISOR = 5
_MAX_DEFAULT_MARGIN_SECONDS = 300


def parse_shell_arguments(value: Any) -> Any:
    """Split a string `value` into arguments with shell quoting rules. No shell runs it.

    None becomes an empty tuple, and any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return () if value is None else value
    try:
        return shlex.split(value.replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"{value!r} cannot be split into arguments: {error}") from None


ShellArguments = Annotated[tuple[str, ...], BeforeValidator(parse_shell_arguments)]
SbatchValue = Annotated[str | None, Field(pattern=f"^{_SBATCH_VALUE_PATTERN}$")]


class ClusterConfig(Config):
    """The resources, retry limits and software environment of a Slurm job."""

    partition: SbatchValue = Field(None, description="The Slurm partition. By default, Slurm chooses it.")
    cpu_partition: SbatchValue = Field(
        None,
        description="The partition for stages without GPUs, instead of `partition`. If it is set, those stages do "
        "not inherit `memory` or a `--constraint` option.",
    )
    account: SbatchValue = Field(None, description="The Slurm account to charge. By default, Slurm chooses it.")
    qos: SbatchValue = Field(None, description="The Slurm quality of service. By default, Slurm chooses it.")
    nodes: PositiveInt = Field(
        1, description="The number of nodes. Commands that cannot use several nodes request only one."
    )
    gpus: NonNegativeInt = Field(0, description="The number of GPUs per node. With 0, the job runs on CPUs.")
    ranks: PositiveInt | None = Field(
        None, description="The number of training processes per node. The default is one per GPU, or 1 without GPUs."
    )
    cpus: PositiveInt | None = Field(None, description="The number of CPUs per node. The default is 4 per rank.")
    memory: SbatchValue = Field(
        None,
        description="The host memory per node, as `sbatch --mem` takes it, such as `200G`, or `0` for all of it. "
        "By default, `pretrain` on GPUs requests what `plan` estimates plus a margin, and Slurm chooses for others.",
    )
    gpu_type: SbatchValue = Field(
        None, description="The GPU type to request in `--gres`, such as `h100`. By default, any type is accepted."
    )
    time: str = Field(
        "4h",
        description="The time limit of each allocation: `30m`, `12h`, `2d`, or any of Slurm's formats, in which "
        "`4:00` is four minutes. A resumable job that reaches the limit is requeued.",
    )
    margin_seconds: NonNegativeInt | None = Field(
        None,
        description="Training saves a checkpoint and stops at least this many seconds before the time limit. "
        "The default is a fifth of `time`, up to 300.",
    )
    crashes: NonNegativeInt = Field(
        3, description="The maximum number of consecutive crashes that are requeued. A new checkpoint resets the count."
    )
    requeues: NonNegativeInt = Field(
        200, description="The maximum total number of requeues, for time limits, preemption and crashes together."
    )
    modules: ShellArguments = Field((), description="The environment modules that the job passes to `module load`.")
    container: ShellArguments = Field(
        (), description="The command prefix that runs Python in a container, such as `apptainer exec --nv lexkiln.sif`."
    )
    python: str | None = Field(
        None,
        description="The Python interpreter on the nodes. The default is the interpreter that runs `submit`, or "
        "`python3` if `container` is set.",
    )
    sbatch: ShellArguments = Field(
        (), description="Additional sbatch options in their long form, such as `--exclusive --constraint=ib`."
    )

    @field_validator("time")
    @classmethod
    def _validate_time(cls, time: str) -> str:
        if not _parse_duration_seconds(time):
            raise ValueError(
                f"cluster.time={time} is not a positive duration; use 30m, 12h, 2d, or Slurm's format 1-12:00:00"
            )
        return time

    @field_validator("sbatch")
    @classmethod
    def _validate_sbatch_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not re.fullmatch(f"--{_SBATCH_VALUE_PATTERN}", option):
                raise ValueError(
                    f"cluster.sbatch contains {option!r}; use long options without spaces, such as --constraint=ib"
                )
        return options

    @model_validator(mode="after")
    def _validate_margin(self) -> Self:
        if self.effective_margin_seconds >= self.time_limit_seconds:
            raise ValueError(
                f"cluster.margin_seconds={self.effective_margin_seconds} uses up all of cluster.time={self.time}; "
                "decrease the margin, or increase the time limit"
            )
        return self

    @property
    def time_limit_seconds(self) -> int:
        return _parse_duration_seconds(self.time)

    @property
    def effective_margin_seconds(self) -> int:
        if self.margin_seconds is not None:
            return self.margin_seconds
        return min(self.time_limit_seconds // _DEFAULT_MARGIN_DIVISOR, _MAX_DEFAULT_MARGIN_SECONDS)

    @property
    def ranks_per_node(self) -> int:
        return self.ranks or self.gpus or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def has_memory_request(self) -> bool:
        """True if `memory`, an option in `sbatch` or one of sbatch's environment variables sets the job's memory."""
        has_option = any(option.partition("=")[0] in _MEMORY_OPTIONS for option in self.sbatch)
        return bool(self.memory) or has_option or any(map(os.environ.get, _MEMORY_VARIABLES))

    @property
    def cpus_per_node(self) -> int:
        return self.cpus or _DEFAULT_CPUS_PER_RANK * self.ranks_per_node

    @property
    def python_command(self) -> list[str]:
        """The argv that starts Python on a node, including the container prefix."""
        default_python = "python3" if self.container else sys.executable
        return list(map(os.path.expanduser, [*self.container, self.python or default_python]))

    @property
    def sbatch_options(self) -> list[str]:
        """The sbatch options that request these resources. Each node has one task, which starts the node's ranks."""
        hours, minutes = divmod(math.ceil(self.time_limit_seconds / 60), 60)
        gpu_resource = f"gpu:{self.gpu_type}:{self.gpus}" if self.gpu_type else f"gpu:{self.gpus}"
        options = {
            "partition": self.partition if self.gpus else self.cpu_partition or self.partition,
            "account": self.account,
            "qos": self.qos,
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": self.cpus_per_node,
            "gres": gpu_resource if self.gpus else None,
            "mem": self.memory,
            "time": f"{hours}:{minutes:02}:00",
        }
        return [*(f"--{name}={value}" for name, value in options.items() if value), *self.sbatch]


def _parse_duration_seconds(duration: str) -> int:
    """Return `duration` in seconds, or 0 if it is malformed.

    As in Slurm, `90` and `90:00` are 90 minutes, and `1-12` is one day and twelve hours.
    """
    if unit_match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mhd])", duration.strip().lower()):
        amount, unit = unit_match.groups()
        return int(float(amount) * _SECONDS_PER_UNIT[unit])
    slurm_match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", duration.strip())
    if not slurm_match:
        return 0
    days, clock_time = slurm_match.groups()
    amounts = [int(amount) for amount in clock_time.split(":")]
    units = "hms" if days or len(amounts) == 3 else "ms"
    seconds = sum(amount * _SECONDS_PER_UNIT[unit] for amount, unit in zip(amounts, units, strict=False))
    return int(days or 0) * _SECONDS_PER_UNIT["d"] + seconds


class _RootConfig(Config):
    """Nests `ClusterConfig`, so that validation errors name the keys with their `cluster.` prefix."""

    cluster: ClusterConfig = Field(default_factory=ClusterConfig, description="The settings of the Slurm job.")


def read_cluster_config(path: Path | None, overrides: Mapping[str, Any]) -> ClusterConfig:
    """Return the settings in the optional YAML file `path`, updated with the `cluster.*` keys of `overrides`."""
    file_values = flatten_dict(read_yaml(path, as_text=True), "cluster.") if path else {}
    return build_config(_RootConfig, base=file_values | dict(overrides)).cluster
