"""The output directory of `prepare`: which files in it are lexkiln's, and which command it belongs to."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lexkiln import hub, storage
from lexkiln.config import describe_differences
from lexkiln.data.io.files import get_compression_suffix, get_content_suffix
from lexkiln.data.io.remote import is_remote
from lexkiln.data.prepared.dataset import MANIFEST_FILE, SHARDS_SUBDIRECTORY
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError

WORK_SUBDIRECTORY = "work"  # Holds the intermediate files of the passes, and is removed at the end.
DROPPED_SUBDIRECTORY = "dropped"
REPORT_FILE = "report.json"
HOLDOUT_FILE = "lexkiln-holdout.json"
CUTS_FILE = "lexkiln-cuts.json"
LOCATION_INDEX_FILE = "places.json"
STAGED_PREFIX = "tokens-"
SOURCE_FILE = "source.json"
_RESULT_FILE_NAME = re.compile(rf"({STAGED_PREFIX})?\d{{5,}}\.json")
_SHARD_SUFFIX = r"\.(bin|idx|sum|src)"
# The names that `prepare` generates in each subdirectory. Any other file there is the user's.
_GENERATED_NAMES = {
    SHARDS_SUBDIRECTORY: (
        rf"\d{{5,}}\.json|(train|validation)-(\d{{5,}}|head|tail){_SHARD_SUFFIX}|{HOLDOUT_FILE}|{CUTS_FILE}"
    ),
    WORK_SUBDIRECTORY: (
        rf"{_RESULT_FILE_NAME.pattern}|(texts|ids|keys|copies|tokens|sketches|sources)-\d{{5,}}{_SHARD_SUFFIX}"
    ),
    DROPPED_SUBDIRECTORY: rf"\d{{5,}}-(cleaning|writing)\.jsonl\.zst|{re.escape(LOCATION_INDEX_FILE)}",
}
_TEMPORARY_SUFFIX = r"\.[0-9a-f]{12}\.partial"

PrepareOptions = dict[str, Any]


def list_generated_files(output_directory: Path, subdirectory: str, suffix_pattern: str = "") -> list[Path]:
    """Return the sorted files in `subdirectory` whose name is a generated one followed by `suffix_pattern`."""
    pattern = re.compile(f"({_GENERATED_NAMES[subdirectory]}){suffix_pattern}")
    directory = output_directory / subdirectory
    return sorted(path for path in directory.iterdir() if pattern.fullmatch(path.name)) if directory.is_dir() else []


def remove_generated_files(output_directory: Path, subdirectory: str) -> None:
    """Remove lexkiln's files from `subdirectory`, and then the subdirectory if nothing else is in it."""
    for path in list_generated_files(output_directory, subdirectory, f"({_TEMPORARY_SUFFIX})?"):
        path.unlink()
    with contextlib.suppress(OSError):
        (output_directory / subdirectory).rmdir()


