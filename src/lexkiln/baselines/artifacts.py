"""Storage of a baseline's model, predictions and result, and the run of a baseline that is fitted without steps."""

import importlib.util
import json
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from lexkiln import storage
from lexkiln.data.labeled.overlap import Overlap, add_overlap
from lexkiln.data.labeled.splits import write_predictions
from lexkiln.errors import UserError
from lexkiln.training.config import JobConfig
from lexkiln.training.monitoring import wandb_sweeps
from lexkiln.training.run_directory import RunDirectory

NamedArrays = dict[str, np.ndarray]
PredictionRows = list[dict[str, Any]]

_WEIGHTS_FILE = "model.safetensors"
_METADATA_FILE = "model.json"


def require_extra(feature_name: str, *module_names: str) -> None:
    """Raise UserError if one of `module_names` is not installed. Call it before any long computation."""
    missing_names = [name for name in module_names if importlib.util.find_spec(name) is None]
    if missing_names:
        raise UserError(f"{feature_name} requires the module {missing_names[0]}; run pip install 'lexkiln[baselines]'")


def require_finished_run(key: str, path: str, *baseline_names: str) -> RunDirectory:
    """Return the run at `path`, the value of config `key`, if it is a finished run of one of `baseline_names`."""
    run = RunDirectory(path)
    if run.baseline_name not in baseline_names or not run.has_result():
        raise UserError(f"{key}={path} must be a finished run of `lexkiln baseline {' or '.join(baseline_names)}`")
    return run


def require_empty_prediction_directory(key: str, path: str) -> Path:
    """Return `path`, the output directory that config `key` gives to `predict`, if it is empty or does not exist."""
    directory = Path(path).expanduser()
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"{directory} is not empty; set {key} to a new or empty directory")
    return directory


def fit_or_load_result(
    config: JobConfig,
    run: RunDirectory,
    fingerprint: str,
    splits: Mapping[str, Sized],
    fit_fn: Callable[[], dict[str, Any]],
    overlap: Overlap | None = None,
) -> dict[str, Any]:
    """Return the result that is stored in `run`, first calling `fit_fn` to produce it if there is none."""
    with run.lock_and_initialize(config, {"data": fingerprint}, None):
        if not run.has_result():
            record_split_sizes(run, splits)
            result = add_overlap(fit_fn(), overlap)
            storage.write_json(run.result_path, result)
            if config.wandb.project or wandb_sweeps.get_sweep_trial_id():
                _log_result_to_wandb(config, run, result)
    # A result that an earlier release stored has no overlap counts, so they are added here too.
    return add_overlap(storage.read_json(run.result_path), overlap)


def _log_result_to_wandb(config: JobConfig, run: RunDirectory, result: Mapping[str, Any]) -> None:
    from lexkiln.distributed.mesh import Mesh
    from lexkiln.training.monitoring.wandb_logger import WandbLogger

    wandb_logger = WandbLogger(config, run, Mesh())
    with wandb_logger.finish_on_exit():
        wandb_logger.start_run(0)
        wandb_logger.log_task_metrics(result)


def record_split_sizes(run: RunDirectory, splits: Mapping[str, Sized]) -> None:
    """Write the number of examples in each split to the provenance of `run`."""
    run.write_provenance({"data": [{"name": name, "examples": len(split)} for name, split in splits.items()]})


def score_baseline_splits[Split](
    run: RunDirectory, splits: Mapping[str, Split], score_fn: Callable[[Split], tuple[dict[str, Any], PredictionRows]]
) -> dict[str, Any]:
    """Score every split but train with `score_fn`, which returns a result and predictions, and write the predictions.

    The returned dictionary has the dev result at its top level, and each other result under the name of its split.
    """
    results = {}
    for name in sorted(splits.keys() - {"train"}):
        results[name], rows = score_fn(splits[name])
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        write_predictions(run.predictions_directory / f"{name}.jsonl", text)
    return results.pop("dev") | results


def save_baseline_model(run: RunDirectory, metadata: dict[str, Any], arrays: NamedArrays) -> None:
    """Write `arrays` to the weights file of `run`, and then `metadata` with the checksum of that file."""
    weights_path = run.directory / _WEIGHTS_FILE
    weights_path.write_bytes(safetensors.numpy.save(arrays))
    storage.sync_path(weights_path)
    checksum = storage.compute_file_checksum(weights_path)
    storage.write_versioned(run.directory / _METADATA_FILE, "baseline", metadata | {"checksum": checksum})


def load_baseline_model(run: RunDirectory) -> tuple[dict[str, Any], NamedArrays]:
    """Return the metadata and the arrays that `save_baseline_model` wrote to `run`, after verifying the checksum."""
    metadata = storage.read_versioned(run.directory / _METADATA_FILE, "baseline")
    weights_path = run.directory / _WEIGHTS_FILE
    if storage.compute_file_checksum(weights_path) != metadata.pop("checksum"):
        raise UserError(
            f"{weights_path} does not match its checksum in {_METADATA_FILE}; restore the file or train the model again"
        )
    return metadata, safetensors.numpy.load_file(weights_path)
