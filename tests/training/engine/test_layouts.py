"""Every parallel layout trains like a single process. These tests run real DeepSpeed ranks over gloo.

Starting ranks is slow, so a test trains all of its cases on one set of ranks, and checks each in a subtest.
"""

import itertools

import numpy as np
import pytest
import torch

from lexkiln.commands.verify_reference import train_reference_model
from lexkiln.pretrain.job import build_job
from support.probes import COMPILE_PROBE_OVERRIDE, assert_compiled_once, inspect_optimizer_per_job
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, assert_same_weights, make_pretrain_kwargs, read_metric_column
from support.sharded import (
    get_reduction_dtypes,
    measure_gathered_weight_fraction,
    measure_local_state_fractions,
    train_and_get_replicated_parameters,
)

pytestmark = pytest.mark.slow

# A model is a recipe followed by overrides.
GPT = ("gpt-tiny", "model.kv_heads=2")
GPT2 = ("gpt2-tiny", "objective.label_smoothing=0.1")
BERT = ("bert-tiny", "objective.whole_words=true")
VIT = ("vit-tiny", "objective.mixup=0.8")
ALBERT = ("albert-tiny", "model.embedding_size=16")
MAIN_MODELS = [GPT, GPT2, BERT, VIT]
MODEL_VARIANTS = [
    ("gpt-tiny", "optimizer.kind=adamw"),
    ("gpt2-tiny", "optimizer.kind=muon"),
    ("modernbert-tiny", "model.window=4"),
    ALBERT,
    ("mae-tiny", "objective.mask_rate=0.6"),
]
ZERO_STAGES = range(4)
OFFLOAD = "parallel.offload=true"


def make_layouts(*overrides, zero_stages=ZERO_STAGES):
    """Return one layout for each of `zero_stages`. A layout is a tuple of overrides."""
    return [(f"parallel.zero={zero_stage}", *overrides) for zero_stage in zero_stages]


@pytest.fixture
def make_jobs(tmp_path, data_for):
    """A function that returns the arguments of `api.pretrain` for each (model, layout) pair in `cases`."""
    return lambda cases: [
        make_pretrain_kwargs(recipe, data_for(recipe), tmp_path / str(index), *overrides, *layout)
        for index, ((recipe, *overrides), layout) in enumerate(cases)
    ]


@pytest.fixture
def assert_layouts_match(make_jobs, trained, subtests):
    """A function that asserts that each model trains in each layout as in one process, and returns the runs."""

    def train_and_compare(world_size, models, layouts):
        cases = list(itertools.product(models, layouts))
        jobs = make_jobs(cases)
        optimizers = run_on_ranks(world_size, inspect_optimizer_per_job, jobs)[0]
        for (model, layout), job, optimizer in zip(cases, jobs, optimizers, strict=True):
            with subtests.test(" ".join([*model, *layout])):
                assert optimizer["is_offloaded"] == (OFFLOAD in layout)
                assert_same_training(job["out"], trained(*model))
        return [job["out"] for job in jobs]

    return train_and_compare


@pytest.mark.parametrize(("recipe", "override"), MAIN_MODELS + MODEL_VARIANTS)
def test_single_process_matches_reference_loop_with_clipping(recipe, override, trained, data_for, tmp_path):
    overrides = make_pretrain_kwargs(recipe, None, None, override)["set"]
    reference_rows = train_reference_model(build_job(recipe, data_for(recipe), tmp_path, None, overrides, 1))
    assert max(row["grad_norm"] for row in reference_rows) > 0.2  # This is optimizer.clip.
    for name in ("loss", "grad_norm"):
        expected = [row[name] for row in reference_rows]
        assert read_metric_column(trained(recipe, override), name) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("tp_size", "dp_size"), [(1, 2), (2, 1), (2, 2)])
def test_mesh_matches_single_process_in_every_zero_stage(tp_size, dp_size, assert_layouts_match):
    assert_layouts_match(tp_size * dp_size, MAIN_MODELS, make_layouts(f"parallel.tensor={tp_size}"))


def test_model_variants_match_single_process(assert_layouts_match):
    assert_layouts_match(4, MODEL_VARIANTS, make_layouts("parallel.tensor=2", zero_stages=(2, 3)))


def test_activation_checkpointing_matches_single_process(assert_layouts_match):
    layouts = make_layouts("parallel.tensor=2", "parallel.activation_checkpointing=true", zero_stages=(0, 3))
    assert_layouts_match(4, [GPT, BERT, VIT, ALBERT], layouts)


def test_offload_matches_single_process(assert_layouts_match):
    layouts = make_layouts("parallel.tensor=2", OFFLOAD, zero_stages=(1, 2, 3))
    assert_layouts_match(4, [GPT, ALBERT], layouts)


