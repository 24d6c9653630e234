"""Logs a run to Weights & Biases (W&B), from rank 0, if `wandb.project` is set or the process is a sweep trial.

Training only appends to a `WandbOutbox`, which a separate process uploads. W&B can therefore neither delay nor stop
training, and what it misses is sent later.
"""

import contextlib
import logging
import operator
import os
import resource
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lexkiln import storage
from lexkiln.config import flatten_dict
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import Stopped
from lexkiln.training.config import JobConfig, TransformerTrainerConfig
from lexkiln.training.lora.config import get_lora_config
from lexkiln.training.monitoring import wandb_sweeps
from lexkiln.training.monitoring.wandb_outbox import WandbOutbox
from lexkiln.training.planning.flops import compute_flops_per_token
from lexkiln.training.planning.gpu_specs import find_gpu_spec
from lexkiln.training.run_directory import RunDirectory, get_metrics_by_split

log = logging.getLogger(__name__)

TableRows = Sequence[Mapping[str, Any]]

_UPLOADER_COMMAND = (sys.executable, "-P", "-m", "lexkiln.training.monitoring.wandb_uploader")
_FINISH_TIMEOUT_SECONDS = 60
_FAILED_FINISH_TIMEOUT_SECONDS = 15  # The other ranks of a failed job are idle until this one exits.


