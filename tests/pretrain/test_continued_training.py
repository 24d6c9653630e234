"""`--init` is safe unless the user sets the learning rate, and does not replay its parent's batches."""

import pytest
import transformers

from lexkiln import api
from lexkiln.pretrain.tasks.causal_lm import CausalLMTask
from lexkiln.training.run_directory import RunDirectory
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, make_pretrain_kwargs

pytestmark = pytest.mark.slow


@pytest.fixture
def record_batches(monkeypatch):
    """Return a function that pre-trains, and returns the labels of every training micro-batch."""
    build_batch = CausalLMTask.build_train_batch
    batches = []

    def build_and_record(task, sample_indices):
        batch = build_batch(task, sample_indices)
        batches.append(tuple(batch.inputs["labels"].tolist()))
        return batch

    def run_pretrain(**arguments):
        batches.clear()
        api.pretrain(**arguments)
        return list(batches)

    monkeypatch.setattr(CausalLMTask, "build_train_batch", build_and_record)
    return run_pretrain


def test_init_continues_parent_data_order(record_batches, data_for, tmp_path):
    data = data_for("gpt")
    expected = record_batches(**make_pretrain_kwargs("gpt-tiny", data, tmp_path / "uninterrupted"))
    batches = record_batches(**make_pretrain_kwargs("gpt-tiny", data, tmp_path / "parent"), stop_at=2)
    batches += record_batches(
        **make_pretrain_kwargs("gpt-tiny", data, tmp_path / "child"), init=tmp_path / "parent", stop_at=2
    )
    batches += record_batches(
        **make_pretrain_kwargs("gpt-tiny", data, tmp_path / "grandchild"), init=tmp_path / "child", stop_at=2
    )
    assert batches == expected


def test_init_from_export_uses_new_batches(record_batches, data_for, tmp_path):
    parent_batches = record_batches(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "parent"))
    api.export(tmp_path / "parent", out=tmp_path / "export")
    batches = record_batches(
        **make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "child"), init=tmp_path / "export"
    )
    assert len(batches) == len(parent_batches)
    assert set(batches).isdisjoint(parent_batches)


def test_init_reports_parent_val_loss_before_first_step(trained, data_for, tmp_path):
    result = api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path), init=trained("gpt-tiny"))
    assert result["initial_val_loss"] == pytest.approx(
        RunDirectory(trained("gpt-tiny")).metrics.summarize()["val_loss"]
    )
    assert result["val_loss"] < result["initial_val_loss"]


def test_init_trains_identically_on_several_ranks(trained, data_for, tmp_path):
    export = tmp_path / "export"
    api.export(trained("gpt-tiny"), out=export)
    data = data_for("gpt")
    single_kwargs = make_pretrain_kwargs("gpt-tiny", data, tmp_path / "single", "parallel.zero=0", init=export)
    sharded_kwargs = make_pretrain_kwargs("gpt-tiny", data, tmp_path / "sharded", "parallel.zero=3", init=export)
    expected = api.pretrain(**single_kwargs)
    run_on_ranks(2, run_pretrain_jobs, [sharded_kwargs | {"stop_at": 3}, sharded_kwargs])
    assert_same_training(sharded_kwargs["out"], single_kwargs["out"])
    summary = RunDirectory(sharded_kwargs["out"]).metrics.summarize()
    assert summary["initial_val_loss"] == pytest.approx(expected["initial_val_loss"], rel=1e-5)


@pytest.fixture(scope="module")
def starting_models(trained, tmp_path_factory):
    """A run, its export, and that export with the embedding scale of a model from another library, by name."""
    directory = tmp_path_factory.mktemp("starting_models")
    api.export(trained("gpt-tiny"), out=directory / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory / "export")
    model.get_input_embeddings().weight.data *= 0.02
    model.save_pretrained(directory / "imported")
    transformers.AutoTokenizer.from_pretrained(directory / "export").save_pretrained(directory / "imported")
    return {"run": trained("gpt-tiny"), "export": directory / "export", "imported": directory / "imported"}


@pytest.fixture
def resolve_learning_rates(data_for, tmp_path):
    """Return a function that trains one step from `init`, and returns its optimizer.lr and embedding_lr_scale."""

    def resolve_rates(recipe, init, *overrides):
        run = tmp_path / "run"
        api.pretrain(**make_pretrain_kwargs(recipe, data_for("gpt"), run, *overrides), init=init, stop_at=1)
        settings = RunDirectory(run).read_settings("optimizer.")
        return settings["optimizer.lr"], settings["optimizer.embedding_lr_scale"]

    return resolve_rates


@pytest.mark.parametrize(
    ("source_name", "expected_rates"), [("run", (0.007 / 4, 30)), ("export", (0.001, 30)), ("imported", (0.001, 1))]
)
def test_init_chooses_safe_learning_rates(resolve_learning_rates, starting_models, source_name, expected_rates):
    assert resolve_learning_rates("gpt-tiny", starting_models[source_name]) == expected_rates


def test_init_keeps_learning_rate_from_override(resolve_learning_rates, starting_models):
    assert resolve_learning_rates("gpt-tiny", starting_models["imported"], "optimizer.lr=0.05") == (0.05, 1)


def test_init_keeps_learning_rate_from_user_recipe(resolve_learning_rates, starting_models, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("optimizer:\n  lr: 0.02\n")
    assert resolve_learning_rates(str(recipe), starting_models["imported"]) == (0.02, 1)