def _is_lexkiln_file(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        storage.read_versioned(path, "data")
    except storage.NewerFormatError:
        raise
    except UserError:
        return False
    return True


def _build_conflict_error(path: Path) -> UserError:
    return UserError(f"`prepare` would overwrite {path}, which lexkiln did not write; move it, or use another --out")


@contextlib.contextmanager
def acquire_output_directory(
    output_directory: Path,
    files: Sequence[Path],
    unit_count: int,
    options: PrepareOptions,
    describe_inputs: Callable[[Sequence[str]], list[str]] | None = None,
    normalize_options: Callable[[PrepareOptions], PrepareOptions] = dict,
) -> Iterator[None]:
    """Lock `output_directory` for these inputs and options, or raise UserError if it was started with others.

    The content of the inputs is compared later, unit by unit. Of their paths, only what `describe_inputs` returns is
    compared, by default the part below their common directory, so the project may move between two runs.
    """
    source_path = output_directory / SOURCE_FILE
    input_paths = [str(path) if is_remote(path) else os.path.realpath(path) for path in files]
    if not _is_lexkiln_file(source_path):
        storage.require_empty_directory(output_directory)
    with storage.lock_directory(output_directory):
        # A run that finished no unit does not bind the directory, so the user can correct the command and repeat it.
        if _has_finished_unit(output_directory):
            stored = storage.read_versioned(source_path, "data")
            changes = describe_differences(normalize_options(stored["options"]), normalize_options(options))
            changes = changes or _compare_inputs(stored["inputs"], input_paths, describe_inputs or _get_relative_paths)
            if not changes and stored["units"] != unit_count:  # No unit's checksum detects an added or removed unit.
                changes = ["an input has changed in size"]
            if changes:
                raise UserError(
                    f"{output_directory} was prepared differently: {'; '.join(changes)}. "
                    "Restore the original inputs and settings, or use a different --out"
                )
            _require_no_conflicts(output_directory)
        else:
            _require_no_conflicts(output_directory)
            (output_directory / MANIFEST_FILE).unlink(missing_ok=True)
            for name in _GENERATED_NAMES:
                remove_generated_files(output_directory, name)
            storage.write_versioned(
                source_path,
                "data",
                {"options": options, "units": unit_count, "inputs": input_paths, "hub_commits": hub.get_commits()},
            )
        (output_directory / SHARDS_SUBDIRECTORY).mkdir(exist_ok=True)
        try:
            yield
        finally:  # Killed, lost or failed workers leave temporary files.
            for name in _GENERATED_NAMES:
                for path in list_generated_files(output_directory, name, _TEMPORARY_SUFFIX):
                    path.unlink(missing_ok=True)


def read_hub_commits(output_directory: Path) -> dict[str, str]:
    """Return the commits of the Hub datasets and tokenizer that `output_directory` was started with."""
    source_path = output_directory / SOURCE_FILE
    if not (_is_lexkiln_file(source_path) and _has_finished_unit(output_directory)):
        return {}
    return storage.read_versioned(source_path, "data").get("hub_commits", {})


def _has_finished_unit(output_directory: Path) -> bool:
    stored_files = [
        path
        for name in (SHARDS_SUBDIRECTORY, WORK_SUBDIRECTORY)
        for path in list_generated_files(output_directory, name)
    ]
    return any(_RESULT_FILE_NAME.fullmatch(path.name) for path in stored_files)


def _require_no_conflicts(output_directory: Path) -> None:
    for name in (MANIFEST_FILE, REPORT_FILE, f"{DROPPED_SUBDIRECTORY}/{LOCATION_INDEX_FILE}"):
        path = output_directory / name
        if path.exists() and not _is_lexkiln_file(path):
            raise _build_conflict_error(path)


def _get_relative_paths(paths: Sequence[str]) -> list[str]:
    """Return `paths` relative to their common directory. An image's class and split come from that part."""
    prefix_length = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return [path[prefix_length:] for path in paths]


def get_format_suffixes(paths: Sequence[str]) -> list[str]:
    """Return the suffixes of `paths`, the only part of a text file's path that affects how it is read."""
    return [get_content_suffix(path) + get_compression_suffix(path) for path in map(Path, paths)]


def _compare_inputs(stored: list[str], current: list[str], describe: Callable[[Sequence[str]], list[str]]) -> list[str]:
    """Return a description of the first difference between two lists of input paths, or [] if they are equivalent."""
    if describe(stored) == describe(current):
        return []
    old_names = dict(zip(_get_relative_paths(stored), stored, strict=True))
    new_names = dict(zip(_get_relative_paths(current), current, strict=True))
    if set(stored) & set(current):  # The project has not moved, but the common directory may have changed.
        old_names = {path: path for path in stored}
        new_names = {path: path for path in current}
    changes = [f"the input {path} was added" for name, path in new_names.items() if name not in old_names]
    changes += [f"the input {path} was removed" for name, path in old_names.items() if name not in new_names]
    return changes[:1] or ["the inputs are in another order"]


def save_tokenizer(output_directory: Path, tokenizer: Tokenizer) -> None:
    """Store `tokenizer` with the data, unless it is there already. Raise UserError rather than overwrite a file."""
    directory = output_directory / "tokenizer"
    with tempfile.TemporaryDirectory() as temporary_directory:
        tokenizer.save(Path(temporary_directory))
        contents = {directory / path.name: path.read_bytes() for path in Path(temporary_directory).iterdir()}
    conflicts = [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]
    if conflicts:
        with contextlib.suppress(UserError):
            if Tokenizer.load(directory).fingerprint == tokenizer.fingerprint:  # Another release saved it.
                return
        raise _build_conflict_error(conflicts[0])
    directory.mkdir(exist_ok=True)
    for path, content in contents.items():
        storage.write_text(path, content.decode())
