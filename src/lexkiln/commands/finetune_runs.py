"""The runs of one `finetune` command, one for each seed, and their combined result. Text and images share this."""

import functools
import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lexkiln import storage
from lexkiln.config import parse_overrides
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from lexkiln.training.checkpoint.starting_model import ModelSourceFactory, StartingModel

log = logging.getLogger(__name__)
type DeferredRun = Callable[[], dict[str, Any]]  # Calling it trains a validated job and returns the result.

_SEED_INDEPENDENT_KEYS = ("task", "examples", "truncated", "dropped", "overlap")


@dataclass(frozen=True, kw_only=True)
class FinetuneInvocation:
    """The arguments that all runs of one `finetune` command share."""

    model: str | Path
    world_size: int
    stop_at: int | None

    @functools.cached_property
    def _open_model(self) -> ModelSourceFactory:
        from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

        return functools.cache(PretrainedModelSource)

    def open_starting_model(self, flag: str, run_directory: Path) -> StartingModel:
        """Return the starting model of the run in `run_directory`. Its files are opened once for all runs."""
        from lexkiln.training.checkpoint.starting_model import open_starting_model

        return open_starting_model(self.model, flag, RunDirectory(run_directory), self._open_model)


def plan_seed_runs(out: Path, seeds: int | None, overrides: Sequence[str]) -> dict[Path, list[str]]:
    """Return the directory of each run in `out`, with the overrides that select its seed."""
    if seeds is None or seeds == 1:
        return {out: []}
    if "train.seed" in parse_overrides(overrides):
        raise UserError(f"--seeds {seeds} runs the seeds from 0 to {seeds - 1}, so train.seed cannot be set with it")
    require_only_matching_entries(out, "seed-*")
    return {out / f"seed-{seed}": [f"train.seed={seed}"] for seed in range(seeds)}


def require_only_matching_entries(directory: Path, *patterns: str) -> None:
    """Raise a UserError if `directory` contains anything but prepared images and the entries that match `patterns`."""
    allowed_paths = {path for pattern in (*patterns, "prepared") for path in directory.glob(pattern)}
    storage.require_empty_directory(directory, ignore=allowed_paths)


def train_seed_runs(runs: Sequence[DeferredRun], out: Path) -> dict[str, Any]:
    """Train `runs` in order. Return the result of a single run, or each metric's mean and standard deviation."""
    if len(runs) == 1:
        return runs[0]()
    results = []
    for seed, train_run in enumerate(runs):
        log.info(f"Seed {seed}")
        results.append(train_run())
    values_by_metric = {name: [result["metrics"][name] for result in results] for name in results[0]["metrics"]}
    return {
        "out": str(out),
        **{key: results[0][key] for key in _SEED_INDEPENDENT_KEYS if key in results[0]},
        "metrics": {name: statistics.fmean(values) for name, values in values_by_metric.items()},
        "spread": {name: statistics.stdev(values) for name, values in values_by_metric.items()},
        "by_seed": values_by_metric,
    }
