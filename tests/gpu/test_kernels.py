"""The fast kernels and CUDA graphs pass their start-up checks on a GPU, and give the results of the reference path."""

import pytest
import torch

from lexkiln import api
from lexkiln.nn.cuda_graph import CapturedGraph
from lexkiln.nn.kernels import KernelChoices, use_kernels
from lexkiln.training.kernel_checks.report import read_kernel_rows
from support.runs import assert_same_training, make_pretrain_kwargs
from support.sharded import compute_loss_errors
from support.tasks import write_task_datasets

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU_OVERRIDES = ("train.device=cuda", "train.precision=bf16", "train.micro_batch=5", "train.steps=16")
ALIGNED_SIZES = ("model.hidden=64", "model.mlp=96")


def get_chosen_kernels(run):
    return {row["operation"]: row["kernel"] for row in read_kernel_rows(run) if row["chosen"]}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize(("vocab_size", "token_count"), [(5, 9), (701, 1), (50257, 11000)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_triton_loss_matches_dense_loss(smoothing, vocab_size, token_count, dtype, tolerance):
    with use_kernels(KernelChoices(loss="triton")):
        errors = compute_loss_errors(vocab_size, token_count, smoothing, False, dtype=dtype, device="cuda")
    assert max(errors) < tolerance


def test_rejected_capture_leaves_device_usable():
    values = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"):
        CapturedGraph(lambda: values.sum().item(), values.device)
    assert torch.rand(4, device="cuda").max() < 1
    assert CapturedGraph(values.sum, values.device).replay().item() == 4


@pytest.mark.parametrize(
    "overrides",
    [
        ("gpt-tiny",),
        ("vit-tiny", "objective.mixup=0.8"),
        ("mae-tiny",),
        ("gpt2-tiny", "model.dropout=0.1", "model.attention_dropout=0.1", "train.compile=true"),
    ],
)
def test_graphed_pretraining_matches_eager(overrides, run_on_gpu, data_for, tmp_path):
    recipe, *model_overrides = overrides
    for name, cuda_graphs in (("graphed", "auto"), ("eager", "false")):
        settings = (*ALIGNED_SIZES, *GPU_OVERRIDES, "train.compile=false", *model_overrides)
        job = make_pretrain_kwargs(
            recipe, data_for(recipe), tmp_path / name, *settings, f"train.cuda_graphs={cuda_graphs}"
        )
        run_on_gpu(api.pretrain, **job)
    rows = read_kernel_rows(tmp_path / "graphed")
    assert [row for row in rows if row["problem"] and row["kernel"] in ("flash2", "triton", "cuda_graph")] == []
    assert get_chosen_kernels(tmp_path / "graphed")["step"] == "cuda_graph"
    assert_same_training(tmp_path / "graphed", tmp_path / "eager", 0.02)


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("classify", ("bert-tiny", "model.dropout=0.1", "model.attention_dropout=0.1")),
        ("stsb", ("modernbert-tiny",)),
        ("squad", ("bert-tiny",)),
        ("ner", ("gpt-tiny",)),
    ],
)
def test_graphed_finetuning_matches_eager(task, model, run_on_gpu, trained, tmp_path):
    data = write_task_datasets(tmp_path / "tasks") / task
    base_run = trained(*model, *ALIGNED_SIZES)
    for name, cuda_graphs in (("graphed", "auto"), ("eager", "false")):
        overrides = [*GPU_OVERRIDES, "train.global_batch=5", f"train.cuda_graphs={cuda_graphs}"]
        run_on_gpu(api.finetune, task, model=base_run, data=data, out=tmp_path / name, set=overrides)
    assert get_chosen_kernels(tmp_path / "graphed").get("step") == "cuda_graph", read_kernel_rows(tmp_path / "graphed")
    # Padding changes which activations dropout selects.
    assert_same_training(tmp_path / "graphed", tmp_path / "eager", 0.5 if task == "classify" else 0.05)