def test_dummy_micro_batches_match_single_process(assert_layouts_match):
    assert_layouts_match(4, [GPT2, BERT], [*make_layouts("train.micro_batch=1"), ("parallel.tensor=4",)])


def test_distillation_matches_single_process(assert_layouts_match, trained):
    student = ("distilbert-tiny", "model.layers=1", f"objective.teacher={trained('bert-tiny')}")
    assert_layouts_match(4, [student], make_layouts("parallel.tensor=2", zero_stages=(1, 3)))


def test_compiled_blocks_match_eager_blocks_without_recompiling(assert_layouts_match, subtests):
    layouts = make_layouts("train.compile=true", "parallel.tensor=2", COMPILE_PROBE_OVERRIDE, zero_stages=(0, 3))
    for layout, run_directory in zip(layouts, assert_layouts_match(2, [GPT], layouts), strict=True):
        with subtests.test(layout[0]):
            assert_compiled_once(run_directory)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_to_fp32_in_every_zero_stage(precision, make_jobs, trained, subtests):
    model = ("gpt-tiny", f"train.precision={precision}", "parallel.tensor=2")
    layouts = make_layouts() + make_layouts(OFFLOAD, zero_stages=(1, 2, 3))
    jobs = make_jobs((model, layout) for layout in layouts)
    optimizers = run_on_ranks(4, inspect_optimizer_per_job, jobs)[0]
    for layout, job, optimizer in zip(layouts, jobs, optimizers, strict=True):
        with subtests.test(" ".join(layout)):
            assert optimizer["is_offloaded"] == (OFFLOAD in layout)
            for name, tolerance in [("loss", 2e-3), ("grad_norm", 3e-2)]:
                expected = read_metric_column(trained("gpt-tiny"), name)
                assert read_metric_column(job["out"], name) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("micro_batch", [1, 3, 5])
def test_micro_batch_size_has_no_effect_with_unequal_label_counts(micro_batch, trained):
    assert_same_training(trained("bert-tiny", f"train.micro_batch={micro_batch}"), trained("bert-tiny"))


def test_initial_weights_are_independent_of_layout_and_precision(make_jobs, trained, subtests):
    model = ("gpt2-tiny", "train.steps=1", "optimizer.lr=0")
    layouts = make_layouts("parallel.tensor=2", "train.precision=bf16")
    jobs = make_jobs((model, layout) for layout in layouts)
    run_on_ranks(4, run_pretrain_jobs, jobs)
    for layout, job in zip(layouts, jobs, strict=True):
        with subtests.test(" ".join(layout)):
            assert_same_weights(job["out"], trained(*model))


@pytest.mark.parametrize("recipe", ["gpt-tiny", "bert-tiny"])
def test_replicated_parameters_stay_identical_across_tp_ranks_with_dropout(recipe, data_for, tmp_path):
    overrides = make_pretrain_kwargs(recipe, None, None, "parallel.tensor=2", "model.dropout=0.2")["set"]
    rank0_parameters, rank1_parameters = run_on_ranks(
        2, train_and_get_replicated_parameters, recipe, data_for(recipe), tmp_path, overrides
    )
    assert not np.all(rank0_parameters["stack.blocks.0.mlp_norm.weight"] == 1)
    for name in rank0_parameters:
        assert np.array_equal(rank0_parameters[name], rank1_parameters[name]), name


def test_rank_holds_only_its_shard_of_weights_and_optimizer_state(data_for, tmp_path, subtests):
    layouts = list(itertools.product((1, 2), ZERO_STAGES))
    fractions_by_rank = run_on_ranks(4, measure_local_state_fractions, "gpt-tiny", data_for("gpt"), tmp_path, layouts)
    for rank, fractions in enumerate(fractions_by_rank):
        for (tp_size, zero_stage), (weight_fraction, moment_fraction) in zip(layouts, fractions, strict=True):
            with subtests.test(rank=rank, tp_size=tp_size, zero_stage=zero_stage):
                assert weight_fraction == pytest.approx(1 / 4 if zero_stage == 3 else 1 / tp_size, rel=0.02)
                assert moment_fraction == pytest.approx(1 / 4 if zero_stage else 1 / tp_size, rel=0.02)


def test_zero3_frees_each_block_after_its_forward_pass(data_for, tmp_path):
    assert max(run_on_ranks(2, measure_gathered_weight_fraction, "gpt-tiny", data_for("gpt"), tmp_path)) < 0.2


def test_gradients_are_reduced_in_fp32(make_jobs, subtests):
    layouts = make_layouts("train.precision=bf16") + make_layouts("train.precision=fp16")
    jobs = make_jobs((("gpt2-tiny", "train.steps=1"), layout) for layout in layouts)
    for layout, dtypes in zip(layouts, run_on_ranks(2, get_reduction_dtypes, jobs)[0], strict=True):
        with subtests.test(" ".join(layout)):
            assert dtypes == {torch.float32}
