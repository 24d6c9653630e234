"""The `finetune` command. It trains one run for each task and seed, and validates all runs before the first starts."""

import functools
import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import Field

from lexkiln import hub, storage
from lexkiln.commands.finetune_runs import (
    DeferredRun,
    FinetuneInvocation,
    plan_seed_runs,
    require_only_matching_entries,
    train_seed_runs,
)
from lexkiln.commands.results import FinetuneResult
from lexkiln.commands.validation import ValidationContext, validate_stop_step
from lexkiln.config import Config, build_config, parse_list, parse_overrides
from lexkiln.data.io.remote import DATASETS_PREFIX
from lexkiln.data.labeled.glue import BENCHMARK_SUITES
from lexkiln.data.labeled.overlap import add_overlap
from lexkiln.data.labeled.splits import PREDICTIONS_MARKER_FILE, write_predictions
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import UserError
from lexkiln.evaluation.task_registry import resolve_task_name
from lexkiln.finetune.job import (
    FinetuningJob,
    FinetuningRequest,
    build_finetuning_job,
    build_finetuning_request,
    select_training_examples,
)
from lexkiln.launch.local import resolve_world_size, run_on_ranks
from lexkiln.training.monitoring.wandb_sweeps import get_sweep_trial_id, get_trial_directory
from lexkiln.training.run_directory import RunDirectory, read_hub_commits

if TYPE_CHECKING:
    from lexkiln.commands.finetune_images import ImageFinetuningRequest

log = logging.getLogger(__name__)
_SPECIAL_TASKS = [*BENCHMARK_SUITES, "images"]


class GlueSuiteConfig(Config):
    """The settings that `finetune glue` and `finetune jglue` take in addition to those of their tasks."""

    tasks: str | None = Field(
        None,
        description="The benchmark's tasks to run, separated by commas, such as `cola,rte`. The default is all.",
    )


@dataclass(frozen=True, kw_only=True)
class TextRunRequest:
    """One run of a text task, validated as far as is possible without the model."""

    request: FinetuningRequest
    data: str | Path
    directory: Path
    overrides: Sequence[str]
    seed_overrides: Sequence[str]


def validate_finetune(
    *,
    task: str,
    data: str | Path,
    out: Path,
    seeds: int | None = None,
    stop_at: int | None = None,
    overrides: Sequence[str],
    context: ValidationContext,
) -> dict[str, list[TextRunRequest]] | ImageFinetuningRequest:
    """Return the runs of each text task, or the request for the task `images`."""
    task = resolve_task_name(task, _SPECIAL_TASKS)
    validate_stop_step(stop_at)
    if seeds is not None and seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {seeds}")
    if stop_at and (task in BENCHMARK_SUITES or seeds):
        raise UserError("--stop-at applies only to a single run, so it cannot be used with glue, jglue or --seeds")
    if get_sweep_trial_id() and (task in BENCHMARK_SUITES or seeds):
        raise UserError("a trial of a sweep is a single run; make the task or train.seed a parameter of the sweep")
    if task == "images":
        from lexkiln.commands.finetune_images import build_image_finetuning_request

        return build_image_finetuning_request(data=data, out=out, seeds=seeds, overrides=overrides)
    build_run_requests = functools.partial(_build_run_requests, seeds=seeds, world_size=context.world_size)
    if task not in BENCHMARK_SUITES:
        return {task: build_run_requests(task=task, data=data, out=out, overrides=overrides)}

    task_overrides = [override for override in overrides if "tasks" not in parse_overrides([override])]
    suite_config = build_config(GlueSuiteConfig, [override for override in overrides if override not in task_overrides])
    task_names = _select_suite_tasks(task, suite_config)
    has_generated_submission = (out / "submission" / PREDICTIONS_MARKER_FILE).exists()
    require_only_matching_entries(out, *BENCHMARK_SUITES[task], *(["submission"] if has_generated_submission else []))
    data_by_task = {name: _find_suite_task_data(data, task, name) for name in task_names}
    return {
        name: build_run_requests(task=name, data=task_data, out=out / name, overrides=task_overrides)
        for name, task_data in data_by_task.items()
    }


def _build_run_requests(
    *, task: str, data: str | Path, out: Path, seeds: int | None, overrides: Sequence[str], world_size: int
) -> list[TextRunRequest]:
    """Read the data of `task` once, and return one run for each seed."""
    request = build_finetuning_request(task, data, overrides)
    request.draft_config.validate_global_batch(world_size)
    return [
        TextRunRequest(
            request=select_training_examples(request, RunDirectory(directory)),
            data=data,
            directory=directory,
            overrides=overrides,
            seed_overrides=seed_overrides,
        )
        for directory, seed_overrides in plan_seed_runs(out, seeds, overrides).items()
    ]


def _select_suite_tasks(suite: str, config: GlueSuiteConfig) -> list[str]:
    task_names = list(dict.fromkeys(resolve_task_name(name, []) for name in parse_list(config.tasks)))
    for name in task_names:
        if name not in BENCHMARK_SUITES[suite]:
            raise UserError(f"tasks={config.tasks} includes {name}, which is not a {suite.upper()} task")
    return task_names or list(BENCHMARK_SUITES[suite])