class WandbLogger:
    """Logs a run directory to one W&B run, which continues each time that training resumes."""

    def __init__(self, config: JobConfig, run: RunDirectory, mesh: Mesh) -> None:
        self.config = config
        self._run = run
        self._mesh = mesh
        self._outbox = WandbOutbox(run.directory)
        self._uploader: subprocess.Popen[bytes] | None = None
        self._is_active = False
        self._previous_token_count = 0

    def start_run(self, token_count: int) -> None:
        """Start the uploader, which creates or resumes the W&B run in the background.

        Call it after the metrics file is truncated to the checkpoint, which has been trained on `token_count` tokens.
        """
        trial_id = wandb_sweeps.get_sweep_trial_id()
        if not (self.config.wandb.project or trial_id) or self._mesh.world_group.rank != 0:
            return
        with self._suppress_errors():
            self._outbox.create()
            config = self.config.model_dump(mode="json", exclude={"wandb"})
            self._outbox.update_settings(init=self._build_init_arguments(trial_id), config=config, exit_code=None)
            self._append_missing_rows()
            self._previous_token_count = token_count
            command = [*_UPLOADER_COMMAND, str(self._run.directory), str(os.getpid())]
            # In its own session it receives no Ctrl-C, and so can upload the steps up to the checkpoint.
            self._uploader = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
            )
            self._is_active = True

    def _build_init_arguments(self, trial_id: str | None) -> dict[str, str | None]:
        """Return the arguments of `wandb.init`. They include the defaults that a later upload's environment lacks."""
        id_path = self._outbox.directory / "id"
        if not id_path.exists():
            storage.write_text(id_path, trial_id or secrets.token_hex(6))
        wandb_config = self.config.wandb
        return {
            "id": id_path.read_text(),
            "entity": wandb_config.entity or os.environ.get("WANDB_ENTITY"),
            "project": wandb_config.project or os.environ.get("WANDB_PROJECT"),
            "group": wandb_config.group or os.environ.get("WANDB_RUN_GROUP"),
            "name": wandb_config.name or "/".join(self._run.directory.resolve().parts[-2:]),
            "mode": wandb_config.mode or os.environ.get("WANDB_MODE"),
        }

    def _append_missing_rows(self) -> None:
        """Append the rows of the metrics file that were written without W&B, or just before a kill."""
        # The measured throughput distinguishes a repeated step from its first occurrence.
        get_key = operator.itemgetter("step", "tokens_per_s")
        keys = {get_key(entry["metrics"]) for entry in self._outbox.read_new_entries() if "metrics" in entry}
        missing_rows = (row for row in self._run.metrics.read_rows() if get_key(row) not in keys)
        self._outbox.append_entries({"metrics": _drop_missing_values(row)} for row in missing_rows)

    def log_step(self, row: Mapping[str, Any]) -> None:
        """Log one `row` of the metrics file, with the time, the memory usage and the throughput added."""
        if self._is_active:
            with self._suppress_errors():
                metrics = _drop_missing_values(row) | self._measure_memory() | self._compute_throughput(row)
                self._outbox.append_entries([{"metrics": metrics | {"_timestamp": time.time()}}])
                self._previous_token_count = row["tokens"]

    def log_task_metrics(self, result: Mapping[str, Any]) -> None:
        """Log the metrics and the confusion matrix in the `result` of a fine-tuned model."""
        metrics_by_split = get_metrics_by_split(result)
        if self._is_active:
            with self._suppress_errors():
                self._outbox.update_settings(summary=flatten_dict(metrics_by_split))
        self.log_table(
            "scores",
            lambda: [
                {"split": split, "metric": name, "value": value}
                for split, metrics in metrics_by_split.items()
                for name, value in metrics.items()
            ],
        )
        self.log_table(
            "confusion",
            lambda: [
                {"true": true_label, "predicted": predicted_label, "count": count}
                for true_label, counts in result.get("confusion", {}).items()
                for predicted_label, count in counts.items()
            ],
        )

    def log_table(self, name: str, build_rows: Callable[[], TableRows]) -> None:
        """Log the table `name`. `build_rows` is called only if the logger is active, because it may be expensive."""
        if self._is_active:
            with self._suppress_errors():
                if rows := build_rows():
                    self._outbox.append_entries([{"table": name, "rows": rows}])

    @contextlib.contextmanager
    def finish_on_exit(self) -> Iterator[None]:
        """Finish the W&B run after the `with` block. Any exception other than `Stopped` marks it as failed."""
        exit_code = 1
        try:
            yield
            exit_code = 0
        except Stopped:
            exit_code = 0
            raise
        finally:
            if self._uploader:
                with self._suppress_errors():
                    self._finish_upload(self._uploader, exit_code)

    def _finish_upload(self, uploader: subprocess.Popen[bytes], exit_code: int) -> None:
        """Give `uploader` a limited time to send the remaining entries, and then end it."""
        try:
            self._outbox.update_settings(exit_code=exit_code)
            with contextlib.suppress(subprocess.TimeoutExpired):
                uploader.wait(_FAILED_FINISH_TIMEOUT_SECONDS if exit_code else _FINISH_TIMEOUT_SECONDS)
        finally:
            if uploader.poll() is None:
                os.killpg(uploader.pid, signal.SIGKILL)
        if uploader.wait():
            command = shlex.join([*_UPLOADER_COMMAND, str(self._run.directory.resolve())])
            log.warning(f"W&B does not have every row yet. The rest is sent when the run resumes, or by: {command}")

    def _measure_memory(self) -> dict[str, float]:
        """Return the peak memory usage of rank 0."""
        peak_host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        metrics = {"peak_host_memory_gb": peak_host_bytes / 1e9}
        if self._mesh.device.type == "cuda":
            metrics["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated(self._mesh.device) / 1e9
        return metrics

    def _compute_throughput(self, row: Mapping[str, Any]) -> dict[str, float]:
        """Return the TFLOP/s per rank and, on a known GPU, the model FLOPs utilization (MFU): its fraction of peak."""
        config = self.config
        # The FLOP formula does not apply to MAE, which skips most patches, or to a frozen backbone.
        if not isinstance(config, TransformerTrainerConfig) or config.has_custom_model:
            return {}
        if config.model.family == "vit_mae" or config.model.probe or get_lora_config(config):
            return {}
        mean_seq_len = (row["tokens"] - self._previous_token_count) / config.train.global_batch
        flops_per_second = compute_flops_per_token(config.model, mean_seq_len) * row["tokens_per_s"]
        tflops_per_rank = flops_per_second / self._mesh.world_group.size / 1e12
        metrics = {"tflops_per_rank": tflops_per_rank}
        if self._mesh.device.type == "cuda" and config.train.precision != "fp32":
            gpu_spec = find_gpu_spec(torch.cuda.get_device_name(self._mesh.device))
            if gpu_spec:
                metrics["mfu"] = tflops_per_rank / gpu_spec.peak_tflops
        return metrics

    @contextlib.contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        """Turn any exception in the `with` block into a warning, and deactivate the logger."""
        try:
            yield
        except Exception as error:
            self._is_active = False
            log.warning(f"W&B failed, and training continues without it: {type(error).__name__}: {error}")


def _drop_missing_values(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` without its None values, which is how the metrics file stores non-finite numbers."""
    return {name: value for name, value in row.items() if value is not None}
