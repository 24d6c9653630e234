"""The record of a run's kernel checks, which is stored as kernels.json in its directory."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.training.kernel_checks.measurement import KernelResult

log = logging.getLogger(__name__)
_REPORT_FILE = "kernels.json"


class KernelReport:
    """Collects results, logs each failure, and keeps the file in `run_directory` current unless that is None."""

    def __init__(self, run_directory: Path | None = None) -> None:
        self.rows: list[dict[str, Any]] = []
        self._run_directory = run_directory

    def add_results(self, results: Sequence[KernelResult], chosen_kernel: str) -> None:
        """Record the `results` of one operation."""
        for result in results:
            self.rows.append(asdict(result) | {"chosen": result.kernel == chosen_kernel})
            if result.problem:
                log.warning(
                    f"The {result.operation} kernel {result.kernel} failed its check, so {chosen_kernel} is used: "
                    f"{result.problem}"
                )
        if self._run_directory:
            storage.write_versioned(self._run_directory / _REPORT_FILE, "run", {"kernels": self.rows})


def read_kernel_rows(run_directory: Path) -> list[dict[str, Any]]:
    """Return the rows of the latest attempt on a GPU, or none if the run has only used CPUs."""
    path = run_directory / _REPORT_FILE
    return storage.read_versioned(path, "run")["kernels"] if path.exists() else []


def summarize_kernel_rows(rows: Sequence[dict[str, Any]]) -> str:
    """Return, for example, "loss: triton 4.10 ms (reference 6.25 ms)", for each operation."""
    descriptions: dict[str, list[str]] = {}
    for row in sorted(rows, key=lambda row: not row["chosen"]):
        timing = "failed" if row["milliseconds"] is None else f"{row['milliseconds']:.2f} ms"
        descriptions.setdefault(row["operation"], []).append(f"{row['kernel']} {timing}")
    return "; ".join(
        f"{operation}: {chosen} ({', '.join(others)})" if others else f"{operation}: {chosen}"
        for operation, (chosen, *others) in descriptions.items()
    )
