"""The `export` command, which writes a model for transformers, or prepared text in Megatron-LM's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from lexkiln import storage
from lexkiln.commands.results import ExportResult
from lexkiln.commands.validation import require_no_overrides
from lexkiln.config import Config, build_config
from lexkiln.data.prepared.dataset import SPLIT_NAMES, PreparedDataset, is_prepared_dataset
from lexkiln.data.prepared.megatron import write_megatron_dataset
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.models.config import TextModelConfig
from lexkiln.reporting.model_card import render_model_card
from lexkiln.training.run_directory import RunDirectory, locate_checkpoint

if TYPE_CHECKING:
    import torch

    from lexkiln.distributed.parameter_spec import WeightLoader
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

_IDENTITY_TARGET_SCALING = {"target_mean": 0.0, "target_scale": 1.0}
_BYTES_PER_MB = 1e6
_BASE_CONFIG_DIRECTORY = "base_config"


class ExportConfig(Config):
    """The settings for exporting a model. Exporting prepared data has none."""

    dtype: Literal["fp32", "bf16", "fp16"] = Field("fp32", description="The data type of the exported weights.")
    max_file_mb: PositiveFloat = Field(
        2000, description="The maximum size of a safetensors file in MB. A larger model is split over several files."
    )
    average_last: PositiveInt = Field(
        1, description="Export the mean of this many checkpoints of a run: the selected one and those before it."
    )
    adapter: bool = Field(
        False, description="Export the adapters of a LoRA run for the PEFT library, instead of the merged model."
    )

    @model_validator(mode="after")
    def _reject_averaged_adapter(self) -> Self:
        if self.adapter and self.average_last > 1:
            raise ValueError("the mean of several adapters has a higher rank, so average_last needs adapter=false")
        return self


def validate_export(*, run: str | Path, out: Path, overrides: Sequence[str]) -> ExportConfig | PreparedDataset:
    """Return the dataset if `run` is prepared text, or else the config for exporting a model."""
    storage.require_empty_directory(out)
    if not is_prepared_dataset(run):
        return build_config(ExportConfig, overrides)
    require_no_overrides(overrides)
    dataset = PreparedDataset(run)
    if dataset.manifest.kind != "text":
        raise UserError(f"{dataset.directory} contains images, but Megatron-LM's format is only for text")
    return dataset


def run_export(*, run: str | Path, out: Path, overrides: Sequence[str] = ()) -> ExportResult:
    match validate_export(run=run, out=out, overrides=overrides):
        case PreparedDataset() as dataset:
            return _export_dataset(dataset, out)
        case config if config.adapter and not _is_lora_run(run):
            raise UserError(f"adapter=true needs a run that was trained with lora.rank, and {run} is not one")
        case config if locate_checkpoint(run)[0].has_custom_model:
            return _export_custom_model(run, config, out)
        case config:
            return _export_model(run, config, out)


def _is_lora_run(source: str | Path) -> bool:
    run, _ = locate_checkpoint(source)
    return run.exists and bool(run.read_settings("lora.rank").get("lora.rank"))


def _export_model(model_name: str | Path, config: ExportConfig, out: Path) -> ExportResult:
    from lexkiln.models.hf.save import write_hf_config_files, write_hf_weights
    from lexkiln.training.checkpoint.model_settings import resolve_model_settings
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
    from lexkiln.training.device import DTYPES

    source = PretrainedModelSource(model_name)
    source.require_all_weights()
    run = RunDirectory(source.source)
    load_weights, averaging = _apply_averaging(run, source.step, source.weight_loader, config)
    dtype = DTYPES[config.dtype]
    max_file_bytes = int(config.max_file_mb * _BYTES_PER_MB)
    with storage.create_directory_atomically(out) as directory:
        if isinstance(source.config, TextModelConfig):
            has_token_type_ids = getattr(source.config, "segments", 0) > 1
            source.tokenizer.save(directory, source.config.context, has_token_type_ids, source.config.family)
        if source.task_metadata:
            task_metadata = source.task_metadata | _IDENTITY_TARGET_SCALING
            storage.write_versioned(directory / storage.TASK_FILE, "task", task_metadata)
        if source.step:
            storage.write_text(
                directory / "README.md", render_model_card(run, source.step, averaging.get("averaged_steps", ()))
            )
        load_weights = _create_rescaling_weight_loader(source, load_weights)
        # transformers would look for a whole model beside a config.json.
        config_directory = directory / _BASE_CONFIG_DIRECTORY if config.adapter else directory
        config_directory.mkdir(exist_ok=True)
        write_hf_config_files(source.config, resolve_model_settings(source), dtype, config_directory)
        if config.adapter:
            _write_adapter(source, load_weights, dtype, directory)
        else:
            write_hf_weights(source.config, load_weights, dtype, max_file_bytes, directory)
    result = {"out": str(out), "family": source.config.family, "step": source.step, **averaging}
    return cast(ExportResult, result | {"files": _list_file_names(out)})


def _write_adapter(
    source: PretrainedModelSource, load_weights: WeightLoader, dtype: torch.dtype, directory: Path
) -> None:
    from lexkiln.training.checkpoint.pretrained import open_checkpoint
    from lexkiln.training.checkpoint.starting_model import StartingModelRecord
    from lexkiln.training.lora.merged_checkpoint import MergedCheckpoint
    from lexkiln.training.lora.peft_export import write_peft_adapter

    run = RunDirectory(source.source)
    checkpoint = open_checkpoint(run, source.step)
    assert isinstance(checkpoint, MergedCheckpoint)
    base_model = StartingModelRecord.model_validate(run.read_record()["starting_model"])
    write_peft_adapter(source.config, checkpoint, load_weights, base_model, dtype, directory)


def _export_custom_model(source: str | Path, config: ExportConfig, out: Path) -> ExportResult:
    from lexkiln.training.checkpoint.custom_export import export_state_dict
    from lexkiln.training.checkpoint.pretrained import open_checkpoint
    from lexkiln.training.device import DTYPES

    run, requested_step = locate_checkpoint(source)
    checkpoint = open_checkpoint(run, requested_step)
    step = checkpoint.trainer_state.step
    load_weights, averaging = _apply_averaging(run, step, checkpoint.read_parameter, config)
    with storage.create_directory_atomically(out) as directory:
        export_state_dict(run, load_weights, DTYPES[config.dtype], directory)
        if (run.directory / "tokenizer").is_dir():
            Tokenizer.load(run.directory).save(directory)
    return cast(ExportResult, {"out": str(out), "step": step, **averaging, "files": _list_file_names(out)})


def _apply_averaging(
    run: RunDirectory, step: int | None, load_weights: WeightLoader, config: ExportConfig
) -> tuple[WeightLoader, dict[str, list[int]]]:
    """Return the loader of the weights to export, and the result's entry that lists any averaged steps."""
    from lexkiln.training.checkpoint.averaging import average_checkpoints

    if config.average_last == 1:
        return load_weights, {}
    if step is None:
        raise UserError(f"average_last={config.average_last} needs a run, because other models have no checkpoints")
    load_mean, steps = average_checkpoints(run, step, load_weights, config.average_last)
    return load_mean, {"averaged_steps": steps}


def _export_dataset(dataset: PreparedDataset, out: Path) -> ExportResult:
    with storage.create_directory_atomically(out) as directory:
        dataset.tokenizer.save(directory)
        for split in SPLIT_NAMES:
            write_megatron_dataset(dataset.open_split(split), dataset.manifest.dtype, directory / split)
    return {"out": str(out), "tokens": dataset.manifest.tokens, "files": _list_file_names(out)}


def _list_file_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir())


def _create_rescaling_weight_loader(source: PretrainedModelSource, load_weights: WeightLoader) -> WeightLoader:
    """Return a loader that folds the targets' mean and scale into the classifier's weight and bias.

    A regression head is trained on standardized targets, and transformers has no step that undoes this.
    """
    scaling = _IDENTITY_TARGET_SCALING | source.task_metadata

    def load_weight(name: str, *shard_arguments: Any) -> Any:
        weight = load_weights(name, *shard_arguments)
        if not name.startswith("classifier."):
            return weight
        offset = scaling["target_mean"] if name.endswith("bias") else 0.0
        return weight * scaling["target_scale"] + offset

    return load_weight
