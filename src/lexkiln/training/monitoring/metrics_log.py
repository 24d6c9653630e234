"""A run's metrics.jsonl, which has one row for each step."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lexkiln import storage

INITIAL_VAL_LOSS = "initial_val_loss"  # The starting model's loss. It is stored in the row of step 1.
_REQUIRED_COLUMNS = {"step", "tokens", "loss", "tokens_per_s"}


class MetricsLog:
    """Appends, reads and summarizes the rows of the JSON Lines file at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return self.path in storage.list_directory(self.path.parent)

    def read_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the valid rows. A kill can truncate the last line, and a node crash can fill lines with NUL bytes."""
        if not self.exists():
            return
        with storage.retry_io(lambda: self.path.open(encoding="utf-8-sig", errors="replace")) as lines:
            for line in lines:
                try:
                    row = json.loads(line.rstrip("\0\n").rpartition("\0")[2])
                except ValueError:
                    continue
                if isinstance(row, dict) and row.keys() >= _REQUIRED_COLUMNS:
                    yield row

    def append_row(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_format_row(row))

    def sync(self) -> None:
        """Flush the file to the disk."""
        storage.sync_path(self.path)

    def truncate(self, step: int) -> None:
        """Keep the rows up to `step`; later steps are about to be repeated from that step's checkpoint.

        If `step` is 0, the run restarts without a checkpoint, and any earlier rows move to `metrics-attempt-N.jsonl`.
        """
        if step == 0 and next(self.read_rows(), None):
            backup_paths = (self.path.with_stem(f"metrics-attempt-{number}") for number in itertools.count(1))
            self.path.rename(next(path for path in backup_paths if not path.exists()))
        rows = (row for row in self.read_rows() if row["step"] <= step)
        storage.write_text(self.path, "".join(map(_format_row, rows)))

    def compute_step_seconds(self) -> list[float]:
        """Return the duration of each step, from its token count and its throughput. A fork's first step is omitted."""
        rows = list(self.read_rows())
        pairs = itertools.pairwise([{"tokens": 0}, *rows] if rows and rows[0]["step"] == 1 else rows)
        return [(row["tokens"] - previous["tokens"]) / row["tokens_per_s"] for previous, row in pairs]

    def summarize(self, step: float = math.inf) -> dict[str, Any]:
        """Return the state of the run at `step`. The `val_*` metrics are the latest ones, measured at `val_step`."""
        last_row: dict[str, Any] = {"step": 0, "tokens": 0, "loss": None, "tokens_per_s": 0.0}
        initial_metrics = {}
        val_metrics: dict[str, Any] = {"val_step": None, "val_loss": None}
        timed_token_count = 0
        timed_seconds = 0.0
        for row in itertools.takewhile(lambda row: row["step"] <= step, self.read_rows()):
            if last_row["step"]:  # The first step's time includes compilation.
                step_token_count = row["tokens"] - last_row["tokens"]
                timed_token_count += step_token_count
                timed_seconds += step_token_count / row["tokens_per_s"]
            if INITIAL_VAL_LOSS in row:
                initial_metrics = {INITIAL_VAL_LOSS: row[INITIAL_VAL_LOSS]}
            if "val_loss" in row:
                val_metrics = {"val_step": row["step"]} | {name: row[name] for name in row if name.startswith("val_")}
            last_row = row
        return {
            "steps": last_row["step"],
            "tokens": last_row["tokens"],
            "loss": last_row["loss"],
            **initial_metrics,
            **val_metrics,
            "tokens_per_s": timed_token_count / timed_seconds if timed_seconds else last_row["tokens_per_s"],
        }


def _format_row(row: Mapping[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
