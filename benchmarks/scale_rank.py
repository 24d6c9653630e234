"""Measures one rank of a large pre-training job, on the CPU and on torch's fake process group.

The rank runs the worker of `lexkiln pretrain`, from joining the mesh onward. Each function needs a new process.
"""

import functools
import logging
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import xxhash
from scale_peers import compute_matrix_shard_sizes, write_peer_files
from scale_traffic import TrafficCounter
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeProcessGroup, FakeStore

from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import get_parameter_spec
from lexkiln.pretrain.job import PretrainingJob, build_job
from lexkiln.pretrain.worker import run_pretraining_worker
from lexkiln.training.checkpoint.reader import TrainerState
from lexkiln.training.engine.deepspeed_engine import DeepSpeedEngineAdapter
from lexkiln.training.stability import StabilityState
from lexkiln.training.trainer import Trainer

RANKS_PER_NODE = 8
_TIMED_STEP_COUNT = 5


@dataclass(frozen=True)
class RankJob:
    """A recipe, with `overrides` that fix its layout, of which one rank is played."""

    recipe: str
    world_size: int
    overrides: list[str]
    data_directory: Path
    run_directory: Path

    @property
    def rank(self) -> int:
        """A rank in the middle. Under tensor parallelism, its replicated parameters are in another rank's file."""
        return self.world_size // 2 + 1


@dataclass(frozen=True)
class StartCost:
    """What a rank did between joining the mesh and its first step."""

    state_bytes: int  # of the master weights and the optimizer state that the rank owns
    state_checksum: str
    read_bytes: int  # by all read system calls of the main thread
    checkpoint_open_count: int
    group_count: int
    max_descriptor_count: int
    cpu_seconds: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class StepCost:
    sent_bytes: dict[str, int]  # as `TrafficCounter` classifies them
    parameter_count: int  # on this tensor-parallel rank


def measure_start(job: RankJob, is_resume: bool) -> StartCost:
    """Start the rank, and stop before its first step. A fresh start then saves the checkpoint that a resume needs."""
    pretraining_job = _join_fake_world(job)
    process = psutil.Process()
    checkpoint_directory = str(pretraining_job.run.checkpoints.directory)
    descriptor_counts = []  # at each open of a checkpoint's file, including that file
    costs = []

    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(checkpoint_directory):
            descriptor_counts.append(process.num_fds() + 1)

    def record_cost(trainer: Trainer, steps: range) -> None:
        cpu_seconds = time.process_time() - start_time
        read_bytes = _get_read_byte_count() - initial_read_bytes
        if steps[0] != (2 if is_resume else 1):
            raise AssertionError(f"the rank would start at step {steps[0]}, with is_resume={is_resume}")
        costs.append(
            StartCost(
                *_summarize_state(trainer.engine),
                read_bytes=read_bytes,
                checkpoint_open_count=len(descriptor_counts),
                group_count=dist.get_pg_count(),
                max_descriptor_count=max([process.num_fds(), *descriptor_counts]),
                cpu_seconds=cpu_seconds,
                peak_resident_bytes=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            )
        )
        if not is_resume:
            state = TrainerState(step=1, updates=1)
            trainer.checkpoint_writer.save(state, StabilityState(step=1), {})
            trainer.checkpoint_writer.wait()
            write_peer_files(trainer, state)

    sys.addaudithook(record_open)
    initial_read_bytes = _get_read_byte_count()
    start_time = time.process_time()
    with mock.patch.object(Trainer, "train", record_cost):
        _run_worker(pretraining_job, stop_at=None)
    return costs[0]


def count_step_bytes(job: RankJob) -> StepCost:
    """Return the traffic of the second step. ZeRO 3 uses the first to learn what to prefetch."""
    costs = []

    def run_counted_step(trainer: Trainer, run_step: Callable[[], None]) -> None:
        with TrafficCounter(trainer.mesh) as counter:
            run_step()
        specs = map(get_parameter_spec, trainer.engine.model.parameters())
        shapes = (spec.get_shard_shape(spec.get_shard_range(trainer.mesh.tp_group)) for spec in specs)
        costs.append(StepCost(counter.sent_bytes, sum(torch.Size(shape).numel() for shape in shapes)))

    _run_steps(job, 2, run_counted_step)
    return costs[-1]


