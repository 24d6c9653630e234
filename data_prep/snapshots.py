"""Detects an input file that is modified while it is in use."""

from collections.abc import Iterable
from pathlib import Path

from lexkiln.data.io.files import FileRange
from lexkiln.errors import UserError


class InputSnapshot:
    """The metadata of files at one moment.

    Between two runs, inputs are compared by checksum. Within a run that is not enough: one file is read at many
    times, and may be replaced and restored between a checksum and the read that follows it.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions = {path: _read_version(path) for path in dict.fromkeys(paths)}

    def require_unchanged(self) -> None:
        """Raise UserError if any of the files has been modified since the snapshot was created."""
        for path, version in self._versions.items():
            if _read_version(path) != version:
                raise UserError(
                    f"{path} was modified while `prepare` was reading it; repeat the command once it no longer changes"
                )


def _read_version(path: Path) -> object:
    """Return a value that changes whenever the local or remote file `path` does, or None if it does not exist."""
    try:
        if file_system := getattr(path, "fs", None):
            file_system.invalidate_cache()
            return FileRange(path).compute_checksum()
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
