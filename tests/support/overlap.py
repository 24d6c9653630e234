"""Functions that record, on each rank, which matrix products run between a collective's launch and its wait."""

import collections
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch._inductor.async_compile import AsyncCompile
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from lexkiln import api
from lexkiln.distributed import tensor_parallel_overlap
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_collectives import gather_from_sequence_parallel_region, reduce_scatter_tokens
from lexkiln.training.engine.deepspeed_engine import DeepSpeedEngineAdapter
from support.blocks import build_block, build_block_inputs, compute_output_and_gradients
from support.ranks import init_cpu_mesh

_LENGTHS = [20, 45, 7]
_PRODUCT_NAMES = {"mm", "addmm", "_scaled_mm", "_scaled_mm_v2"}


class OverlapRecorder(TorchDispatchMode):
    """Counts the matrix products between the launch of each asynchronous collective and its wait.

    `product_counts` has a list for each kind of collective. The result of an eager reduce-scatter is NaN until its
    wait, so that reading it early fails however fast the collective is.
    """

    def __init__(self):
        super().__init__()
        self.product_counts = collections.defaultdict(list)
        self._total_product_count = 0
        self._launches_by_address = {}
        self._patch = mock.patch.object(tensor_parallel_overlap, "reduce_scatter_tokens", self._reduce_scatter)

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *exception_info):
        self._patch.stop()
        return super().__exit__(*exception_info)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if name in _PRODUCT_NAMES:
            self._total_product_count += 1
        elif name == "wait_tensor":
            self._record_wait(args[0])
        elif operator.namespace == "_c10d_functional":  # Compiled code uses these collectives.
            self._record_launch(name, result)
        return result

    def _reduce_scatter(self, partial_sum, tp_group, async_op):
        shard, work = reduce_scatter_tokens(partial_sum, tp_group, async_op)
        visible_shard = torch.full_like(shard, torch.nan)
        self._record_launch("reduce_scatter_tensor", visible_shard)

        def wait():
            work.wait()
            self._record_wait(visible_shard.copy_(shard))

        return visible_shard, SimpleNamespace(wait=wait)

    def _record_launch(self, name, result):
        self._launches_by_address[result.data_ptr()] = (name, self._total_product_count)

    def _record_wait(self, result):
        name, initial_count = self._launches_by_address.pop(result.data_ptr())
        self.product_counts[name].append(self._total_product_count - initial_count)


def compare_blocks_with_synchronous_collectives(cases):
    """Return for each (family, checkpointing, fp8, frozen_prefix) the overlapped products of each reduce-scatter.

    Raises AssertionError unless every gradient has the same bits as without overlap.
    """
    tp_group = init_cpu_mesh(2).tp_group
    product_counts = []
    for family, checkpointing, fp8, frozen_prefix in cases:
        block = build_block(family, tp_group=tp_group, dropout=0.1, mlp=45)
        block.activation_checkpointing = checkpointing
        block.set_fp8(fp8)
        for name, parameter in block.named_parameters():
            parameter.requires_grad_(frozen_prefix is None or not name.startswith(frozen_prefix))
        with mock.patch("lexkiln.nn.block.gather_column_parallel_input", gather_from_sequence_parallel_region):
            expected = compute_output_and_gradients(block, _LENGTHS)
        with OverlapRecorder() as recorder:
            actual = compute_output_and_gradients(block, _LENGTHS)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        product_counts.append(recorder.product_counts["reduce_scatter_tensor"])
    return product_counts


def count_overlapped_products_in_pretraining(job):
    """Return the overlapped products of each reduce-scatter in the training steps of `job`."""
    recorder = OverlapRecorder()
    original_train_step = DeepSpeedEngineAdapter.train_step

    def train_step(*arguments, **options):
        with recorder:
            return original_train_step(*arguments, **options)

    with mock.patch.object(DeepSpeedEngineAdapter, "train_step", train_step):
        api.pretrain(**job)
    return recorder.product_counts["reduce_scatter_tensor"]


def count_overlapped_products_in_compiled_block(family, checkpointing):
    """Return `OverlapRecorder.product_counts` for the backward pass that Inductor schedules for one rank of two.

    Only the order is real. The process group is fake and the C++ kernels are not built, which would take much longer.
    """
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    block = build_block(family, tp_group=ParallelGroup(dist.group.WORLD, 0, 2))
    block.activation_checkpointing = checkpointing
    block.compile_stages()
    with (
        torch._inductor.config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "force_disable_caches": True}),
        mock.patch.object(AsyncCompile, "cpp_pybinding", return_value=lambda *_: None),
    ):
        compute_output_and_gradients(block, _LENGTHS)
        output = block(*build_block_inputs(block, _LENGTHS))
    with OverlapRecorder() as recorder:
        output.backward(torch.ones_like(output))
    return dict(recorder.product_counts)
