"""Opens the MODEL argument of a command: a run, one of its checkpoints, an export, or a Hugging Face Hub name."""

import copy
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from lexkiln import storage
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import Mesh, ParallelGroup
from lexkiln.distributed.parameter_spec import WeightLoader, materialize_parameters
from lexkiln.errors import UserError
from lexkiln.models.base import TransformerModel
from lexkiln.models.config import ModelConfig, TextModelConfig
from lexkiln.models.hf.load import HfModelReader, read_hf_model_config
from lexkiln.models.registry import build_meta_model, get_parameter_specs
from lexkiln.training.checkpoint.reader import CheckpointReader, find_latest_valid_checkpoint
from lexkiln.training.checkpoint.vocabulary_growth import create_growing_weight_loader
from lexkiln.training.lora.merged_checkpoint import MergedCheckpoint, merge_adapters
from lexkiln.training.run_directory import RunDirectory, locate_checkpoint

_CHECKSUM_SUFFIXES = (".safetensors", ".json", ".txt", ".model")  # Weights, config files and tokenizer files.
_MODEL_CLASS_NAMES = {"gpt": "a GPT", "bert": "a BERT", "vit": "a ViT"}
_BLOCK_PREFIX_PATTERN = re.compile(r"stack\.blocks\.(\d+)")


class PretrainedModelSource:
    """A lazy handle to the stored model at `source`.

    The constructor reads the config and the parameter names. `weight_loader` reads a shard of a parameter on demand,
    so no rank has to hold the entire model. `step` is the checkpoint's step for a run, and None otherwise.
    """

    def __init__(self, source: str | Path) -> None:
        self.source = source
        self.step: int | None = None
        self._checkpoint: CheckpointReader | MergedCheckpoint | None = None
        reader: CheckpointReader | MergedCheckpoint | HfModelReader
        run, step = locate_checkpoint(source)
        if run.exists:
            self.source = source if step is None else run.directory
            self.config = run.read_model_config()
            reader = self._checkpoint = open_checkpoint(run, step)
            self.step = reader.trainer_state.step
            self._directory = run.directory
        else:
            reader = HfModelReader(source)
            self.config = reader.config
            self._directory = reader.directory
        self.weight_loader: WeightLoader = reader.read_parameter
        self.parameter_names = reader.parameter_names

    @property
    def name(self) -> str:
        return get_model_name(self.source)

    @cached_property
    def checksum(self) -> str:
        """An identifier of the model's content. For an export it reads every file, so use it only on rank 0."""
        if self._checkpoint:
            return self._checkpoint.checksum
        if self.revision:
            return self.revision
        paths = [path for path in storage.list_directory(self._directory) if path.suffix in _CHECKSUM_SUFFIXES]
        return storage.compute_fingerprint(
            {path.name: storage.compute_file_checksum(path) for path in paths if path.is_file()}
        )

    @property
    def revision(self) -> str | None:
        """The commit hash of a Hub model, which is the name of its snapshot directory. None for a local model."""
        return None if Path(self.source).expanduser().exists() else self._directory.name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.source)
        if isinstance(self.config, TextModelConfig) and tokenizer.vocab_size > self.config.vocab_size:
            raise UserError(
                f"{self.source}: its tokenizer has {tokenizer.vocab_size} ids, but its model has "
                f"vocab_size={self.config.vocab_size}; save the model with the tokenizer that it was trained with"
            )
        return tokenizer

    @cached_property
    def task_metadata(self) -> dict[str, Any]:
        """The task settings of a model that lexkiln fine-tuned, such as its input format. Empty for other models."""
        path = self._directory / storage.TASK_FILE
        return storage.read_versioned(path, "task") if path.exists() else {}

    def copy_with_labels(self, raw_labels: str) -> PretrainedModelSource:
        """Return a copy whose classes have the comma-separated names in `raw_labels`."""
        labels = tuple(label.strip() for label in raw_labels.split(","))
        distinct_count = len({label.lower() for label in labels})
        if not len(labels) == distinct_count == len(self.config.labels):
            raise UserError(
                f"task.model_labels={raw_labels} should give a different name to each of the model's classes: "
                + ", ".join(self.config.labels)
            )
        relabeled = copy.copy(self)
        relabeled.config = self.config.model_copy(update={"labels": labels})
        return relabeled

    def copy_for_tokenizer(self, tokenizer: Tokenizer) -> PretrainedModelSource:
        """Return a copy with embeddings for the tokens that `tokenizer` adds, or this model if it is no extension."""
        if not isinstance(self.config, TextModelConfig) or not tokenizer.is_extension_of(self.tokenizer):
            return self
        grown = copy.copy(self)
        grown.tokenizer = tokenizer
        grown.config = self.config.model_copy(update={"vocab_size": max(self.config.vocab_size, tokenizer.vocab_size)})
        grown.weight_loader = create_growing_weight_loader(
            self.weight_loader, get_parameter_specs(self.config), self.tokenizer.split_new_tokens(tokenizer)
        )
        return grown

    def require_lm_head(self, model_class: str, purpose: str) -> None:
        """Raise UserError, naming `purpose`, unless this is a language model of `model_class`."""
        self.require_model_class(model_class, purpose)
        if self.config.has_task_head:
            raise UserError(f"{purpose} needs a language model, and {self.source} is fine-tuned for another task")

    def require_model_class(self, model_class: str, purpose: str) -> None:
        """Raise UserError, naming `purpose`, unless the model is of `model_class`: "gpt", "bert" or "vit"."""
        actual_class = self.config.architecture.model_class
        if actual_class != model_class:
            raise UserError(
                f"{purpose} needs {_MODEL_CLASS_NAMES[model_class]}, "
                f"and {self.source} is {_MODEL_CLASS_NAMES[actual_class]}"
            )

    def require_all_weights(self) -> None:
        """Raise UserError if a parameter of the model, including its head, is not stored."""
        for name in get_parameter_specs(self.config):
            if name not in self.parameter_names:
                raise UserError(
                    f"{self.source} has no weights for {name}; check whether it was saved with another task's head"
                )

    def require_backbone_weights(self, config: ModelConfig) -> None:
        """Raise UserError unless the stored weights initialize all of a model of `config`, except for its heads."""
        stored_names = self.map_parameter_names(config)
        head_prefixes = build_meta_model(config).HEAD_PREFIXES
        for name in get_parameter_specs(config):
            if name not in stored_names and not name.startswith(head_prefixes):
                raise UserError(f"{self.source} has no weights for {name}; only the weights of a head may be missing")

    def map_parameter_names(self, config: ModelConfig) -> dict[str, str]:
        """Map each parameter name of a model of `config` to the stored parameter that can initialize it, if any.

        A model with fewer layers takes evenly spaced ones, as DistilBERT does. A model with a different block
        architecture takes nothing, and a classifier is not reused for different classes.
        """
        if _get_block_signature(config) != _get_block_signature(self.config):
            return {}
        stored_specs = get_parameter_specs(self.config)
        head_keys = config.HEAD_KEYS
        has_same_classes = config.model_dump(include=head_keys) == self.config.model_dump(include=head_keys)
        stored_names = {}
        for name, spec in get_parameter_specs(config).items():
            stored_name = name
            if match := _BLOCK_PREFIX_PATTERN.match(name):
                stored_layer_index = int(match[1]) * self.config.layers // config.layers
                stored_name = f"stack.blocks.{stored_layer_index}{name[match.end() :]}"
            is_compatible = stored_name in self.parameter_names and stored_specs[stored_name].shape == spec.shape
            if is_compatible and (has_same_classes or "classifier" not in name):
                stored_names[name] = stored_name
        return stored_names

    def load_model(self, mesh: Mesh, dtype: torch.dtype = torch.float32) -> TransformerModel:
        """Return the model for inference: frozen, in eval mode, on `mesh.device` and sharded over `mesh.tp_group`."""
        self.require_all_weights()
        model = build_meta_model(self.config, mesh.tp_group, dtype)
        materialize_parameters(model, self.weight_loader, mesh.tp_group, mesh.device, dtype)
        return model.eval().requires_grad_(False)


