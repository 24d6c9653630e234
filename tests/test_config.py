"""Building configs from YAML files and overrides."""

import pytest

from lexkiln.config import build_config, read_yaml
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.errors import UserError
from lexkiln.pretrain.config import GptRecipe

CLEAN_RECIPE = "model:\n  hidden: 64\noptimizer:\n  lr: 3e-4\ntrain:\n  precision: bf16\n"


@pytest.fixture
def build_recipe(tmp_path):
    def build_recipe(text, *overrides):
        (tmp_path / "recipe.yaml").write_bytes(text.encode())
        return build_config(GptRecipe, overrides, read_yaml(tmp_path / "recipe.yaml"))

    return build_recipe


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_RECIPE.replace("\n", "\r\n"),
        f"# title\n\n{CLEAN_RECIPE}\nparallel:\n  # zero: 3\n",
        "model.hidden: 64\noptimizer.lr: 0.0003\ntrain.precision: bf16",
        CLEAN_RECIPE.replace("bf16", "BF16").replace("model", "Model"),
    ],
)
def test_recipe_formatting_variants_build_same_config(text, build_recipe):
    assert build_recipe(text) == build_recipe(CLEAN_RECIPE)
    assert build_recipe(text).optimizer.lr == 3e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_RECIPE + "model:\n  layers: 2\n", "duplicate key model"),
        (CLEAN_RECIPE + "model.hidden: 32\n", "model.hidden is given twice"),
        ("model:\n\thidden: 64\n", "not valid YAML"),
        ("- a\n", "not a list"),
        ("optimizer:\n  lr: .nan\n", "finite"),
        ("train:\n  steps: yes\n", "train.steps=True"),
        ("parallel:\n  zero: yes\n", "parallel.zero=True"),
    ],
)
def test_invalid_recipe_error_names_cause(text, message, build_recipe):
    with pytest.raises(UserError, match=message):
        build_recipe(text)


def test_model_sizes_are_derived_from_hidden_size_and_heads(build_recipe):
    model = build_recipe(CLEAN_RECIPE, "model.hidden=768", "model.heads=12").model
    assert (model.head_size, model.kv_heads, model.mlp) == (64, 12, 2048)
    assert build_recipe(CLEAN_RECIPE, "model.family=gpt2").model.mlp == 256


def test_explicit_model_size_replaces_derived_size(build_recipe):
    assert build_recipe(CLEAN_RECIPE, "model.mlp=100").model.mlp == 100


@pytest.mark.parametrize("text", ["10000", "10_000", "1e4", " 10000"])
def test_integer_override_accepts_common_notations(text, build_recipe):
    assert build_recipe(CLEAN_RECIPE, f"train.steps={text}").train.steps == 10_000


@pytest.mark.parametrize("text", ["no", "${oc.env:HOME}", "Body", "[1]", "[title]"])
def test_string_override_is_not_interpreted(text):
    assert build_config(CorpusReadConfig, [f"text_key={text}"]).text_key == text


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train_batch_size", "train.global_batch"),
        ("train_micro_batch_size_per_gpu", "train.micro_batch"),
        ("zero_optimization.stage", "parallel.zero"),
        ("bf16.enabled", "train.precision"),
        ("optimizer.params.lr", "optimizer.lr"),
        ("tensor-model-parallel-size", "parallel.tensor"),
        ("model.num_hidden_layers", "model.layers"),
        ("train.learning_rate", "optimizer.lr"),
        ("max_grad_norm", "optimizer.clip"),
    ],
)
def test_unknown_key_error_suggests_equivalent_key(key, expected):
    with pytest.raises(UserError, match=f"did you mean '{expected}'"):
        build_config(GptRecipe, [f"{key}=1"])


def test_unknown_key_error_lists_at_most_ten_keys():
    with pytest.raises(UserError, match="the closest keys are") as error:
        build_config(GptRecipe, ["xyzzy=1"])
    assert len(str(error.value).split(", ")) == 10


def test_read_yaml_rejects_alias_bomb(build_recipe):
    levels = [f"l{level + 1}: &l{level + 1} [{', '.join([f'*l{level}'] * 10)}]" for level in range(12)]
    with pytest.raises(UserError, match="after alias expansion"):
        build_recipe("\n".join(["l0: &l0 [a]", *levels]))


def test_read_yaml_keeps_dates_and_placeholders_as_text(build_recipe):
    wandb = build_recipe("wandb:\n  project: ${price\n  name: 2027-01-08\n").wandb
    assert (wandb.project, wandb.name) == ("${price", "2027-01-08")
