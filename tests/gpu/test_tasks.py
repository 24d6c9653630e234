"""Fine-tuning and inference on a GPU, with its default settings, match the same model on a CPU."""

import pytest

from lexkiln import api
from support.runs import make_pretrain_kwargs
from support.tasks import CONVERGENCE_OVERRIDES, FP32_CPU_OVERRIDES, MIN_SCORE_BY_TASK, write_task_datasets

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def collect_floats(value):
    """Return all floats in a nested JSON value, in order."""
    if isinstance(value, dict):
        return collect_floats(list(value.values()))
    if isinstance(value, list):
        return [number for item in value for number in collect_floats(item)]
    return [value] if isinstance(value, float) else []


@pytest.mark.parametrize("task", MIN_SCORE_BY_TASK)
def test_finetune_converges_and_scores_same_on_cpu(task, run_on_gpu, prepared, tmp_path):
    data = write_task_datasets(tmp_path / "tasks") / task
    metric, min_score = MIN_SCORE_BY_TASK[task]
    pretraining_data = prepared["bpe" if task == "parse" else "wordpiece"]
    api.pretrain(**make_pretrain_kwargs("bert-tiny", pretraining_data, tmp_path / "base"))
    gpu_result = run_on_gpu(
        api.finetune, task, model=tmp_path / "base", data=data, out=tmp_path / "run", set=CONVERGENCE_OVERRIDES
    )
    assert gpu_result["metrics"][metric] >= min_score
    cpu_result = api.evaluate(task, model=tmp_path / "run", data=data)
    assert cpu_result["metrics"][metric] == pytest.approx(gpu_result["metrics"][metric], rel=0.01)


@pytest.mark.parametrize("lora_overrides", [[], ["lora.rank=8"], ["lora.rank=8", "parallel.zero=3"]], ids=" ".join)
def test_sft_matches_cpu(lora_overrides, run_on_gpu, trained, tmp_path):
    options = {
        "model": trained("gpt-tiny", "train.seq_len=96"),
        "data": write_task_datasets(tmp_path / "tasks") / "sft",
    }
    overrides = ["train.steps=10", "train.global_batch=8", "optimizer.lr=0.003", *lora_overrides]
    gpu_result = run_on_gpu(api.finetune, "sft", out=tmp_path / "gpu", set=overrides, **options)
    cpu_result = api.finetune("sft", out=tmp_path / "cpu", set=[*overrides, *FP32_CPU_OVERRIDES], **options)
    assert gpu_result["metrics"]["loss"] == pytest.approx(cpu_result["metrics"]["loss"], rel=0.02)


def test_image_finetuning_converges(run_on_gpu, trained, image_data, tmp_path):
    overrides = ["train.epochs=10", "train.global_batch=8", "optimizer.lr=0.003"]
    result = run_on_gpu(api.finetune, "images", model=trained("mae-tiny"), data=image_data, out=tmp_path, set=overrides)
    assert result["metrics"]["accuracy"] > 0.9


@pytest.fixture(params=[("gpt-tiny", "model.kv_heads=2"), ("gpt2-tiny",)], ids=" ".join)
def language_model(request, trained):
    return trained(*request.param, "train.steps=60", "optimizer.lr=0.01")


def test_greedy_generation_matches_cpu(language_model, run_on_gpu):
    options = {"prompt": "The class of", "set": ["temperature=0", "max_new_tokens=20", "train.precision=fp32"]}
    assert run_on_gpu(api.generate, language_model, **options)["ids"] == api.generate(language_model, **options)["ids"]


def test_seeded_sampling_is_reproducible(language_model, run_on_gpu):
    first_ids, second_ids = (run_on_gpu(api.generate, language_model, set=["seed=1"])["ids"] for _ in range(2))
    assert first_ids == second_ids != []


def test_perplexity_matches_cpu(language_model, run_on_gpu, corpus):
    gpu_result = run_on_gpu(api.evaluate, "perplexity", model=language_model, data=corpus)
    cpu_result = api.evaluate("perplexity", model=language_model, data=corpus)
    assert collect_floats(gpu_result) == pytest.approx(collect_floats(cpu_result), rel=0.01)


@pytest.mark.parametrize("recipe", ["bert-tiny", "vit-tiny"])
def test_predict_matches_cpu(recipe, run_on_gpu, trained, image_directory):
    model_input = "the [MASK] of a class" if recipe == "bert-tiny" else image_directory / "red/0.png"
    gpu_scores = collect_floats(run_on_gpu(api.predict, trained(recipe), model_input))
    assert gpu_scores
    assert gpu_scores == pytest.approx(collect_floats(api.predict(trained(recipe), model_input)), rel=0.03)
