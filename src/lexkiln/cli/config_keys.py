"""Lists the config keys that each command takes.

A command whose keys depend on its task, its model or its input has several variants. Each function imports only the
config classes of its own command, and none imports torch except `list_baseline_predict_variants`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from lexkiln.config import Config, get_builtin_config_directory, iter_config_fields, read_yaml

DERIVED = object()  # The default of a key whose value is computed from the model, the data or other keys.


@dataclass(frozen=True)
class ConfigVariant:
    """The keys of one variant of a command. `defaults` replace the fields' own defaults."""

    name: str
    fields: Mapping[str, FieldInfo]
    defaults: Mapping[str, Any] = field(default_factory=dict)


def _build_variant(name: str, config_class: type[Config], defaults: Mapping[str, Any] | None = None) -> ConfigVariant:
    fields = dict(iter_config_fields(config_class))
    fields.pop("baseline", None)  # The command's first argument sets it.
    derived_defaults = {"train.steps": DERIVED} if "train.epochs" in fields and fields["train.epochs"].default else {}
    return ConfigVariant(name, fields, derived_defaults | dict(defaults or {}))


def _list_tokenizer_variants() -> list[ConfigVariant]:
    from lexkiln.data_prep.tokenizer_training import TokenizerTrainingConfig

    return [_build_variant("tokenizer", TokenizerTrainingConfig)]


def _list_prepare_variants() -> list[ConfigVariant]:
    from lexkiln.data_prep.config import TextPrepareConfig
    from lexkiln.data_prep.image_pipeline import ImagePrepareConfig

    return [_build_variant("text", TextPrepareConfig), _build_variant("images", ImagePrepareConfig)]


def _list_pretrain_variants() -> list[ConfigVariant]:
    from lexkiln.pretrain.config import BertRecipe, GptRecipe, VitRecipe

    return [_build_variant("gpt", GptRecipe), _build_variant("bert", BertRecipe), _build_variant("vit", VitRecipe)]


def _list_finetune_variants() -> list[ConfigVariant]:
    from lexkiln.commands.finetune import GlueSuiteConfig
    from lexkiln.commands.finetune_images import IMAGE_RECIPE_PATH, RAW_IMAGE_DEFAULTS, ImageFinetuningConfig
    from lexkiln.data_prep.image_pipeline import ImagePrepareConfig
    from lexkiln.finetune.config import BertFinetuningConfig
    from lexkiln.models.config import ModelConfig

    def build_task_variant(name: str, recipe: Mapping[str, Any], *config_classes: type[Config]) -> ConfigVariant:
        fields = {
            key: config_field
            for config_class in config_classes
            for key, config_field in iter_config_fields(config_class)
            # --model determines the architecture.
            if not key.startswith("model.") or key.removeprefix("model.") in ModelConfig.TRAINING_KEYS
        }
        fields.pop("stages", None)
        return ConfigVariant(name, fields, {**recipe, "train.steps": DERIVED, "optimizer.lr": DERIVED})

    def read_text_recipe(name: str) -> dict[str, Any]:
        return read_yaml(get_builtin_config_directory("finetune") / f"{name}.yaml") | {"train.seq_len": DERIVED}

    image_recipe = read_yaml(IMAGE_RECIPE_PATH) | RAW_IMAGE_DEFAULTS | {"train.val_examples": DERIVED}
    parse_recipe = read_text_recipe("parse") | {"optimizer.head_lr_scale": DERIVED}
    return [
        build_task_variant("classify", read_text_recipe("classify"), BertFinetuningConfig),
        build_task_variant("glue", read_text_recipe("classify"), BertFinetuningConfig, GlueSuiteConfig),
        build_task_variant("squad", read_text_recipe("squad"), BertFinetuningConfig),
        build_task_variant("ner", read_text_recipe("tagging"), BertFinetuningConfig),
        build_task_variant("parse", parse_recipe, BertFinetuningConfig),
        build_task_variant("sft", read_text_recipe("sft"), BertFinetuningConfig),
        build_task_variant("images", image_recipe, ImageFinetuningConfig, ImagePrepareConfig),
    ]


def _list_export_variants() -> list[ConfigVariant]:
    from lexkiln.commands.export import ExportConfig

    return [_build_variant("export", ExportConfig)]


def _list_generate_variants() -> list[ConfigVariant]:
    from lexkiln.commands.generate import GenerateConfig

    return [_build_variant("generate", GenerateConfig)]


def _list_predict_variants() -> list[ConfigVariant]:
    from lexkiln.commands.predict import PredictConfig

    return [_build_variant("predict", PredictConfig)]


def _list_evaluate_variants() -> list[ConfigVariant]:
    from lexkiln.commands.evaluate import ImageEvaluationConfig
    from lexkiln.commands.evaluate_few_shot import MultipleChoiceEvaluationConfig, StandardTaskEvaluationConfig
    from lexkiln.finetune.config import TaskEvaluationConfig
    from lexkiln.inference.perplexity import PerplexityConfig

    return [
        _build_variant("text tasks", TaskEvaluationConfig),
        _build_variant("images", ImageEvaluationConfig),
        _build_variant("perplexity", PerplexityConfig),
        _build_variant("few-shot tasks", StandardTaskEvaluationConfig),
        _build_variant("multiple-choice", MultipleChoiceEvaluationConfig),
    ]


def _list_baseline_variants() -> list[ConfigVariant]:
    from lexkiln.baselines.registry import BASELINES, build_baseline_config

    recipe_directory = get_builtin_config_directory("baselines")
    return [
        _build_variant(name, type(build_baseline_config(name, [])), read_yaml(recipe_directory / f"{name}.yaml"))
        for name in BASELINES
    ]


def list_baseline_predict_variants() -> list[ConfigVariant]:
    """Return the keys that `predict` takes for the run of each baseline."""
    from lexkiln.baselines.registry import BASELINES
    from lexkiln.commands.predict import get_baseline_predict_config_class

    return [_build_variant(name, get_baseline_predict_config_class(name)) for name in BASELINES]


def _list_cluster_variants() -> list[ConfigVariant]:
    from lexkiln.launch.slurm.cluster_config import ClusterConfig

    return [ConfigVariant("cluster", dict(iter_config_fields(ClusterConfig, "cluster.")))]


_VARIANT_LISTERS: dict[str, Callable[[], list[ConfigVariant]]] = {
    "quickstart": lambda: _list_pretrain_variants()[:1],
    "tokenizer": _list_tokenizer_variants,
    "prepare": _list_prepare_variants,
    "pretrain": _list_pretrain_variants,
    "finetune": _list_finetune_variants,
    "export": _list_export_variants,
    "generate": _list_generate_variants,
    "predict": _list_predict_variants,
    "evaluate": _list_evaluate_variants,
    "baseline": _list_baseline_variants,
    "plan": _list_pretrain_variants,
    "verify": _list_pretrain_variants,
    "doctor": _list_cluster_variants,
    "submit": _list_cluster_variants,
}


def list_config_variants(command: str) -> list[ConfigVariant]:
    """Return the variants of `command`, or an empty list if it has no config keys."""
    return _VARIANT_LISTERS[command]() if command in _VARIANT_LISTERS else []
