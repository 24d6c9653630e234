"""Builds and validates the model and the task that `custom.model` and `custom.task` name."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import get_parameter_spec
from lexkiln.errors import UserError
from lexkiln.models.custom import CustomModel
from lexkiln.pretrain.config import CUSTOM_MODEL_KEYS, BertRecipe, PretrainingRecipe, VitRecipe
from lexkiln.training.extensions import CustomFactory
from lexkiln.training.task import Batch, Task

_IGNORE_INDEX = -100  # The default `ignore_index` of F.cross_entropy. The built-in losses have none.


def build_custom_model(recipe: PretrainingRecipe, tp_group: ParallelGroup, dtype: torch.dtype) -> CustomModel:
    """Construct the user's module, passing whichever of the data's sizes and `tp_group` its constructor declares."""
    if isinstance(recipe, VitRecipe):
        output_size = len(recipe.model.labels)
        sizes = {"image_size": recipe.model.image_size, "channels": recipe.model.channels, "class_count": output_size}
    else:
        output_size = recipe.model.vocab_size
        sizes = {"vocab_size": output_size, "seq_len": recipe.train.seq_len}
    factory = CustomFactory(recipe.custom, "model")
    create_module = functools.partial(factory.create, tp_group=tp_group, **sizes)
    return CustomModel(create_module, factory.description, recipe.train.seed, output_size, tp_group, dtype)


def validate_custom_model_settings(recipe: PretrainingRecipe, user_keys: Collection[str], has_init: bool) -> None:
    """Raise UserError for any setting that cannot apply to `custom.model`, so that none is silently ignored."""
    if has_init:
        raise UserError("--init loads a GPT, a BERT or a ViT, and cannot be used with custom.model")
    for key in sorted(user_keys):
        if key.startswith("model.") and key not in CUSTOM_MODEL_KEYS:
            raise UserError(f"{key} does not apply to custom.model; pass its sizes as custom.model_args.NAME=VALUE")
    if recipe.parallel.activation_checkpointing or recipe.train.compile is True:
        raise UserError(
            "parallel.activation_checkpointing and train.compile apply to lexkiln's own models; "
            "call torch.utils.checkpoint or torch.compile inside custom.model instead"
        )
    if not recipe.custom.task and (isinstance(recipe, BertRecipe) or recipe.model.family == "vit_mae"):
        raise UserError(
            f"the objective of model.family={recipe.model.family} needs lexkiln's own model; "
            "give custom.model a custom.task, or use a gpt-* or vit-* recipe"
        )


def validate_custom_model(recipe: PretrainingRecipe) -> None:
    """Construct the module once, as the first tensor-parallel rank would, and check that it can be trained."""
    tp_size = recipe.parallel.tensor
    model = build_custom_model(recipe, ParallelGroup(size=tp_size), torch.float32)
    if tp_size == 1:
        return
    if all(get_parameter_spec(parameter).shard_dim is None for parameter in model.parameters()):
        raise UserError(
            f"parallel.tensor={tp_size} needs custom.model={recipe.custom.model} to use the tensor-parallel layers "
            "of lexkiln.extend"
        )
    if not isinstance(recipe, VitRecipe) and recipe.train.seq_len % tp_size:
        raise UserError(f"parallel.tensor={tp_size} does not divide train.seq_len={recipe.train.seq_len}")


def add_id_range_checks(task: Task, recipe: PretrainingRecipe) -> None:
    """Make the custom `task` raise UserError for a batch whose `input_ids` or `labels` the built-in model lacks.

    The model itself cannot check them without waiting for the device, and a vocabulary-parallel layer takes such an id
    for another rank's. A custom model defines its own ids, so its batches are not checked.
    """
    if recipe.has_custom_model:
        return
    if isinstance(recipe, VitRecipe):
        id_count = len(recipe.model.labels)
        limit_description = f"the data has {id_count} classes"
    else:
        id_count = recipe.model.vocab_size
        limit_description = f"model.vocab_size={id_count}"
    # A task's own loss may skip labels, as F.cross_entropy does.
    has_custom_loss = type(task).compute_loss_sums is not Task.compute_loss_sums
    for method_name in ("build_train_batch", "build_validation_batch"):
        build_batch = getattr(task, method_name)
        if isinstance(build_batch, _CheckedBatchBuilder):  # The user has passed this instance to an earlier run.
            build_batch = build_batch.build_batch
        vars(task)[method_name] = _CheckedBatchBuilder(
            build_batch, type(task).__name__, id_count, limit_description, has_custom_loss
        )


@dataclass(frozen=True)
class _CheckedBatchBuilder:
    """Calls `build_batch`, and requires that the ids of its batch are in `range(id_count)`."""

    build_batch: Callable[[np.ndarray], Batch]
    task_name: str
    id_count: int
    limit_description: str
    allows_ignore_index: bool

    def __call__(self, indices: np.ndarray) -> Batch:
        batch = self.build_batch(indices)
        for name in ("input_ids", "labels"):
            ids = batch.inputs.get(name)
            if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
                self._check_ids(name, ids.long())
        return batch

    def _check_ids(self, name: str, ids: torch.Tensor) -> None:
        is_invalid = (ids < 0) | (ids >= self.id_count)
        if name == "labels" and self.allows_ignore_index:
            is_invalid &= ids != _IGNORE_INDEX
        if is_invalid.any():
            raise UserError(
                f"the {name} of {self.task_name} contain {int(ids[is_invalid][0])}, but {self.limit_description}; "
                f"expected ids from 0 to {self.id_count - 1}"
            )
