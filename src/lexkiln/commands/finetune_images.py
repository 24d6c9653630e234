"""`finetune images`, which runs supervised ViT pre-training from a model's weights with a fine-tuning recipe."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from lexkiln import storage
from lexkiln.commands.finetune_runs import FinetuneInvocation, plan_seed_runs, train_seed_runs
from lexkiln.commands.prepare import run_prepare
from lexkiln.commands.pretrain import run_pretrain
from lexkiln.config import build_config, get_builtin_config_directory, parse_overrides, read_yaml
from lexkiln.data.labeled.overlap import OVERLAP_DROP_REASON
from lexkiln.data.prepared.dataset import PreparedDataset, is_prepared_dataset
from lexkiln.data_prep.image_pipeline import VALIDATION_COPY_DROP_REASON, ImagePrepareConfig
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import UserError
from lexkiln.finetune.learning_rates import get_linear_probe_settings
from lexkiln.pretrain.config import VitRecipe
from lexkiln.pretrain.job import PretrainingJob, build_job
from lexkiln.training.config import EpochTrainConfig, scale_lr_for_width
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)
IMAGE_RECIPE_PATH = get_builtin_config_directory("finetune") / "images.yaml"
RAW_IMAGE_DEFAULTS = {"val_fraction": 0.1}


class ImageFinetuningConfig(VitRecipe):
    """A ViT recipe that also takes train.epochs."""

    REPORTS_VALIDATION_SCORES: ClassVar[bool] = True
    train: EpochTrainConfig = Field(default_factory=EpochTrainConfig)  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class ImageFinetuningRequest:
    """The arguments of `finetune images`, validated as far as is possible without the model and the data."""

    config: ImageFinetuningConfig
    prepare_overrides: list[str]
    training_overrides: list[str]  # These exclude train.epochs, which `pretrain` does not take.
    seed_runs: dict[Path, list[str]]


def build_image_finetuning_request(
    *, data: str | Path, out: Path, seeds: int | None, overrides: Sequence[str]
) -> ImageFinetuningRequest:
    """Validate `overrides`. The keys without a section, such as label_key, configure the preparation of raw images."""
    prepare_overrides = [override for override in overrides if "." not in override.partition("=")[0]]
    training_overrides = [override for override in overrides if override not in prepare_overrides]
    recipe = read_yaml(IMAGE_RECIPE_PATH) | get_linear_probe_settings(parse_overrides(training_overrides))
    config = build_config(ImageFinetuningConfig, training_overrides, recipe)
    if not is_prepared_dataset(data):
        if DistributedEnvironment.from_environment().has_launcher:
            raise UserError(f"under a launcher, --data must be the output of `lexkiln prepare`, and {data} is not")
        build_config(ImagePrepareConfig, prepare_overrides, RAW_IMAGE_DEFAULTS)
    elif prepare_overrides:
        raise UserError(f"{prepare_overrides[0]} applies to raw images, and {data} is already prepared")
    return ImageFinetuningRequest(
        config=config,
        prepare_overrides=prepare_overrides,
        training_overrides=[
            override for override in training_overrides if "train.epochs" not in parse_overrides([override])
        ],
        seed_runs=plan_seed_runs(out, seeds, overrides),
    )


def finetune_images(
    *, request: ImageFinetuningRequest, data: str | Path, out: Path, invocation: FinetuneInvocation
) -> dict[str, Any]:
    """Prepare `data` if it is raw, validate the run of every seed, and then train them."""
    starting_model = invocation.open_starting_model("init", out)
    if starting_model.model:
        starting_model.model.require_model_class("vit", "the task images")
    if not is_prepared_dataset(data):
        data = _prepare_raw_images(data, RunDirectory(out), request.prepare_overrides)
    dataset = PreparedDataset(data)
    train_count = dataset.open_split("train").record_count
    validation_count = dataset.open_split("validation").record_count
    log.info(f"{train_count:,} training images and {validation_count:,} validation images")
    drop_counts = dict(dataset.manifest.dropped)
    if overlap_count := drop_counts.pop(VALIDATION_COPY_DROP_REASON, 0):
        log.warning(f"Dropped {overlap_count:,} training images whose pixels are also in the scored split")
        drop_counts[OVERLAP_DROP_REASON] = overlap_count
    recipe = read_yaml(IMAGE_RECIPE_PATH)
    full_tuning_lr = scale_lr_for_width(recipe["optimizer.lr"], starting_model.config.hidden)
    recipe |= {
        "train.steps": request.config.train.compute_step_count(train_count),
        "train.val_examples": validation_count,
        "optimizer.lr": request.config.lora.scale_default_lr(full_tuning_lr),
    }
    recipe |= get_linear_probe_settings(parse_overrides(request.training_overrides))

    def train_job(job: PretrainingJob, overrides: Sequence[str]) -> dict[str, Any]:
        result: dict[str, Any] = {
            **run_pretrain(
                recipe=recipe,
                data=data,
                out=job.run.directory,
                ranks=invocation.world_size,
                init=invocation.model,
                stop_at=invocation.stop_at,
                overrides=overrides,
            )
        }
        if drop_counts:
            result["dropped"] = drop_counts
        example_count = min(validation_count, job.recipe.train.val_examples)
        return result | {"task": "images", "examples": example_count, "metrics": {"accuracy": result["val_accuracy"]}}

    runs = []
    for directory, seed_overrides in request.seed_runs.items():
        overrides = [*request.training_overrides, *seed_overrides]
        job = build_job(recipe, data, directory, invocation.model, overrides, invocation.world_size)
        runs.append(functools.partial(train_job, job, overrides))
    return train_seed_runs(runs, out)


def _prepare_raw_images(data: str | Path, run: RunDirectory, overrides: Sequence[str]) -> Path:
    """Prepare `data` inside the directory of `run`, and return the prepared dataset's directory."""
    if not run.exists:
        storage.require_empty_directory(run.directory, ignore=[run.prepared_directory, *run.directory.glob("seed-*")])
    run_prepare(inputs=[data], out=run.prepared_directory, recipe=RAW_IMAGE_DEFAULTS, overrides=overrides)
    return run.prepared_directory
