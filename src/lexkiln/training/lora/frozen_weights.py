"""The weights that a LoRA run never changes. They are stored once, beside checkpoints that hold only what is trained.

RUN/frozen has an index with checksums, and one safetensors file for each block or other module. The tensors are
unsharded, and keep the starting model's dtype.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from lexkiln import storage
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, ParallelGroup
from lexkiln.distributed.parameter_spec import ALL_ROWS, ParameterSpec, WeightLoader
from lexkiln.errors import RunError, UserError

FROZEN_DIRECTORY = "frozen"
_INDEX_FILE = "frozen.json"
_MODULE_PATTERN = re.compile(r"\w+\.blocks\.\d+|\w+")


def write_frozen_weights(
    run_directory: Path, specs: Mapping[str, ParameterSpec], load_weights: WeightLoader, group: ParallelGroup
) -> None:
    """Store the parameters in `specs`. The ranks of `group` divide the files, and each holds one in memory at a time.

    The run must have no checkpoint yet, so an interrupted attempt is simply replaced.
    """
    directory = run_directory / FROZEN_DIRECTORY
    if group.rank == 0:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    group.barrier()
    names_by_file = defaultdict(list)
    for name in specs:
        names_by_file[_get_file_name(name)].append(name)
    local_checksums = {
        file_name: _write_file(directory / file_name, {name: specs[name] for name in names}, load_weights)
        for file_name, names in list(names_by_file.items())[group.rank :: group.size]
    }
    checksums_by_rank = group.all_gather_object(local_checksums)
    if group.rank == 0:
        checksums = dict(sorted(item for checksums in checksums_by_rank for item in checksums.items()))
        storage.write_versioned(directory / _INDEX_FILE, "checkpoint", {"files": checksums, "parameters": list(specs)})


def _write_file(path: Path, specs: Mapping[str, ParameterSpec], load_weights: WeightLoader) -> str:
    """Write the parameters in `specs` to `path`, and return its checksum."""
    tensors = {}
    for name, spec in specs.items():
        values = load_weights(name, spec, spec.get_shard_range(SINGLE_RANK_GROUP))
        tensors[name] = values.clone(memory_format=torch.contiguous_format)
    try:
        save_file(tensors, path)
    except safetensors.SafetensorError as error:  # It wraps I/O errors, such as a full disk.
        raise RunError(f"cannot write {path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
    storage.sync_path(path)
    return storage.compute_file_checksum(path)


def _get_file_name(parameter_name: str) -> str:
    return f"{_MODULE_PATTERN.findall(parameter_name)[0]}.safetensors"


class FrozenWeights:
    """Reads the frozen weights of the run in `run_directory`. The ranks of `group` divide their verification."""

    def __init__(self, run_directory: Path, group: ParallelGroup) -> None:
        self._directory = run_directory / FROZEN_DIRECTORY
        self._require_files([_INDEX_FILE])
        index = storage.retry_io(partial(storage.read_versioned, self._directory / _INDEX_FILE, "checkpoint"))
        checksums: dict[str, str] = index["files"]
        self.parameter_names = set(index["parameters"])
        self.checksum = storage.compute_fingerprint(checksums)
        self._require_files(list(checksums))
        for name in list(checksums)[group.rank :: group.size]:
            if storage.retry_io(partial(storage.compute_file_checksum, self._directory / name)) != checksums[name]:
                raise self._build_damage_error(name, "does not match its checksum")

    def read_parameter(self, name: str, spec: ParameterSpec, shard_range: range, rows: slice = ALL_ROWS) -> Tensor:
        """Return `rows` of the shard `shard_range` of the parameter `name`, as a view of the memory-mapped file."""
        with safetensors.safe_open(self._directory / _get_file_name(name), "pt") as file:
            return spec.get_shard(file.get_tensor(name), shard_range)[rows]

    def _require_files(self, names: list[str]) -> None:
        if missing_names := set(names) - {path.name for path in storage.list_directory(self._directory)}:
            raise self._build_damage_error(min(missing_names), "is missing")

    def _build_damage_error(self, file_name: str, problem: str) -> UserError:
        return UserError(
            f"{self._directory / file_name} {problem}, and a LoRA run needs its frozen weights; "
            f"restore {FROZEN_DIRECTORY}/ from a backup, or from another LoRA run of the same model and task"
        )