def _find_suite_task_data(data: str | Path, suite: str, task: str) -> str | Path:
    """Return the subdirectory of `data` that is named after `task`. A `datasets:` name serves every task."""
    if str(data).startswith(DATASETS_PREFIX):
        return data
    root = Path(data).expanduser()
    if not root.is_dir():
        raise UserError(f"no such directory: {data}")
    # JGLUE's directories have a version, as in jnli-v1.3.
    paths = [
        path
        for path in sorted(root.iterdir())
        if re.fullmatch(rf"{task}(v[\d.]+)?", path.name.lower().replace("-", ""))
    ]
    directory_names = BENCHMARK_SUITES[suite]
    if not paths:
        example = "cola,rte" if suite == "glue" else "jnli,jsts"
        raise UserError(
            f"{data} has no directory {directory_names[task]}; to run only some tasks, list them: tasks={example}"
        )
    if len(paths) > 1 and suite == "jglue":
        raise UserError(f"both {paths[0]} and {paths[1]} could be {directory_names[task]}; move one of them away")
    return paths[0]


def run_finetune(
    *,
    task: str,
    model: str | Path,
    data: str | Path,
    out: Path,
    ranks: int | None = None,
    seeds: int | None = None,
    stop_at: int | None = None,
    overrides: Sequence[str] = (),
) -> FinetuneResult:
    task = resolve_task_name(task, _SPECIAL_TASKS)
    out = get_trial_directory(out)
    context = ValidationContext(world_size=resolve_world_size(ranks))
    invocation = FinetuneInvocation(model=model, world_size=context.world_size, stop_at=stop_at)
    with hub.pin_commits(read_hub_commits(out)):
        request = validate_finetune(
            task=task, data=data, out=out, seeds=seeds, stop_at=stop_at, overrides=overrides, context=context
        )
        if isinstance(request, dict):
            runs = {name: [_build_run(run, invocation) for run in task_runs] for name, task_runs in request.items()}
            result = _train_suite(task, runs, out) if task in BENCHMARK_SUITES else train_seed_runs(runs[task], out)
        else:
            from lexkiln.commands.finetune_images import finetune_images

            result = finetune_images(request=request, data=data, out=out, invocation=invocation)
    return cast(FinetuneResult, result)


def _build_run(run: TextRunRequest, invocation: FinetuneInvocation) -> DeferredRun:
    """Validate `run` against the model, and return a function that trains it."""
    starting_model = invocation.open_starting_model("model", run.directory)
    job = build_finetuning_job(run.request, starting_model, run.seed_overrides, invocation.world_size)
    return functools.partial(_train_job, job, run, invocation)


def _train_job(job: FinetuningJob, run: TextRunRequest, invocation: FinetuneInvocation) -> dict[str, Any]:
    def train_rank(environment: DistributedEnvironment) -> None:
        from lexkiln.finetune.worker import run_finetuning_worker

        run_finetuning_worker(job, environment, invocation.stop_at)

    if not job.run.has_result():
        run_on_ranks(
            train_rank,
            world_size=invocation.world_size,
            device=job.config.train.device,
            command="finetune",
            options={
                "task": run.request.task_name,
                "model": invocation.model,
                "data": run.data,
                "out": run.directory,
                "stop-at": invocation.stop_at,
            },
            overrides=[*run.overrides, *run.seed_overrides],
        )
    scores = storage.read_json(job.run.result_path) if job.run.result_path.exists() else {}
    return add_overlap({"out": str(run.directory), **job.run.metrics.summarize(), **scores}, job.dataset.overlap)


def _train_suite(suite: str, runs_by_task: Mapping[str, Sequence[DeferredRun]], out: Path) -> dict[str, Any]:
    """Train every task, and copy its predictions to `out/submission`. With several seeds, those of seed 0 are used."""
    results: dict[str, dict[str, Any]] = {}
    for task, runs in runs_by_task.items():
        log.info(f"\n{BENCHMARK_SUITES[suite][task]}")
        result = train_seed_runs(runs, out / task)
        if task == "jsquad":  # SQuAD's metrics are in percent, and a suite averages fractions.
            for key in result.keys() & {"metrics", "spread"}:
                result[key] = {name: value / 100 for name, value in result[key].items()}
        results[task] = {key: result[key] for key in ("examples", "metrics", "spread", "overlap") if key in result}
        results[task]["score"] = statistics.fmean(result["metrics"].values())
        if DistributedEnvironment.from_environment().rank == 0:
            first_run = RunDirectory(out / task / "seed-0" if len(runs) > 1 else out / task)
            for path in first_run.predictions_directory.glob("*.tsv"):
                write_predictions(out / "submission" / path.name, path.read_text("utf-8"))
    scores = {task: result["score"] for task, result in results.items()}
    return {
        "out": str(out),
        "task": suite,
        "examples": sum(result["examples"] for result in results.values()),
        "metrics": scores | {"average": statistics.fmean(scores.values())},
        "tasks": results,
    }