def read_model_config(source: str | Path) -> ModelConfig:
    """Return the config of the model at `source`, without reading or downloading its weights."""
    run, _ = locate_checkpoint(source)
    return run.read_model_config() if run.exists else read_hf_model_config(source)


def get_model_name(source: str | Path) -> str:
    """Return a Hub name unchanged, or a directory's name without its parents, which reports must not reveal."""
    directory = locate_checkpoint(source)[0].directory
    return directory.resolve().name if directory.exists() else str(source)


def open_checkpoint(run: RunDirectory, step: int | Literal["best"] | None) -> CheckpointReader | MergedCheckpoint:
    """Return the checkpoint of `run` at `step`, by default the latest, after verifying its checksums.

    A single process falls back to an older checkpoint if the latest is corrupt. Multiple ranks divide the verification
    among themselves and raise on corruption, because they have no process group yet in which to agree on a fallback.
    """
    environment = DistributedEnvironment.from_environment()
    if step is None and environment.world_size == 1 and (checkpoint := find_latest_valid_checkpoint(run.checkpoints)):
        return merge_adapters(run, checkpoint)
    step = run.checkpoints.resolve_step(step)
    group = ParallelGroup(rank=environment.rank, size=environment.world_size)
    checkpoint = CheckpointReader(run.checkpoints.get_path(step), group)
    checkpoint.verify_checksums()
    return merge_adapters(run, checkpoint)


def _get_block_signature(config: ModelConfig) -> tuple[object, ...]:
    """Return the properties that must be equal for two models to exchange block weights."""
    return config.hidden, config.heads, config.mlp, config.architecture.gated_mlp, config.family == "albert"
