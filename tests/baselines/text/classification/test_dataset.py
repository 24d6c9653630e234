"""A baseline infers a GLUE task from the name of its data, and no other task."""

import pytest

from lexkiln.baselines.text.classification.dataset import _infer_task_name


@pytest.mark.parametrize(
    ("data", "expected_name"),
    [("glue/SST-2", "sst2"), ("datasets:nyu-mll/glue:rte", "rte"), ("jglue/jnli", "classify"), ("reviews", "classify")],
)
def test_task_name_follows_data_name(data, expected_name):
    """Stored runs on JGLUE's files have the task `classify`, which is part of their fingerprint."""
    assert _infer_task_name(data) == expected_name
