"""Exports a run of a user's own module as a state dict, without importing the file that defines the module."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from lexkiln import storage
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import ParameterSpec, WeightLoader, get_named_parameters, get_parameter_spec
from lexkiln.errors import RunError
from lexkiln.models.custom import CustomModel
from lexkiln.training.run_directory import RunDirectory

_PARAMETERS_FILE = "parameters.json"


def write_parameter_table(model: CustomModel, run: RunDirectory) -> None:
    """Record the state dict key, the shape and the sharding of each parameter, which a checkpoint does not hold."""
    keys = {parameter: key for key, parameter in model.module.named_parameters()}
    table = {}
    for name, parameter in get_named_parameters(model).items():
        spec = get_parameter_spec(parameter)
        table[name] = {
            "key": keys[parameter],
            "shape": spec.shape if parameter.ndim else (),
            "shard_dim": spec.shard_dim,
        }
    storage.write_versioned(run.directory / _PARAMETERS_FILE, "run", {"parameters": table})


def export_state_dict(
    run: RunDirectory, load_weights: WeightLoader, dtype: torch.dtype, output_directory: Path
) -> None:
    """Write the parameters of the run's model to model.safetensors."""
    state_dict = {}
    for name, entry in storage.read_versioned(run.directory / _PARAMETERS_FILE, "run")["parameters"].items():
        spec = ParameterSpec(tuple(entry["shape"]) or (1,), "matrix", entry["shard_dim"])
        values = load_weights(name, spec, spec.get_shard_range(SINGLE_RANK_GROUP))
        state_dict[entry["key"]] = values.view(entry["shape"]).to(dtype)
    path = output_directory / "model.safetensors"
    try:
        save_file(state_dict, path, {"format": "pt"})
    except SafetensorError as error:  # It wraps I/O errors, such as a full disk.
        raise RunError(f"cannot write {path.name}: {error}") from None
    path.chmod(output_directory.stat().st_mode & 0o666)  # safetensors ignores the umask.
