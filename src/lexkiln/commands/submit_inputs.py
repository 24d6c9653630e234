"""The files that a submitted command reads. `submit` compares their fingerprints to detect an outdated stage."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.config import build_config, parse_list, parse_overrides, read_yaml
from lexkiln.data.io.files import expand_glob
from lexkiln.data.prepared.dataset import MANIFEST_FILE, is_prepared_dataset
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.launch.slurm.client import JOB_DIRECTORY_VARIABLE, JobDirectory
from lexkiln.pretrain.config import GptRecipe
from lexkiln.training.run_directory import RunDirectory, locate_checkpoint

_INPUT_ARGUMENTS = (
    *("inputs", "runs", "run", "directory", "data", "val_data", "recipe", "deepspeed"),
    *("tokenizer", "model", "init", "extend", "fork", "lexicon"),
)
_INPUT_KEYS = (
    *("objective.teacher", "train_file", "dev_file", "test_file", "task.dictionary"),
    *("model.elmo", "encoder", "images", "lexicon", "lm", "recogniser", "tests"),
)
# The values of these keys have the form FILE.py:Name or package.module:Name.
_REFERENCE_KEYS = ("clean.filter", "custom.model", "custom.task", "custom.optimizer")
# `submit` runs on a login node, and must not read a whole corpus there.
_MAX_CHECKSUMMED_BYTES = 4 << 30


def get_argument_values(arguments: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Return the non-empty values of `names` in `arguments` as strings. A list contributes each of its items."""
    values = [arguments[name] for name in names if arguments.get(name)]
    return [str(item) for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def list_inputs(arguments: Mapping[str, Any]) -> list[str]:
    """Return the paths, globs and names that a command reads, from its arguments, its recipe file and `--set`."""
    recipe_path = Path(arguments.get("recipe") or "").expanduser()
    settings = read_yaml(recipe_path) if recipe_path.is_file() else {}
    settings |= parse_overrides(arguments.get("set", ()))
    references = get_argument_values(settings, _REFERENCE_KEYS) + parse_list(settings.get("custom.callbacks"))
    locations = [reference.strip().rpartition(":")[0] for reference in references]
    names = [
        *get_argument_values(arguments, _INPUT_ARGUMENTS),
        *parse_list(settings.get("decontaminate")),
        *_list_stage_data(settings),
        *(location for location in locations if location.endswith(".py")),
        *get_argument_values(settings, _INPUT_KEYS),
    ]
    return list(filter(None, names))


def _list_stage_data(settings: Mapping[str, Any]) -> list[str]:
    if not settings.get("stages"):
        return []
    config = build_config(GptRecipe, base={"stages": settings["stages"]})
    return [source for stage in config.stages for source in stage.data]


def find_input_paths(name: str) -> list[Path]:
    """Return the local paths that `name` matches. It may be a glob, DIRECTORY=WEIGHT or RUN@STEP."""
    run, step = locate_checkpoint(name)
    if isinstance(step, int):  # A checkpoint never changes, but the run may delete it.
        return [run.directory / storage.RUN_FILE]
    if step:
        return [run.directory]
    return expand_glob(Path(name).expanduser()) or expand_glob(Path(name.rpartition("=")[0] or name).expanduser())


def compute_input_fingerprints(arguments: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return, for each input in `arguments`, the fingerprint of every path that it matches."""
    return {name: list(map(_compute_fingerprint, find_input_paths(name))) for name in list_inputs(arguments)}


@contextlib.contextmanager
def record_job_inputs(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Inside a submitted job, store the inputs' fingerprints from before the block, once the block has succeeded."""
    job_directory = os.environ.pop(JOB_DIRECTORY_VARIABLE)  # Commands that this one starts must not inherit it.
    if DistributedEnvironment.from_environment().rank:
        yield
        return
    fingerprints = compute_input_fingerprints(arguments)
    yield
    storage.write_json(JobDirectory(Path(job_directory)).input_fingerprints_path, fingerprints)


def has_unchanged_inputs(job_directory: JobDirectory, arguments: Mapping[str, Any]) -> bool:
    """Return True if the inputs in `arguments` are still what the finished job in `job_directory` read."""
    if job_directory.input_fingerprints_path.exists():
        return storage.read_json(job_directory.input_fingerprints_path) == compute_input_fingerprints(arguments)
    # lexkiln 0.1.0 stored no fingerprints. Unlike the modification time, st_ctime also follows a rename.
    roots = [path for name in list_inputs(arguments) for path in find_input_paths(name)]
    finish_time = job_directory.done_marker_path.stat().st_mtime
    return all(path.stat().st_ctime <= finish_time for root in roots for path in (root, *root.rglob("*")))


def _compute_fingerprint(root: Path) -> str:
    """Fingerprint a file or directory by content, or by its files' sizes and modification times if it is large."""
    if is_prepared_dataset(root):
        paths = [root / MANIFEST_FILE]  # It has the checksums of the shards.
    elif (run := RunDirectory(root)).exists:
        index_path = run.checkpoints.get_path(run.checkpoints.get_latest_step()) / "checkpoint.json"
        paths = [root / storage.RUN_FILE, root / "model.json", index_path]
    else:
        paths = [root, *sorted(root.rglob("*", recurse_symlinks=True))]
    stats = {path: path.stat() for path in paths if path.is_file()}
    if sum(stat.st_size for stat in stats.values()) <= _MAX_CHECKSUMMED_BYTES:
        signatures: dict[Path, Any] = {path: storage.compute_file_checksum(path) for path in stats}
    else:
        signatures = {path: [stat.st_size, stat.st_mtime_ns] for path, stat in stats.items()}
    return storage.compute_fingerprint({str(path.relative_to(root)): value for path, value in signatures.items()})
