"""Decides, when a run starts, which of the fast paths on a GPU it uses."""

import logging
from typing import NamedTuple

import numpy as np

from lexkiln.distributed.mesh import Mesh
from lexkiln.models.base import TrainableModule
from lexkiln.nn.kernels import REFERENCE_KERNELS, KernelChoices
from lexkiln.training.config import TrainerConfig
from lexkiln.training.engine.graphed_step import should_use_cuda_graphs
from lexkiln.training.kernel_checks import selection
from lexkiln.training.kernel_checks.report import KernelReport, summarize_kernel_rows
from lexkiln.training.task import Task

log = logging.getLogger(__name__)


class ExecutionChoices(NamedTuple):
    kernels: KernelChoices
    uses_fp8: bool
    uses_cuda_graphs: bool


def choose_execution(
    config: TrainerConfig,
    model: TrainableModule,
    task: Task,
    sample_indices: np.ndarray,
    mesh: Mesh,
    report: KernelReport,
) -> ExecutionChoices:
    """Check the fast paths on the shapes of a micro-batch of `sample_indices`. All ranks get the same result.

    The model needs no weights yet, so the checks have all of the device's memory.
    """
    train = config.train
    if not selection.has_fast_kernels(mesh.device):
        return ExecutionChoices(REFERENCE_KERNELS, train.fp8, uses_cuda_graphs=False)
    batch = task.build_train_batch(sample_indices[: train.micro_batch])
    token_count = batch.counts.get("tokens", 1)
    kernels = selection.choose_kernels(model, batch.inputs, mesh, report) if train.fast_kernels else REFERENCE_KERNELS
    uses_fp8 = train.fp8 and selection.check_fp8(model, token_count, mesh, report)
    if report.rows:
        log.info(f"Kernels: {summarize_kernel_rows(report.rows)}")
    return ExecutionChoices(kernels, uses_fp8, should_use_cuda_graphs(config, model, task, token_count, kernels, mesh))
