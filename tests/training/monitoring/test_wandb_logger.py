"""W&B logging, tested with the real client in offline mode."""

import os

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lexkiln import api
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import create_weight_initializer, materialize_parameters
from lexkiln.models.config import GptConfig
from lexkiln.models.registry import build_meta_model
from lexkiln.nn.attention import PackedSequences
from lexkiln.training.planning.flops import compute_flops_per_token
from support.dashboards import build_offline_wandb_environment, extract_wandb_history, read_wandb_records
from support.runs import (
    assert_same_training,
    make_pretrain_argv,
    make_pretrain_kwargs,
    read_metric_column,
    run_cli_json,
)
from support.tasks import write_task_datasets

WANDB_OVERRIDES = ("wandb.project=tests", "wandb.mode=offline", "wandb.group=stages")


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    for name, value in build_offline_wandb_environment(tmp_path).items():
        monkeypatch.setenv(name, value)


def select_records(records, record_type):
    return [record[record_type] for record in records if record["type"] == record_type]


@pytest.mark.slow
def test_wandb_run_spans_resumes(prepared, trained, tmp_path, monkeypatch, subtests):
    api_key = "5ec2e7" * 6 + "abcd"
    monkeypatch.setenv("WANDB_API_KEY", api_key)
    run_directory = tmp_path / "run"
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], run_directory, stop_at=2))
    assert not (run_directory / "wandb").exists()
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], run_directory, *WANDB_OVERRIDES, stop_at=4))
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], run_directory, *WANDB_OVERRIDES))
    records = read_wandb_records(run_directory)

    with subtests.test("the history has every step"):
        history = extract_wandb_history(records)
        step_rows = [row for row in history if "loss" in row]
        expected_losses = list(enumerate(read_metric_column(run_directory, "loss"), 1))
        assert [(row["step"], row["loss"]) for row in step_rows] == expected_losses
        expected_keys = {"grad_norm", "tokens_per_s", "tflops_per_rank", "peak_host_memory_gb", "val_loss"}
        assert expected_keys <= step_rows[-1].keys()
        assert history[-1]["samples.nrows"] == 3
    with subtests.test("the resumed run has the same id, group and config"):
        first_run, resumed_run = select_records(records, "run")
        assert (resumed_run["run_id"], resumed_run["run_group"]) == (first_run["run_id"], "stages")
        assert select_records(records, "config")[0]["update"]["model"]["layers"] == 2
    with subtests.test("no file contains the API key"):
        assert not [
            path for path in run_directory.rglob("*") if path.is_file() and api_key.encode() in path.read_bytes()
        ]
    with subtests.test("training is unchanged"):
        assert_same_training(run_directory, trained("gpt-tiny"), 0)


@pytest.mark.slow
def test_sweep_trial_uses_agent_run_id(prepared, tmp_path):
    agent_environment = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_PROJECT": "tests"}
    kwargs = make_pretrain_kwargs("gpt-tiny", prepared["bpe"], tmp_path / "sweep", "optimizer.lr=1e-05")
    trial_directory = tmp_path / "sweep" / "trial1"
    assert run_cli_json(*make_pretrain_argv(kwargs), env=os.environ | agent_environment)["out"] == str(trial_directory)
    records = read_wandb_records(trial_directory)
    (wandb_run,) = select_records(records, "run")
    assert (wandb_run["run_id"], wandb_run["sweep_id"], wandb_run["project"]) == ("trial1", "sweep1", "tests")
    assert extract_wandb_history(records)[0]["lr"] == 1e-5


@pytest.mark.slow
def test_finetune_logs_task_metrics(trained, tmp_path):
    data = write_task_datasets(tmp_path / "tasks") / "classify"
    overrides = ["train.steps=2", *WANDB_OVERRIDES]
    result = api.finetune("classify", model=trained("bert-tiny"), data=data, out=tmp_path / "run", set=overrides)
    records = read_wandb_records(tmp_path / "run")
    updates = [summary["update"] for summary in select_records(records, "summary")]
    accuracies = [update["dev.accuracy"] for update in updates if "dev.accuracy" in update]
    assert accuracies[-1] == result["metrics"]["accuracy"]
    assert any(row.get("confusion.nrows") for row in extract_wandb_history(records))


@pytest.mark.slow
def test_unwritable_outbox_warns_without_stopping_training(prepared, trained, tmp_path, caplog):
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], tmp_path / "run", stop_at=1))
    (tmp_path / "run" / "wandb").touch()
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], tmp_path / "run", *WANDB_OVERRIDES))
    assert caplog.text.count("W&B failed, and training continues without it: FileExistsError") == 1
    assert_same_training(tmp_path / "run", trained("gpt-tiny"), 0)


@pytest.mark.parametrize("architecture", [{"family": "gpt2"}, {"family": "qwen3", "kv_heads": 2}])
def test_flops_per_token_matches_flop_counter(architecture):
    seq_len = 32
    config = GptConfig(**architecture, hidden=64, vocab_size=128, context=seq_len)
    model = build_meta_model(config)
    materialize_parameters(model, create_weight_initializer(0), SINGLE_RANK_GROUP, torch.device("cpu"))
    input_ids = torch.zeros(seq_len, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model.compute_logits(input_ids, PackedSequences.from_lengths([seq_len])).sum().backward()
    # A short sequence computes the full score matrix, which costs as much as causal attention at twice the length.
    assert compute_flops_per_token(config, 2 * seq_len) * seq_len == counter.get_total_flops()
