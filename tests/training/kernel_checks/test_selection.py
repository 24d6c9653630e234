"""A run uses a fast kernel only if it agrees with the reference one, on every rank. The GPU is emulated."""

import pytest
import torch

from lexkiln import api
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, Mesh
from lexkiln.launch import doctor
from lexkiln.nn import fp8, loss
from lexkiln.nn.attention import AttentionMaskSpec
from lexkiln.nn.kernels import REFERENCE_KERNELS
from lexkiln.training.kernel_checks.measurement import measure_kernels
from lexkiln.training.kernel_checks.operations import AttentionOperation, AttentionShape, LossOperation
from lexkiln.training.kernel_checks.report import KernelReport, read_kernel_rows
from lexkiln.training.kernel_checks.selection import choose_fastest_kernel
from support.gpu_emulation import (
    compute_flash_backward,
    compute_halved_key_gradient,
    emulate_gpu,
    pretrain_with_faulty_rank,
)
from support.ranks import run_on_ranks
from support.runs import assert_same_training, make_pretrain_kwargs

CPU = torch.device("cpu")
ATTENTION = AttentionOperation("attention", [AttentionShape(4, 2, 16, AttentionMaskSpec(True), 0.0)], [5, 40, 19])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def choose_kernel(operation):
    report = KernelReport()
    kernel = choose_fastest_kernel(operation, torch.bfloat16, Mesh(), report)
    return kernel, {row["kernel"]: row["problem"] for row in report.rows}


def return_nan(*arguments, **options):
    return tuple(gradient * torch.nan for gradient in compute_flash_backward(*arguments, **options))


def raise_launch_error(*arguments, **options):
    raise RuntimeError("too many resources requested for launch")


def ignore_boundaries(grad_output, query, key, value, output, lse, cu_seq_q, cu_seq_k, *arguments, **options):
    one_sequence = cu_seq_q[[0, -1]]
    return compute_flash_backward(grad_output, query, key, value, output, lse, one_sequence, one_sequence, *arguments)


def test_correct_attention_is_chosen_and_missing_packages_are_omitted():
    with emulate_gpu():
        kernel, problems = choose_kernel(ATTENTION)
    assert kernel in ("flash2", "cudnn")
    assert problems == {"reference": None, "flash2": None, "cudnn": None}


@pytest.mark.parametrize(
    ("flash_backward", "message"),
    [
        (compute_halved_key_gradient, "its relative error is 0.5,"),
        (ignore_boundaries, "its relative error is"),
        (return_nan, "its relative error is nan"),
        (raise_launch_error, "RuntimeError: too many resources"),
    ],
)
def test_wrong_attention_is_replaced_and_logged(flash_backward, message, caplog):
    with emulate_gpu(flash_backward):
        kernel, _ = choose_kernel(ATTENTION)
    assert kernel == "reference"
    assert f"The attention kernel flash2 failed its check, so reference is used: {message}" in caplog.text


@pytest.mark.parametrize(("softmax_scale", "is_rejected"), [(1.0, False), (0.9, True)])
def test_loss_check_detects_wrong_softmax(softmax_scale, is_rejected, monkeypatch):
    def run_kernel(target, chunk, logits, needs_gradient):
        probabilities = logits.float().softmax(1) * softmax_scale
        statistics = logits.float().logsumexp(1), target(chunk, logits.float(), probabilities)
        logits.copy_(probabilities)
        return statistics

    monkeypatch.setattr(loss.LabelTarget, "run_fused_kernel_", run_kernel)
    _, problems = choose_kernel(LossOperation(16, 64, loss.ShardedVocabulary(4096, SINGLE_RANK_GROUP), has_bias=True))
    assert problems["reference"] is None
    assert (problems["triton"] is not None) is is_rejected


def test_only_passes_are_cached(cache_directory):
    with emulate_gpu(raise_launch_error):
        assert measure_kernels(ATTENTION, CPU, torch.bfloat16)[1].problem
    with emulate_gpu():
        results = measure_kernels(ATTENTION, CPU, torch.bfloat16)
    with emulate_gpu(raise_launch_error):  # The kernel is not called again, except in another dtype.
        assert measure_kernels(ATTENTION, CPU, torch.bfloat16) == results
        assert measure_kernels(ATTENTION, CPU, torch.float16)[1].problem
        for path in cache_directory.glob("lexkiln/kernel-checks/*"):
            path.write_text("{")
        assert measure_kernels(ATTENTION, CPU, torch.bfloat16)[1].problem


def test_cached_pass_of_one_rank_does_not_hide_fault_of_another(monkeypatch):
    with emulate_gpu():
        assert measure_kernels(ATTENTION, CPU, torch.bfloat16)[1].problem is None
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with emulate_gpu(compute_halved_key_gradient):
        assert measure_kernels(ATTENTION, CPU, torch.bfloat16)[1].problem


@pytest.mark.slow
def test_fault_on_one_rank_gives_all_ranks_the_reference_kernel(data_for, trained, tmp_path):
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path / "run", "train.precision=bf16")
    assert run_on_ranks(2, pretrain_with_faulty_rank, job, 1, tmp_path / "cache") == [REFERENCE_KERNELS] * 2
    assert {row["kernel"] for row in read_kernel_rows(job["out"]) if row["chosen"]} == {"reference"}
    assert_same_training(job["out"], trained("gpt-tiny"), 0.03)


@pytest.mark.slow
def test_wrong_fp8_is_replaced_by_compute_dtype(data_for, trained, tmp_path, monkeypatch):
    sizes = ("model.mlp=48", "model.kv_heads=4")
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path / "run", *sizes, "train.fp8=true")
    monkeypatch.setattr(fp8, "_compute_scale", lambda *_: torch.tensor(2.0**-12))
    with emulate_gpu():
        api.pretrain(**job)
    assert "relative error" in next(row["problem"] for row in read_kernel_rows(job["out"]) if row["kernel"] == "fp8")
    assert_same_training(job["out"], trained("gpt-tiny", *sizes))


def test_doctor_shows_timings_and_failures(monkeypatch):
    monkeypatch.setattr(doctor, "_PROBE_MODEL_SIZES", doctor._PROBE_MODEL_SIZES | {"hidden": 96, "vocab_size": 64})
    monkeypatch.setattr(doctor, "_PROBE_LENGTHS", [9, 4])
    monkeypatch.setattr(doctor, "choose_precision", lambda *_: "bf16")
    with emulate_gpu(compute_halved_key_gradient):
        result = doctor._check_kernels()
    assert result["verdict"] == "note"
    assert result["found"].startswith("attention: reference ")
    assert " ms (flash2 failed, cudnn failed)" in result["found"]
