"""The text that commands print without `--json`."""

from lexkiln.cli.display import RENDERERS, render_result
from lexkiln.commands.registry import COMMANDS


def test_renderers_cover_every_command():
    assert RENDERERS.keys() == COMMANDS.keys()


def test_glue_table_shows_overlap():
    tasks = {
        "cola": {"examples": 1043, "metrics": {"mcc": 0.5}, "score": 0.5},
        "rte": {"examples": 277, "metrics": {"accuracy": 0.7}, "score": 0.7, "overlap": {"dev": 3}},
    }
    assert render_result({"task": "glue", "tasks": tasks, "metrics": {"average": 0.6}}, "finetune").splitlines() == [
        "task     examples  score  metrics, in percent  examples also trained on",
        "cola        1,043   50.0  mcc 50.0",
        "rte           277   70.0  accuracy 70.0        3 in dev",
        "average             60.0",
    ]


def test_pipeline_status_is_table_followed_by_errors():
    stages = {
        "train": {
            "state": "failed",
            "step": 1200,
            "steps": 5000,
            "loss": 3.25,
            "val_loss": None,
            "job": {"id": "42", "log": "run.job/log", "state": "FAILED"},
            "fault": {"error": "out of memory"},
        },
        "export": {"state": "not submitted"},
    }
    assert render_result({"stages": stages}, "status").splitlines() == [
        "stage   state          job         step  loss  val_loss  hours_left  job state",
        "train   failed          42  1,200/5,000  3.25                        FAILED",
        "export  not submitted",
        "",
        "error in train",
        "  error  out of memory",
        "  log    run.job/log",
    ]


def test_renderer_does_not_depend_on_metric_names():
    result = {"text": 0.5, "candidates": 3}
    assert render_result(result, "pretrain").splitlines() == ["text        0.5", "candidates  3"]
