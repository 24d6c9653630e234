"""Selects and constructs the model class for a `ModelConfig`."""

from collections.abc import Callable

import torch

from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterSpec, get_named_parameters, get_parameter_spec
from lexkiln.models.base import TransformerModel
from lexkiln.models.bert import BertForPreTraining
from lexkiln.models.config import ModelConfig
from lexkiln.models.gpt import GptForCausalLM
from lexkiln.models.task_heads import BertWithTaskHead, GptWithTaskHead
from lexkiln.models.vit import VitForImageClassification, VitMaeForPreTraining

_ModelFactory = Callable[..., TransformerModel]
# Both tables are keyed by `ModelFamily.model_class`.
_PRETRAINING_MODELS: dict[str, _ModelFactory] = {
    "gpt": GptForCausalLM,
    "bert": BertForPreTraining,
    "vit": VitForImageClassification,
}
_TASK_HEAD_MODELS: dict[str, _ModelFactory] = {"gpt": GptWithTaskHead, "bert": BertWithTaskHead}


def build_meta_model(
    config: ModelConfig, tp_group: ParallelGroup = SINGLE_RANK_GROUP, dtype: torch.dtype = torch.float32
) -> TransformerModel:
    """Return this rank's shard of the model for `config`, which will compute in `dtype`.

    The parameters are on the meta device, so even a 175B model takes no memory until `materialize_parameters`.
    """
    return _get_model_factory(config)(config, tp_group, dtype)


def _get_model_factory(config: ModelConfig) -> _ModelFactory:
    if config.family == "vit_mae":
        return VitMaeForPreTraining
    factories = _TASK_HEAD_MODELS if config.has_task_head else _PRETRAINING_MODELS
    return factories[config.architecture.model_class]


def get_parameter_specs(config: ModelConfig) -> dict[str, ParameterSpec]:
    """Return the spec of each parameter of the model for `config`, by its name in checkpoints."""
    parameters = get_named_parameters(build_meta_model(config))
    return {name: get_parameter_spec(parameter) for name, parameter in parameters.items()}
