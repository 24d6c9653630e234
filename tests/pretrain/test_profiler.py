"""`monitor.profile_steps` writes traces of exactly those steps, and does not change the run."""

import gzip
import json

import pytest

from lexkiln.config import build_config, flatten_dict
from lexkiln.errors import UserError
from lexkiln.training.config import TrainerConfig
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, assert_same_weights, make_pretrain_kwargs


def read_traces(run_directory):
    """Return the event names of each trace, by its file name without suffixes."""
    traces = {}
    for path in (run_directory / "profiles").iterdir():
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        traces[path.name.partition(".")[0]] = {event["name"] for event in events}
    return traces


def test_profiler_records_chosen_steps_without_changing_result(train, trained):
    train("run", "monitor.profile_steps=2-3,5-6", stop_at=5)
    run = train("run")
    traces = read_traces(run)
    step_names = {name: {event for event in events if event.startswith("step ")} for name, events in traces.items()}
    assert step_names == {"steps-2-3-rank-0": {"step 2", "step 3"}, "steps-5-5-rank-0": {"step 5"}}
    assert all("aten::mm" in events for events in traces.values())
    assert_same_training(run, trained("gpt-tiny"), tolerance=0)
    assert_same_weights(run, trained("gpt-tiny"))


@pytest.mark.slow
def test_profiler_records_only_chosen_ranks(data_for, tmp_path):
    overrides = ("train.steps=2", "monitor.profile_steps=1", "monitor.profile_ranks=1")
    run_on_ranks(2, run_pretrain_jobs, [make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path, *overrides)])
    assert read_traces(tmp_path).keys() == {"steps-1-1-rank-1"}


def test_training_continues_if_trace_cannot_be_written(train, trained):
    (train("run", stop_at=2) / "profiles").touch()
    assert_same_training(train("run", "monitor.profile_steps=3"), trained("gpt-tiny"), tolerance=0)


@pytest.mark.parametrize(
    ("steps", "ranks", "expected"),
    [
        ("9, 2..3", "0, 8", ([2, 3, 9], (0, 8))),
        ([2, "4-5"], [1], ([2, 4, 5], (1,))),
        (7, 0, ([7], (0,))),
        (None, "ALL", ([], "all")),
    ],
)
def test_monitor_config_accepts_common_spellings(steps, ranks, expected):
    config = build_config(TrainerConfig, base={"monitor.profile_steps": steps, "monitor.profile_ranks": ranks})
    assert (config.monitor.list_profiled_steps(), config.monitor.profile_ranks) == expected
    assert build_config(TrainerConfig, base=flatten_dict(config.model_dump(mode="json"))).monitor == config.monitor


@pytest.mark.parametrize("override", ["steps=0-2", "steps=5-3", "steps=1-101", "steps=true", "ranks=-1", "ranks="])
def test_monitor_config_rejects_invalid_value(override):
    with pytest.raises(UserError, match=f"monitor.profile_{override[:5]}"):
        build_config(TrainerConfig, [f"monitor.profile_{override}"])
