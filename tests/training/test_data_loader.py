"""The prefetching loader's order, dummy micro-batches and bound on memory."""

import numpy as np
import pytest
import torch

from lexkiln.distributed.mesh import Mesh, ParallelGroup
from lexkiln.training.data_loader import PrefetchingLoader
from lexkiln.training.task import Batch


def build_batch(indices):
    return Batch({"indices": torch.from_numpy(indices)}, {"loss": len(indices)})


def list_indices(local_batch):
    return [inputs["indices"].tolist() for inputs in local_batch.micro_batch_inputs]


@pytest.mark.parametrize("thread_count", [1, 2, 8])
def test_loader_yields_micro_batches_in_order(thread_count):
    global_batches = np.arange(60).reshape(10, 6)
    batches = list(PrefetchingLoader(Mesh(), 2, thread_count).iter_local_batches(build_batch, global_batches))
    assert list(map(list_indices, batches)) == global_batches.reshape(10, 3, 2).tolist()
    assert [batch.counts.tolist() for batch in batches] == [[6]] * 10


def test_loader_adds_uncounted_dummy_micro_batch():
    loaders = [PrefetchingLoader(Mesh(dp_group=ParallelGroup(rank=rank, size=2)), 1) for rank in range(2)]
    batches = [next(loader.iter_local_batches(build_batch, [np.arange(5, 8)])) for loader in loaders]
    assert sorted(batch.is_valid for batch in batches) == [[True, False], [True, True]]
    assert sum(batch.counts.item() for batch in batches) == 3


@pytest.mark.parametrize(("micro_batch_size", "expected_count"), [(8, 8), (2, 2), (1, 1)])
def test_loader_prefetches_only_enough_batches_for_its_threads(micro_batch_size, expected_count):
    global_batches = iter(np.arange(160).reshape(20, 8))
    next(PrefetchingLoader(Mesh(), micro_batch_size, thread_count=8).iter_local_batches(build_batch, global_batches))
    assert 19 - len(list(global_batches)) == expected_count
