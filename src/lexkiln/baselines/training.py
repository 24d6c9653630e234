"""Trains a neural baseline with the shared trainer, saves and scores its model, and restores it for inference."""

import functools
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from lexkiln.baselines.artifacts import NamedArrays, save_baseline_model
from lexkiln.baselines.config import NeuralBaselineConfig, NeuralPredictConfig
from lexkiln.config import FrozenModel
from lexkiln.data.labeled.overlap import Overlap, add_overlap
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, ParallelGroup
from lexkiln.distributed.parameter_spec import (
    ALL_ROWS,
    ParameterSpec,
    create_weight_initializer,
    get_named_parameters,
    get_parameter_spec,
    materialize_parameters,
)
from lexkiln.models.base import TrainableModule
from lexkiln.training.checkpoint.reader import find_latest_valid_checkpoint
from lexkiln.training.data_loader import move_to_device
from lexkiln.training.device import setup_inference_device
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.session import open_training_session
from lexkiln.training.task import Task
from lexkiln.training.trainer import train_model


class BaselineModel(TrainableModule):
    """A neural baseline. Its `metadata` holds all that it needs besides weights: sizes, vocabularies and classes."""

    def __init__(self, metadata: Any, name: str, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(name, tp_group, dtype)
        self.metadata = metadata

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def move_inputs_to_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return move_to_device(inputs, self.device)


@dataclass(frozen=True)
class BaselineJob[BaselineT: BaselineModel]:
    """The validated inputs of a neural baseline's training run."""

    config: NeuralBaselineConfig
    splits: Mapping[str, Sized]
    fingerprint: str  # of the data
    model_class: Callable[[Any, ParallelGroup, torch.dtype], BaselineT]  # called with `metadata`
    metadata: FrozenModel
    task: Task
    score_fn: Callable[[BaselineT], dict[str, Any]]  # computes the run's result from the trained model
    # Weights from another run that are not trained, but are saved with this model so that it is self-contained.
    frozen_weights: NamedArrays = field(default_factory=dict)
    overlap: Overlap = field(default_factory=dict)  # between the splits; it is reported with the result

    @functools.cached_property
    def input_fingerprints(self) -> dict[str, str | None]:
        """The fingerprints that must not change on resume, by option.

        The frozen weights are hashed because the contents of the path that a setting names may change.
        """
        digest = xxhash.xxh3_64()
        for _, array in sorted(self.frozen_weights.items()):
            digest.update(array.tobytes())
        return {"data": self.fingerprint, "set": digest.hexdigest()}

    def train(self, run: RunDirectory, environment: DistributedEnvironment, stop_at: int | None) -> None:
        """Train or resume `run`, up to the step `stop_at` if given. If it finishes, rank 0 saves and scores the model.

        The saved model is always the last checkpoint, so the scores are not biased by model selection.
        """
        with open_training_session(self.config, run, self.input_fingerprints, None, environment) as session:
            if run.has_result():  # The stored model is complete, even if its checkpoints have been deleted.
                return
            provenance = {"data": [{"name": name, "examples": len(split)} for name, split in self.splits.items()]}
            is_finished = train_model(
                self.task,
                functools.partial(self.model_class, self.metadata),
                create_weight_initializer(session.config.train.seed),
                session,
                provenance,
                stop_at,
            )
            if not is_finished or environment.rank != 0:
                return
            weights = self._read_final_weights(run)
            save_baseline_model(run, self.metadata.model_dump(mode="json"), weights | self.frozen_weights)
            with torch.no_grad():
                model = restore_baseline_model(self.model_class, self.metadata, weights, session.mesh.device)
                session.write_result(add_overlap(self.score_fn(model), self.overlap))

    def _read_final_weights(self, run: RunDirectory) -> NamedArrays:
        """Return the unsharded parameters in the latest checkpoint of `run`, by name."""
        checkpoint = find_latest_valid_checkpoint(run.checkpoints)
        assert checkpoint is not None
        meta_model = self.model_class(self.metadata, SINGLE_RANK_GROUP, torch.float32)
        specs = {name: get_parameter_spec(parameter) for name, parameter in get_named_parameters(meta_model).items()}
        return {
            name: checkpoint.read_parameter(name, spec, spec.get_shard_range(SINGLE_RANK_GROUP)).numpy()
            for name, spec in specs.items()
        }


def restore_baseline_model[BaselineT: BaselineModel](
    model_class: Callable[[Any, ParallelGroup, torch.dtype], BaselineT],
    metadata: FrozenModel,
    weights: NamedArrays,
    device: torch.device,
) -> BaselineT:
    """Return an unsharded fp32 model with `weights` on `device`, in evaluation mode and without gradients."""

    def load_weights(name: str, spec: ParameterSpec, shard_range: range, rows: slice = ALL_ROWS) -> Tensor:
        return torch.from_numpy(weights[name][rows])

    model = model_class(metadata, SINGLE_RANK_GROUP, torch.float32)
    materialize_parameters(model, load_weights, SINGLE_RANK_GROUP, device)
    return model.eval().requires_grad_(False)


def init_prediction_device(config: NeuralPredictConfig) -> torch.device:
    """Set up and return the device that `train.device` selects."""
    return setup_inference_device(config.train.device)
