"""Pre-training on a GPU matches an fp32 run on a CPU: closely in fp32, and within rounding error in half precision."""

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.gpu import pretrain_without_host_sync
from support.probes import (
    COMPILE_PROBE_OVERRIDE,
    assert_compiled_once,
    pretrain_and_inspect_optimizer,
)
from support.runs import (
    assert_same_training,
    make_pretrain_kwargs,
    read_metric_column,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ALIGNED_SIZES = ("model.hidden=64", "model.mlp=96")  # The flash kernel and compiled blocks require aligned sizes.
# A model is a recipe followed by overrides.
GPT = ("gpt-tiny", "model.kv_heads=2")
GPT2 = ("gpt2-tiny", "objective.label_smoothing=0.1")
BERT = ("bert-tiny", "objective.whole_words=true")
MODERNBERT = ("modernbert-tiny", "model.window=4")
ALBERT = ("albert-tiny", "model.embedding_size=16")
VIT = ("vit-tiny", "objective.mixup=0.8")
MAE = ("mae-tiny", "objective.mask_rate=0.6")
MODELS = [GPT, GPT2, BERT, MODERNBERT, ALBERT, VIT, MAE]
OFFLOAD = "parallel.offload=true"
ZERO_LAYOUTS = [
    *((f"parallel.zero={zero_stage}",) for zero_stage in (1, 2, 3)),
    *((f"parallel.zero={zero_stage}", OFFLOAD) for zero_stage in (2, 3)),
    ("parallel.zero=3", "parallel.activation_checkpointing=true"),
]
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03}


@pytest.fixture
def make_job(data_for, tmp_path):
    """A function that returns the arguments of `api.pretrain` for a GPU run in `tmp_path / name`."""

    def make_gpu_job(model, *overrides, name="run", **options):
        recipe, *model_overrides = model
        all_overrides = (*model_overrides, *ALIGNED_SIZES, "train.device=cuda", "train.compile=false", *overrides)
        return make_pretrain_kwargs(recipe, data_for(recipe), tmp_path / name, *all_overrides, **options)

    return make_gpu_job


@pytest.fixture
def pretrain(run_on_gpu, make_job):
    """A function that trains on one GPU, and returns the run directory."""

    def pretrain_on_gpu(model, *overrides, **options):
        job = make_job(model, *overrides, **options)
        run_on_gpu(api.pretrain, **job)
        return job["out"]

    return pretrain_on_gpu


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_model_family_matches_cpu(model, precision, pretrain, trained):
    run = pretrain(model, f"train.precision={precision}")
    assert_same_training(run, trained(*model, *ALIGNED_SIZES), TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("layout", ZERO_LAYOUTS, ids=" ".join)
@pytest.mark.parametrize("model", [GPT, BERT], ids=" ".join)  # GPT trains with Muon, and BERT with AdamW.
def test_zero_layout_matches_cpu_with_state_on_expected_device(model, layout, precision, make_job, run_on_gpu, trained):
    job = make_job(model, f"train.precision={precision}", *layout)
    optimizer = run_on_gpu(pretrain_and_inspect_optimizer, **job)
    assert optimizer["device_types"] == {"cpu" if OFFLOAD in layout else "cuda"}
    assert_same_training(job["out"], trained(*model, *ALIGNED_SIZES), TOLERANCES[precision])


@pytest.mark.parametrize(("model", "zero_stage"), [(GPT, 0), (GPT, 3), (GPT2, 1), (BERT, 0), (MODERNBERT, 1), (VIT, 0)])
def test_compiled_blocks_match_cpu_without_recompiling(model, zero_stage, pretrain, trained):
    overrides = ("train.precision=bf16", "train.compile=true", f"parallel.zero={zero_stage}")
    run = pretrain(model, *overrides, COMPILE_PROBE_OVERRIDE)
    assert_same_training(run, trained(*model, *ALIGNED_SIZES), TOLERANCES["bf16"])
    assert_compiled_once(run, has_variable_lengths=model not in (GPT2, VIT))


@pytest.mark.parametrize("zero_stage", range(4))
def test_fp16_with_loss_scaling_converges(zero_stage, pretrain, trained):
    schedule = ("train.steps=40", "optimizer.lr=0.003")
    losses = read_metric_column(pretrain(GPT, "train.precision=fp16", f"parallel.zero={zero_stage}", *schedule), "loss")
    expected_losses = read_metric_column(trained(*GPT, *ALIGNED_SIZES, *schedule), "loss")
    assert losses[0] == pytest.approx(expected_losses[0], abs=0.01)
    assert losses[-1] == pytest.approx(expected_losses[-1], abs=(expected_losses[0] - expected_losses[-1]) / 4)


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_resume_reproduces_dropout_masks(zero_stage, pretrain):
    dropout_overrides = ("model.dropout=0.3", "model.attention_dropout=0.3")
    overrides = ("train.precision=bf16", f"parallel.zero={zero_stage}", *dropout_overrides)
    pretrain(BERT, *overrides, stop_at=3)
    assert_same_training(pretrain(BERT, *overrides), pretrain(BERT, *overrides, name="uninterrupted"), 1e-3)


def test_cpu_run_resumes_on_gpu(pretrain, trained, data_for, tmp_path):
    recipe, override = GPT
    api.pretrain(
        **make_pretrain_kwargs(recipe, data_for(recipe), tmp_path / "run", override, *ALIGNED_SIZES, stop_at=3)
    )
    assert_same_training(pretrain(GPT, "parallel.zero=2"), trained(*GPT, *ALIGNED_SIZES), TOLERANCES["fp32"])


@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_train_step_has_no_host_synchronization(model, make_job, run_on_gpu):
    job = make_job(model, "train.precision=bf16")
    run_on_gpu(pretrain_without_host_sync, **job)
    assert len(read_metric_column(job["out"], "loss")) == 6


def test_verify_passes_on_gpu(run_on_gpu):
    result = run_on_gpu(api.verify, "gpt-tiny", set=["train.compile=false"])
    assert (result["layout"]["device"], result["passed"]) == ("cuda", True)


def test_pretrain_rejects_cpu_after_gpu_run_in_same_process(pretrain):
    pretrain(GPT)
    with pytest.raises(UserError, match="DeepSpeed is set to cuda"):
        pretrain(GPT, "train.device=cpu", name="second")
