"""Length bucketing samples examples uniformly, and is independent of how a batch is divided."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.baselines.batching import LengthBucketedTask
from lexkiln.training.config import TrainConfig


@pytest.mark.slow
@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 5))
def test_length_bucketed_task_samples_uniformly_in_any_access_order(example_count, batch_size, seed):
    def create_task():
        config = TrainConfig(global_batch=batch_size, seed=seed)
        return LengthBucketedTask(range(example_count), [], lambda example: example % 7, list, config)

    # This covers a whole number of epochs and a whole number of pools.
    sample_indices = np.arange(example_count * batch_size * max(example_count // batch_size, 1))
    examples = create_task().build_train_batch(sample_indices)
    assert set(np.bincount(examples)) == {len(sample_indices) // example_count}
    assert create_task().build_train_batch(sample_indices[::-3]) == examples[::-3]
