"""What the commands' validation functions share.

Each command has one function `validate_<command>`. The command calls it before it does any work, and `submit` calls it
before it queues the command. Its parameters have the names of the `lexkiln.api` function's parameters, except that
`set` is called `overrides`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lexkiln.config import parse_overrides, require_known_keys
from lexkiln.data.io.remote import is_remote
from lexkiln.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ValidationContext:
    """The conditions under which a command will run. The defaults describe one process that runs now."""

    world_size: int = 1
    is_preflight: bool = False  # True if `submit` validates the command for a job that runs later.
    pending_outputs: Collection[Path] = ()  # The resolved paths that earlier stages have yet to write.
    pending_baselines: Mapping[Path, str] = field(default_factory=dict)  # The baseline that writes each such path.

    def is_pending(self, name: str | Path) -> bool:
        return is_pending_output(self.pending_outputs, name)

    def is_available(self, name: str | Path) -> bool:
        """Return True if the input `name` can be read now. `submit` does not contact remote storage."""
        return not self.is_pending(name) and not (self.is_preflight and is_remote(name))


def is_pending_output(pending_outputs: Iterable[Path], name: str | Path) -> bool:
    """Return True if `name`, a path, DIRECTORY=WEIGHT or RUN@STEP, is inside one of `pending_outputs`."""
    candidates = list(filter(None, [str(name), str(name).rpartition("=")[0], str(name).rpartition("@")[0]]))
    return any(
        Path(candidate).expanduser().resolve().is_relative_to(output)
        for output in pending_outputs
        for candidate in candidates
    )


def require_no_overrides(overrides: Sequence[str]) -> None:
    require_known_keys(parse_overrides(overrides), {})


def validate_stop_step(stop_at: int | None) -> None:
    if stop_at is not None and stop_at < 1:
        raise UserError(f"--stop-at must be at least 1, not {stop_at}")
