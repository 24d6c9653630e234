"""The GPU benchmark's rows. Each has a warm-up, which may overlap with the others', and a measurement."""

import contextlib
import itertools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from gpu_profile import StepMeasurement, start_profiler, stop_profiler

from lexkiln import api
from lexkiln.extend import Callback, StepContext
from lexkiln.pretrain.job import build_job
from lexkiln.training.run_directory import RunDirectory

_MAX_RELATIVE_ERROR = 0.05
_COMPARED_STEP_COUNT = 2
_SST2_BATCH_SIZE = 32


@dataclass(frozen=True)
class Workload:
    recipe: str
    input_name: str
    # The recipes are sized for 8 GPUs. One GPU trains on an eighth of the batch, but runs the whole optimizer step.
    batch_size: int
    micro_batch_size: int
    peer_micro_batch_size: int
    step_count: int  # The second half of them is timed.
    overrides: tuple[str, ...] = ()

    def build_overrides(self, is_warmup: bool) -> list[str]:
        """A warm-up has two layers, which need little memory and compile all of the code that the full model runs."""
        batch_overrides = [f"train.global_batch={self.batch_size}", f"train.micro_batch={self.micro_batch_size}"]
        return [*self.overrides, *batch_overrides, *(["model.layers=2"] if is_warmup else [])]


class _ProfileComplete(Exception):
    """Ends a run, which then writes no checkpoint."""


class StepProfiler(Callback):
    """Profiles `profiled_step`, and ends the run."""

    profiled_step: ClassVar[int]
    kernel_milliseconds: ClassVar[dict[str, float]]

    def on_step_begin(self, context: StepContext) -> None:
        if context.step == self.profiled_step:
            self._profiler = start_profiler()

    def on_step_end(self, context: StepContext, loss: Any, grad_norm: Any) -> None:
        if context.step == self.profiled_step:
            StepProfiler.kernel_milliseconds = stop_profiler(self._profiler)
            raise _ProfileComplete


def _run_profiled(train: Callable[..., Any], overrides: list[str], step_count: int) -> list[dict[str, Any]]:
    """Call `train`, which is a function of `lexkiln.api`, and return the metrics of its first `step_count` steps."""
    StepProfiler.profiled_step = step_count + 2  # A step's metrics are written after the next step.
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.suppress(_ProfileComplete):
            train(out=directory, set=[*overrides, f"custom.callbacks={__name__}:StepProfiler"])
        return list(RunDirectory(directory).metrics.read_rows())


def _summarize_rows(rows: list[dict[str, Any]], items_per_step: int | None) -> StepMeasurement:
    """Return the rate over the second half of `rows`, in tokens unless `items_per_step` is given."""
    row_pairs = list(itertools.pairwise(rows[len(rows) // 2 - 1 :]))
    token_counts = [row["tokens"] - previous["tokens"] for previous, row in row_pairs]
    seconds = sum(count / row["tokens_per_s"] for count, (_, row) in zip(token_counts, row_pairs, strict=True))
    item_count = items_per_step * len(token_counts) if items_per_step else sum(token_counts)
    return StepMeasurement(item_count / seconds, 1000 * seconds / len(token_counts), StepProfiler.kernel_milliseconds)


class Contestant(ABC):
    @abstractmethod
    def run(self, inputs: Mapping[str, Path], is_warmup: bool) -> StepMeasurement:
        """Train on `inputs`, which are by name."""


@dataclass(frozen=True)
class LexkilnPretraining(Contestant):
    workload: Workload
    overrides: tuple[str, ...] = ()
    compares_with_fp32: bool = False

    def run(self, inputs: Mapping[str, Path], is_warmup: bool) -> StepMeasurement:
        workload = self.workload

        def pretrain(**options: Any) -> None:
            api.pretrain(workload.recipe, data=inputs[workload.input_name], **options)

        overrides = [*workload.build_overrides(is_warmup), *self.overrides]
        rows = _run_profiled(pretrain, overrides, 3 if is_warmup else workload.step_count)
        measurement = _summarize_rows(rows, workload.batch_size if workload.input_name == "images" else None)
        if self.compares_with_fp32 and not is_warmup:
            reference_overrides = ["train.precision=fp32", "train.compile=false", "train.fast_kernels=false"]
            reference_rows = _run_profiled(
                pretrain, [*overrides, *reference_overrides, "train.micro_batch=8"], _COMPARED_STEP_COUNT
            )
            row_pairs = list(zip(reference_rows, rows, strict=False))
            error = max(
                abs(actual[name] / expected[name] - 1)
                for expected, actual in row_pairs
                for name in ("loss", "grad_norm")
            )
            if not error <= _MAX_RELATIVE_ERROR:
                raise RuntimeError(f"the loss or the gradient norm differs from fp32 by {error:.2%}")
        return measurement


@dataclass(frozen=True)
class PeerPretraining(Contestant):
    workload: Workload

    def run(self, inputs: Mapping[str, Path], is_warmup: bool) -> StepMeasurement:
        from peer_gpu import measure_pretraining

        workload = self.workload
        overrides = workload.build_overrides(is_warmup)
        if "bert" in workload.recipe:
            overrides.append("objective.pairs=none")  # transformers' masked LM has no sentence-pair head.
        with tempfile.TemporaryDirectory() as directory:
            recipe = build_job(workload.recipe, inputs[workload.input_name], directory, None, overrides, 1).recipe
        return measure_pretraining(recipe, workload.peer_micro_batch_size, 1 if is_warmup else workload.step_count // 2)


@dataclass(frozen=True)
class LexkilnFinetuning(Contestant):
    step_count: int

    def run(self, inputs: Mapping[str, Path], is_warmup: bool) -> StepMeasurement:
        base_run = inputs["sst2"] / "bert-base"
        if is_warmup:
            overrides = ["train.steps=1", "train.global_batch=1", "train.val_examples=1", "train.compile=false"]
            model_overrides = ["model.vocab_size=30522", "model.attention_dropout=0.1"]
            api.pretrain("bert-base", data=inputs["wordpiece"], out=base_run, set=[*overrides, *model_overrides])

        def finetune(**options: Any) -> None:
            api.finetune("sst2", model=base_run, data=inputs["sst2"], **options)

        # Graphs are the default here, except in runs with a callback, such as the profiler.
        rows = _run_profiled(finetune, ["train.cuda_graphs=true"], 3 if is_warmup else self.step_count)
        return _summarize_rows(rows, _SST2_BATCH_SIZE)


@dataclass(frozen=True)
class PeerFinetuning(Contestant):
    step_count: int

    def run(self, inputs: Mapping[str, Path], is_warmup: bool) -> StepMeasurement:
        from peer_gpu import measure_finetuning

        return measure_finetuning(_SST2_BATCH_SIZE, 8 if is_warmup else self.step_count)
