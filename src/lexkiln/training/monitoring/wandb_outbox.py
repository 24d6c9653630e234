"""The files in RUN/wandb through which training passes its logs to the W&B uploader, without waiting for it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lexkiln import storage


class WandbOutbox:
    """An append-only list of entries, each of which becomes one row of a W&B run's history, and that run's settings.

    An entry is `{"metrics": {NAME: VALUE}}` or `{"table": NAME, "rows": [...]}`. It keeps its index for ever, unlike a
    row of metrics.jsonl, which a resume may discard. The length of W&B's history therefore tells what is left to send.
    """

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory / "wandb"
        self.settings_path = self.directory / "outbox.json"
        self._entries_path = self.directory / "outbox.jsonl"
        self._read_offset = 0

    def create(self) -> None:
        """Create the entries file if necessary, and terminate a last line that a kill has truncated."""
        self.directory.mkdir(exist_ok=True)
        with self._entries_path.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")

    def append_entries(self, entries: Iterable[Mapping[str, Any]]) -> None:
        with self._entries_path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def read_new_entries(self) -> Iterator[dict[str, Any]]:
        """Yield the valid entries that this instance has not yielded yet.

        They are flushed to disk first, so that after a node crash W&B cannot have more entries than the file.
        """
        with self._entries_path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > self._read_offset:
                os.fsync(file.fileno())
            file.seek(self._read_offset)
            for line in file:
                if not line.endswith(b"\n") or self._read_offset + len(line) > size:
                    return
                self._read_offset += len(line)
                try:
                    entry = json.loads(line)
                except ValueError:
                    continue
                yield entry

    def read_settings(self) -> dict[str, Any]:
        """Return `init` (arguments of `wandb.init`), `config`, `summary` and `exit_code`, which is None in training."""
        return storage.read_versioned(self.settings_path, "run") if self.settings_path.exists() else {}

    def update_settings(self, **settings: Any) -> None:
        storage.write_versioned(self.settings_path, "run", self.read_settings() | settings)
