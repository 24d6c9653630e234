"""The operators of a GPU step, traced on fake tensors."""

import pytest
from launches import trace_step

SMALL_WIDTH = ("model.hidden=64", "model.heads=2", "model.kv_heads=2", "model.mlp=96")


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_optimizer_launch_count_is_independent_of_depth(optimizer):
    overrides = (*SMALL_WIDTH, f"optimizer.kind={optimizer}")
    shallow, deep = (trace_step("sst2", "reference", *overrides, f"model.layers={depth}") for depth in (1, 3))
    assert shallow[0].launch_count < deep[0].launch_count
    assert shallow[1].launch_count == deep[1].launch_count > 0
    assert deep[0].host_reads == deep[1].host_reads == []
