"""Steps that are replayed from a graph train like eager ones. The GPU and its graphs are emulated."""

import collections

import pytest
import torch
from operation_trace import OperationTrace

from lexkiln import api
from lexkiln.training.engine.deepspeed_engine import DeepSpeedEngineAdapter
from lexkiln.training.engine.graphed_step import GraphedStep, _describe_shapes
from lexkiln.training.kernel_checks.report import read_kernel_rows
from support.gpu_emulation import emulate_gpu
from support.graph_emulation import EmulatedGraph
from support.runs import assert_same_training, assert_same_weights, make_pretrain_kwargs
from support.tasks import write_task_datasets

pytestmark = pytest.mark.slow
ONE_MICRO_BATCH = ("train.global_batch=5", "train.micro_batch=5", "train.precision=bf16", "train.device=cpu")
TASK_MODELS = [
    ("classify", ("bert-tiny",)),
    ("stsb", ("modernbert-tiny", "model.pooling=mean")),
    ("squad", ("bert-tiny",)),
    ("ner", ("gpt-tiny",)),
]


@pytest.fixture(autouse=True)
def emulated_gpu(tmp_path_factory, monkeypatch):
    """All runs share one cache of kernel timings, so that they choose the same kernels."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "graph-cache"))
    with emulate_gpu():
        yield


@pytest.fixture
def pretrain(data_for, tmp_path):
    def pretrain_gpt(name, *overrides):
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / name, *ONE_MICRO_BATCH, *overrides))
        return tmp_path / name

    return pretrain_gpt


@pytest.fixture
def replay_calls(monkeypatch):
    calls = []
    replay = EmulatedGraph.replay
    monkeypatch.setattr(EmulatedGraph, "replay", lambda graph: calls.append(graph) or replay(graph))
    return calls


def get_graph_problems(run):
    return [row["problem"] for row in read_kernel_rows(run) if row["kernel"] == "cuda_graph"]


def test_replayed_pretraining_equals_eager_steps(pretrain, replay_calls, monkeypatch):
    overrides = ("train.cuda_graphs=true", "model.dropout=0.1")
    graphed_run = pretrain("graphed", *overrides)
    assert len(replay_calls) >= 4  # One batch has equal lengths, and so another bucket.
    assert get_graph_problems(graphed_run) == [None]
    monkeypatch.setattr(GraphedStep, "_capture_bucket", lambda *_: None)
    eager_run = pretrain("eager", *overrides)
    assert_same_training(graphed_run, eager_run, tolerance=0)
    assert_same_weights(graphed_run, eager_run)


@pytest.mark.parametrize("model", [("vit-tiny", "objective.mixup=0.8"), ("mae-tiny",)], ids=" ".join)
def test_image_steps_pass_graph_check(model, image_data, replay_calls, tmp_path):
    recipe, *overrides = model
    overrides += [*ONE_MICRO_BATCH, "train.steps=3", "train.cuda_graphs=true"]
    api.pretrain(**make_pretrain_kwargs(recipe, image_data, tmp_path, *overrides))
    assert (get_graph_problems(tmp_path), len(replay_calls)) == ([None], 2)


def test_graph_that_keeps_a_python_value_is_rejected(pretrain, replay_calls, monkeypatch, caplog):
    step_count = iter(range(100, 1000))
    train_step = DeepSpeedEngineAdapter.train_step
    monkeypatch.setattr(
        DeepSpeedEngineAdapter,
        "train_step",
        lambda engine, micro_batches, lr, **options: train_step(
            engine, micro_batches, next(step_count) / 1e4, **options
        ),
    )
    (problem,) = get_graph_problems(pretrain("run", "train.cuda_graphs=true"))
    assert "relative error" in problem
    assert len(replay_calls) == 1
    assert "The step kernel cuda_graph failed its check, so reference is used" in caplog.text


def test_step_that_reads_the_device_falls_back_unharmed(pretrain, monkeypatch):
    expected_run = pretrain("expected", "train.cuda_graphs=true")
    step_optimizer = DeepSpeedEngineAdapter._clip_and_step
    monkeypatch.setattr(
        DeepSpeedEngineAdapter, "_clip_and_step", lambda *arguments: torch.ones(()).item() * step_optimizer(*arguments)
    )
    run = pretrain("run", "train.cuda_graphs=true")
    assert get_graph_problems(run) == ["RuntimeError: called a synchronizing CUDA operation"]
    assert_same_weights(run, expected_run)


def test_unmet_requirement_is_named(pretrain, caplog):
    run = pretrain("run", "train.cuda_graphs=true", "train.micro_batch=2")
    assert "train.cuda_graphs=true has no effect, because graphs need one micro-batch in each step" in caplog.text
    assert get_graph_problems(run) == []


@pytest.mark.parametrize(("task", "model"), TASK_MODELS)
def test_padded_steps_of_one_bucket_are_identical_and_match_unpadded(task, model, trained, tmp_path, monkeypatch):
    traces_by_bucket = collections.defaultdict(list)
    run_eagerly = GraphedStep._run_eagerly

    def run_traced(graphed_step, batch):
        with OperationTrace() as trace:
            traces_by_bucket[_describe_shapes(batch)].append(trace)
            return run_eagerly(graphed_step, batch)

    monkeypatch.setattr(GraphedStep, "_run_eagerly", run_traced)
    data = write_task_datasets(tmp_path / "tasks") / task
    for cuda_graphs in ("true", "false"):
        overrides = [*ONE_MICRO_BATCH, "train.steps=6", "model.dropout=0", f"train.cuda_graphs={cuda_graphs}"]
        api.finetune(task, model=trained(*model), data=data, out=tmp_path / cuda_graphs, set=overrides)
    assert set(get_graph_problems(tmp_path / "true")) == {None}
    for traces in traces_by_bucket.values():
        assert traces[0].operations == traces[-1].operations
        assert traces[0].host_reads == []
    assert_same_training(tmp_path / "true", tmp_path / "false", tolerance=0.02)
