"""The `baseline` command, which trains a baseline in this process, or starts ranks for a neural one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from lexkiln import hub, storage
from lexkiln.baselines import registry
from lexkiln.baselines.config import NeuralBaselineConfig
from lexkiln.commands.results import BaselineResult
from lexkiln.commands.validation import ValidationContext, validate_stop_step
from lexkiln.data.labeled.overlap import add_overlap
from lexkiln.errors import UserError
from lexkiln.launch.local import resolve_world_size, run_on_ranks
from lexkiln.training.config import JobConfig
from lexkiln.training.monitoring.wandb_sweeps import get_trial_directory
from lexkiln.training.run_directory import RunDirectory, read_hub_commits


def validate_baseline(
    *, name: str, lexicon: str | Path | None, stop_at: int | None, overrides: Sequence[str], context: ValidationContext
) -> JobConfig:
    """Return the config of the baseline `name`."""
    validate_stop_step(stop_at)
    name = registry.resolve_baseline_name(name)
    config = registry.build_baseline_config(name, [*overrides, f"lexicon={lexicon}"] if lexicon else overrides)
    if isinstance(config, NeuralBaselineConfig):
        config.validate_parallel_layout(context.world_size)
    elif stop_at or context.world_size > 1:
        raise UserError(f"{name} is trained in a single process without steps, so it takes no ranks and no --stop-at")
    return config


def run_baseline(
    *,
    name: str,
    data: str | Path,
    out: Path,
    lexicon: str | Path | None,
    ranks: int | None,
    stop_at: int | None,
    overrides: Sequence[str],
) -> BaselineResult:
    context = ValidationContext(world_size=resolve_world_size(ranks))
    config = validate_baseline(name=name, lexicon=lexicon, stop_at=stop_at, overrides=overrides, context=context)
    name = registry.resolve_baseline_name(name)
    run = RunDirectory(get_trial_directory(out))
    module = registry.import_baseline_module(name)
    result: dict[str, Any] = {"out": str(run.directory)}
    with hub.pin_commits(read_hub_commits(run.directory)):
        if not isinstance(config, NeuralBaselineConfig):
            return cast(BaselineResult, result | module.train(data, run, config))
        job = module.plan(data, run, config)
        run.validate_resume(job.config, job.input_fingerprints)
        run_on_ranks(
            lambda environment: job.train(run, environment, stop_at),
            world_size=context.world_size,
            device=config.train.device,
            command="baseline",
            options={"name": name, "data": data, "out": run.directory, "lexicon": lexicon, "stop-at": stop_at},
            overrides=overrides,
        )
    scores = storage.read_json(run.result_path) if run.result_path.exists() else {}
    return cast(BaselineResult, add_overlap(result | run.metrics.summarize() | scores, job.overlap))
