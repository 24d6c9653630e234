"""Users' own models, tasks, optimizers and callbacks, mostly through the files in examples/."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.tasks.causal_lm import CausalLMTask
from lexkiln.references import resolve_reference
from lexkiln.training.run_directory import RunDirectory
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, read_metric_column

EXAMPLES = Path(__file__).parents[1] / "examples"
SCHEDULE = (
    *("train.steps=6", "train.seq_len=32", "train.global_batch=5", "train.micro_batch=2", "train.val_examples=5"),
    *("train.precision=fp32", "train.device=cpu", "optimizer.clip=0.2"),
)
SMALL_GPT = ("model.layers=2", "model.hidden=32", "model.heads=4")
LSTM = (f"custom.model={EXAMPLES}/plain_model.py:LstmLanguageModel", "custom.model_args.hidden_size=16")
BIGRAM_MLP = (f"custom.model={EXAMPLES}/tensor_parallel_model.py:BigramMlp", "custom.model_args.hidden_size=16")
FOCAL_LOSS = (*SMALL_GPT, f"custom.task={EXAMPLES}/custom_loss.py:FocalLossTask")
PREVIOUS_TOKEN = (*SMALL_GPT, f"custom.task={EXAMPLES}/custom_task.py:PreviousTokenTask")
LION = (*SMALL_GPT, f"custom.optimizer={EXAMPLES}/custom_optimizer.py:Lion")
CONV_NET = ("custom.model=support.extensions:ConvNet",)
# Each has a recipe, its overrides and a tensor-parallel size.
EXTENSIONS = {
    "lstm": ("gpt-tiny", LSTM, 1),
    "conv_net": ("vit-tiny", CONV_NET, 1),
    "bigram_mlp": ("gpt-tiny", BIGRAM_MLP, 2),
    "focal_loss": ("gpt-tiny", FOCAL_LOSS, 2),
    "fused_loss": ("gpt2-tiny", (*SMALL_GPT, "custom.task=support.extensions:FusedLossTask"), 2),
    "previous_token": ("gpt2-tiny", PREVIOUS_TOKEN, 2),
    "lion": ("gpt-tiny", LION, 2),
    "nadam": ("gpt2-tiny", (*SMALL_GPT, "custom.optimizer=torch.optim:NAdam"), 2),
}


@pytest.fixture
def make_job(data_for, tmp_path):
    def make_job(recipe, *overrides, name="run", **options):
        return {
            "recipe": recipe,
            "data": data_for(recipe),
            "out": tmp_path / name,
            "set": [*SCHEDULE, *overrides],
            **options,
        }

    return make_job


@pytest.mark.slow
def test_extensions_resume_across_zero_stages_and_rank_counts(make_job, subtests):
    jobs = [
        make_job(recipe, *overrides, f"parallel.tensor={tp_size}", f"parallel.zero={zero}", name=name, stop_at=step)
        for name, (recipe, overrides, tp_size) in EXTENSIONS.items()
        for step, zero in enumerate((3, 1, 0, 2), 1)
    ]
    run_on_ranks(4, run_pretrain_jobs, jobs)
    for name, (recipe, overrides, _) in EXTENSIONS.items():
        with subtests.test(name):
            resumed = api.pretrain(**make_job(recipe, *overrides, name=name))
            expected = api.pretrain(**make_job(recipe, *overrides, name=f"{name}-uninterrupted"))
            assert_same_training(resumed["out"], expected["out"], 1e-4)


@pytest.mark.parametrize(
    ("optimizer_name", "arguments"),
    [("SGD", {"momentum": 0.9}), ("RAdam", {}), ("NAdam", {"eps": 1e-6}), ("Adagrad", {"lr_decay": 0.5})],
)
def test_custom_model_and_optimizer_match_plain_torch_loop(optimizer_name, arguments, make_job, tmp_path):
    overrides = [
        *LSTM,
        f"custom.optimizer=torch.optim:{optimizer_name}",
        "optimizer.weight_decay=0",
        "optimizer.lr=0.1",
    ]
    job = make_job(
        "gpt2-tiny", *overrides, *(f"custom.optimizer_args.{name}={value}" for name, value in arguments.items())
    )
    api.pretrain(**job, stop_at=3)
    api.pretrain(**job)
    resolved = build_job("gpt2-tiny", job["data"], tmp_path / "unused", None, job["set"], 1)
    task = CausalLMTask(resolved.recipe, resolved.data)
    torch.manual_seed(0)
    model = resolve_reference("model", resolved.recipe.custom.model)(resolved.recipe.model.vocab_size, hidden_size=16)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), **arguments)
    losses = []
    for step, lr in enumerate(read_metric_column(job["out"], "lr")):
        inputs = task.build_train_batch(np.arange(5 * step, 5 * step + 5)).inputs
        loss = F.cross_entropy(model(inputs["input_ids"].view(5, -1)).flatten(0, 1), inputs["labels"])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        losses.append(loss.item())
    assert read_metric_column(job["out"], "loss") == pytest.approx(losses, rel=1e-5)
    api.export(job["out"], out=tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_custom_model_trains_in_bf16(zero, make_job):
    expected = api.pretrain(**make_job("vit-tiny", *CONV_NET, name="fp32"))
    result = api.pretrain(**make_job("vit-tiny", *CONV_NET, "train.precision=bf16", f"parallel.zero={zero}"))
    assert result["loss"] != expected["loss"]
    assert_same_training(result["out"], expected["out"], 0.05)


def test_focal_loss_without_focusing_equals_builtin_loss(make_job):
    expected = api.pretrain(**make_job("gpt-tiny", *SMALL_GPT, name="builtin"))
    result = api.pretrain(**make_job("gpt-tiny", *FOCAL_LOSS, "custom.task_args.gamma=0"))
    assert_same_training(result["out"], expected["out"])
    assert api.pretrain(**make_job("gpt-tiny", *FOCAL_LOSS, name="focused"))["loss"] < expected["loss"]


def test_custom_task_reports_its_metric_and_exports(make_job, tmp_path):
    result = api.pretrain(**make_job("gpt-tiny", *PREVIOUS_TOKEN, "train.steps=30"))
    assert result["val_accuracy"] > 0.02
    assert api.export(result["out"], out=tmp_path / "export")["family"] == "qwen3"


def test_callback_logs_metrics_and_sees_checkpoints(make_job, capsys):
    callback = f"custom.callbacks={EXAMPLES}/callbacks.py:PerplexityLogger"
    api.pretrain(**make_job("gpt-tiny", *SMALL_GPT), stop_at=2)
    result = api.pretrain(**make_job("gpt-tiny", *SMALL_GPT, callback, "checkpoint.every=4"))
    rows = list(RunDirectory(result["out"]).metrics.read_rows())[2:]
    assert [row["perplexity"] for row in rows] == pytest.approx([math.exp(row["loss"]) for row in rows])
    assert result["val_perplexity"] == pytest.approx(math.exp(result["val_loss"]))
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "is saved in" in line] == ["4", "6"]


@pytest.mark.slow
def test_python_api_example_trains(data_for, tmp_path):
    command = [sys.executable, EXAMPLES / "python_api.py", data_for("gpt"), tmp_path / "run"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert 1 < float(output.split()[-1]) < 500  # Uniform predictions would give 701.
    assert "perplexity" in next(RunDirectory(tmp_path / "run").metrics.read_rows())


def test_opening_run_does_not_execute_its_files(make_job, tmp_path):
    source = shutil.copy(EXAMPLES / "plain_model.py", tmp_path / "model.py")
    run = api.pretrain(**make_job("gpt-tiny", f"custom.model={source}:LstmLanguageModel"))["out"]
    source.write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\n")
    assert api.status(run)["state"] == "finished"
    api.report(run, out=tmp_path / "report.html")
    assert "model.safetensors" in api.export(run, out=tmp_path / "export")["files"]
    with pytest.raises(UserError, match=r"trained a custom\.model"):
        api.generate(run)
    assert not (tmp_path / "executed").exists()


def test_resume_accepts_moved_source_and_rejects_edited_source(make_job, tmp_path):
    def pretrain(path, stop_at):
        return api.pretrain(**make_job("gpt-tiny", f"custom.model={path}:LstmLanguageModel"), stop_at=stop_at)

    pretrain(EXAMPLES / "plain_model.py", 1)
    source = shutil.copy(EXAMPLES / "plain_model.py", tmp_path / "moved.py")
    assert pretrain(source, 2)["steps"] == 2
    source.write_text(source.read_text().replace("self.head(hidden_states)", "self.head(2 * hidden_states)"))
    with pytest.raises(UserError, match=r"source code of custom\.model has changed"):
        pretrain(source, 3)


FAULTY_TASK = (*SMALL_GPT, "custom.task=support.extensions:FaultyTask")
TOKEN_TABLE = "custom.model=support.extensions:TokenTable"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TOKEN_TABLE, "custom.model_args.fault=batch_norm"], "BatchNorm layer norm"),
        ([TOKEN_TABLE, "custom.model_args.fault=frozen"], "frozen parameter weight"),
        ([TOKEN_TABLE, "custom.model_args.fault=buffer"], "changes its buffer call_count"),
        ([TOKEN_TABLE, "custom.model_args.fault=shape"], r"logits of shape \(2, 32, 701\), got shape \(2, 32, 702\)"),
        ([TOKEN_TABLE, "custom.model_args.width=3"], "unexpected keyword argument 'width'"),
        ([TOKEN_TABLE, "model.hidden=64"], r"model\.hidden does not apply"),
        ([TOKEN_TABLE, "parallel.activation_checkpointing=true"], "inside custom.model instead"),
        ([*FAULTY_TASK, "custom.task_args.fault=weight"], "counts of FaultyTask have no 'z_loss'"),
        ([*FAULTY_TASK, "custom.task_args.fault=metric"], "counts of FaultyTask have no 'z_loss'"),
        ([*FAULTY_TASK, "custom.task_args.fault=tensor"], "should return a dict of sums by name, got Tensor"),
        ([*FAULTY_TASK, "custom.task_args.fault=vector"], r"as a scalar tensor, got shape \(3,\)"),
        ([*FAULTY_TASK, "custom.task_args.fault=name"], "returned no 'loss'"),
        ([*FAULTY_TASK, "custom.task_args.fault=detached"], "returned 'loss' without a gradient"),
        ([*FAULTY_TASK, "custom.task_args.fault=no_weights"], "FaultyTask must set loss_weights"),
        (["custom.model=support.extensions:Missing"], "does not define Missing"),
        (["custom.model=missing.py:Model"], "no such file"),
        (["custom.task_args.gamma=1"], r"does nothing without custom\.task"),
        (["custom.optimizer=torch.optim:Adafactor"], "Adafactor gives other weights when its parameters are sharded"),
        (["custom.optimizer=torch.optim:LBFGS"], "LBFGS failed a trial step"),
        (["custom.optimizer=torch.optim:Muon"], "Muon failed a trial step"),
        (["custom.optimizer=support.extensions:ScheduledSgd"], "keeps all its state per parameter"),
        ([*SMALL_GPT, "custom.callbacks=builtins:dict"], "should be a subclass of lexkiln.extend.Callback"),
    ],
)
def test_pretrain_rejects_unsupported_extension(overrides, message, make_job):
    with pytest.raises(UserError, match=message):
        api.pretrain(**make_job("gpt2-tiny", *overrides))


def test_tensor_parallelism_requires_parallel_layers(make_job):
    with pytest.raises(UserError, match="to use the tensor-parallel layers"):
        api.pretrain(**make_job("gpt2-tiny", *LSTM, "parallel.tensor=2"), ranks=2)


class SentinelTask(CausalLMTask):
    """Uses a token id for which model.vocab_size was not raised."""

    def build_batch(self, windows, training):
        batch = super().build_batch(windows, training)
        batch.inputs["input_ids"][0] = 70_000
        return batch


def test_pretrain_rejects_custom_task_id_outside_vocabulary(make_job):
    with pytest.raises(UserError, match=r"the input_ids of SentinelTask contain 70000, but model\.vocab_size="):
        api.pretrain(**make_job("gpt-tiny", *SMALL_GPT, f"custom.task={__file__}:SentinelTask"))
