"""A rank draws only its own part of the initial weights, and that part is the same in every layout."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.distributed import parameter_spec
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_shard import ParameterShard
from lexkiln.distributed.parameter_spec import ParameterSpec, create_weight_initializer


@given(st.sampled_from([None, 0, 1]), st.integers(4, 30), st.integers(4, 30), st.integers(1, 4), st.integers(1, 9))
def test_initializer_gives_each_shard_its_part_of_unsharded_parameter(shard_dim, rows, columns, tp_size, dp_size):
    spec = ParameterSpec((rows, columns), "matrix", shard_dim, 1.0, lambda: torch.arange(rows * columns).view(rows, -1))
    initialize = create_weight_initializer(0)
    with mock.patch.object(parameter_spec, "_RANDOM_CHUNK_ELEMENTS", 50):
        unsharded = initialize("weight", spec, spec.get_shard_range(ParallelGroup()))
        for tp_rank in range(tp_size):
            tp_range = spec.get_shard_range(ParallelGroup(rank=tp_rank, size=tp_size))
            element_count = math.prod(spec.get_shard_shape(tp_range))
            ranges = (ParallelGroup(rank=rank, size=dp_size).get_shard_range(element_count) for rank in range(dp_size))
            parts = [
                ParameterShard("weight", spec, tp_range, element_range, unsharded, 0).load_elements(initialize)
                for element_range in ranges
            ]
            assert torch.equal(torch.cat(parts), spec.get_shard(unsharded, tp_range).flatten())


def test_initializer_draws_uncorrelated_chunks_with_requested_distribution():
    spec = ParameterSpec((3, 1 << 20), "matrix", std=0.5, mean=2.0)
    chunks = create_weight_initializer(0)("weight", spec, range(3))
    assert chunks.mean(1).tolist() == pytest.approx([2.0] * 3, abs=0.005)
    torch.testing.assert_close(chunks.cov(), 0.25 * torch.eye(3), rtol=0, atol=0.002)


def test_initializer_draws_rows_of_parameter_that_exceeds_memory():
    spec = ParameterSpec((1 << 30, 1024), "matrix", shard_dim=1, std=1.0)
    values = create_weight_initializer(0)("weight", spec, range(512, 1024), slice(1 << 29, (1 << 29) + 8))
    assert values.shape == (8, 512)
    assert values.std().item() == pytest.approx(1, abs=0.05)