def measure_step_seconds(job: RankJob) -> float:
    """Return the CPU time of the fastest of a few steps. For a very narrow model, that is the host's overhead."""
    durations = []

    def run_timed_step(trainer: Trainer, run_step: Callable[[], None]) -> None:
        start_time = time.thread_time()
        run_step()
        durations.append(time.thread_time() - start_time)

    _run_steps(job, _TIMED_STEP_COUNT, run_timed_step)
    return min(durations)


def _run_steps(job: RankJob, step_count: int, wrap_step: Callable[[Trainer, Callable[[], None]], None]) -> None:
    train_step = Trainer.train_step

    def run_wrapped_step(trainer: Trainer, *arguments: Any) -> None:
        wrap_step(trainer, functools.partial(train_step, trainer, *arguments))

    with mock.patch.multiple(Trainer, train_step=run_wrapped_step, validate=mock.DEFAULT):
        _run_worker(_join_fake_world(job), stop_at=step_count)


def _join_fake_world(job: RankJob) -> PretrainingJob:
    """Make this process `job.rank`, and prepare the run directory as the first rank would."""
    logging.disable(logging.WARNING)  # The layout was planned for GPUs, and may not fit eight ranks on this machine.
    local_world_size = min(job.world_size, RANKS_PER_NODE)
    variables = {
        "RANK": job.rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": job.rank % local_world_size,
        "LOCAL_SIZE": local_world_size,
        "MASTER_ADDR": "127.0.0.1",
    }
    os.environ |= {name: str(value) for name, value in variables.items()}
    dist.init_process_group("fake", rank=job.rank, world_size=job.world_size, store=FakeStore())
    pretraining_job = build_job(job.recipe, job.data_directory, job.run_directory, None, job.overrides, job.world_size)
    run = pretraining_job.run
    arguments = (pretraining_job.recipe, pretraining_job.input_fingerprints, pretraining_job.tokenizer, None)
    with run.lock_and_initialize(*arguments):
        run.checkpoints.directory.mkdir(exist_ok=True)
    return pretraining_job


def _run_worker(job: PretrainingJob, stop_at: int | None) -> None:
    build_orthogonalizer = DeepSpeedEngineAdapter._build_orthogonalizer

    def build_orthogonalizer_with_peers(engine: DeepSpeedEngineAdapter) -> Any:
        """The fake all-gather repeats this rank's value, but Muon needs the shard sizes that the others would send."""
        if not engine.zero_stage:
            return build_orthogonalizer(engine)
        shard_sizes = compute_matrix_shard_sizes(engine, engine._mesh)
        with mock.patch.object(ParallelGroup, "all_gather", return_value=shard_sizes):
            return build_orthogonalizer(engine)

    def all_gather_at_once(group: Any, output: torch.Tensor, values: torch.Tensor, *_: Any) -> FakeWork:
        """torch's fake all-gather loops over the ranks in Python, which would be mistaken for lexkiln's time."""
        output.data.view(group.size(), -1).copy_(values.data.flatten().clone())
        return FakeWork()

    with (
        mock.patch.object(DeepSpeedEngineAdapter, "_build_orthogonalizer", build_orthogonalizer_with_peers),
        mock.patch.object(FakeProcessGroup, "all_gather_single", all_gather_at_once, create=True),
        # ZeRO 3 compares its order of modules with the first rank's, which a fake broadcast does not deliver.
        mock.patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"),
    ):
        run_pretraining_worker(job, DistributedEnvironment.from_environment(), stop_at)


def _get_read_byte_count() -> int:
    """Return the `rchar` of this thread. The process's includes the watchdog's polling, which grows with wall time."""
    return int(Path("/proc/thread-self/io").read_text().partition("rchar:")[2].split()[0])


def _summarize_state(engine: DeepSpeedEngineAdapter) -> tuple[int, str]:
    """Return the bytes of this rank's state, and a checksum of the part that tensor parallelism does not replicate."""
    byte_count = 0
    digest = xxhash.xxh3_128()
    for shard in engine.parameter_shards:
        for values in engine.optimizer.get_state_tensors(shard).values():
            byte_count += values.nbytes
            if shard.spec.shard_dim is not None:
                digest.update(values.numpy())
    return byte_count, digest.hexdigest()
