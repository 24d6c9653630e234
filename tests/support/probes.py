"""Probes with which tests confirm that a setting took effect, as equal losses would also hold if it were ignored."""

from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from lexkiln import api
from lexkiln.extend import Callback
from lexkiln.nn.attention import PackedSequences
from lexkiln.training.engine.deepspeed_engine import DeepSpeedEngineAdapter
from lexkiln.training.planning import memory
from lexkiln.training.run_directory import RunDirectory

# Callbacks are passed by file, so that a subprocess that cannot import this package can load them too.
COMPILE_PROBE_OVERRIDE = f"custom.callbacks={__file__}:CompileProbe"
BACKEND_PROBE_OVERRIDE = f"custom.callbacks={__file__}:BackendProbe"


class CompileProbe(Callback):
    """Logs the number of graphs compiled so far, and of distinct lists of sequence lengths in the micro-batches."""

    def on_step_begin(self, context):
        if context.step == 1:
            torch.compiler.reset()  # Otherwise the run could reuse the graphs of an earlier run in this process.
            self.initial_graph_count = counters["stats"]["unique_graphs"]
            self.distinct_lengths = set()
            context.model.register_forward_pre_hook(self.record_lengths, with_kwargs=True)

    def record_lengths(self, model, args, kwargs):
        self.distinct_lengths |= {value.lengths for value in kwargs.values() if isinstance(value, PackedSequences)}

    def on_step_end(self, context, loss, grad_norm):
        return {
            "graph_count": counters["stats"]["unique_graphs"] - self.initial_graph_count,
            "distinct_lengths_count": len(self.distinct_lengths),
        }


def assert_compiled_once(run_directory, has_variable_lengths=True):
    """Assert that a run with `CompileProbe` compiled graphs in its first step, and none for later sequence lengths."""
    rows = list(RunDirectory(run_directory).metrics.read_rows())
    graph_counts = [row["graph_count"] for row in rows]
    assert graph_counts[0] > 0, "no graph was compiled"
    assert len(set(graph_counts)) == 1, f"recompiled after the first step: {graph_counts}"
    if has_variable_lengths:
        assert rows[-1]["distinct_lengths_count"] > rows[0]["distinct_lengths_count"], "no new lengths were seen"


class BackendProbe(Callback):
    """Logs the world size, and whether the default process group uses NCCL."""

    def on_step_end(self, context, loss, grad_norm):
        return {"world_size": dist.get_world_size(), "uses_nccl": dist.get_backend() == "nccl"}


def pretrain_and_inspect_optimizer(**job):
    """Call `api.pretrain`, and return whether ZeRO offloaded the optimizer, and the device types of its state."""
    description = {}
    original_close = DeepSpeedEngineAdapter.close

    def inspect_and_close(engine):
        zero_optimizer = engine._engine.optimizer
        # ZeRO 1 and 2 use the first attribute name, and ZeRO 3 uses the second.
        description["is_offloaded"] = any(
            getattr(zero_optimizer, name, False) for name in ("cpu_offload", "offload_optimizer")
        )
        description["device_types"] = {
            tensor.device.type
            for shard in engine.parameter_shards
            for tensor in engine.optimizer.get_state_tensors(shard).values()
        }
        original_close(engine)

    with mock.patch.object(DeepSpeedEngineAdapter, "close", inspect_and_close):
        api.pretrain(**job)
    return description


def inspect_optimizer_per_job(jobs):
    """Run `jobs` with a gradient bucket for each block, as a large model has."""
    with mock.patch.object(memory, "_MIN_BUCKET_ELEMENTS", 1):
        return [pretrain_and_inspect_optimizer(**job) for job in jobs]
