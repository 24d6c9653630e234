"""Shared benchmark helpers: measured subprocesses, prepared data and Markdown tables.

A "peer" is the other library that lexkiln is compared with. Each measurement runs in its own process, one at a time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lexkiln import storage


@dataclass(frozen=True)
class Measurement:
    """The JSON result, the wall time and the peak resident memory of one process."""

    result: dict[str, Any]
    seconds: float
    peak_mb: float


# A child process inherits its parent's peak resident memory, so this small intermediate process starts the command.
_WRAPPER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(exit_code)
"""


def measure_process(
    arguments: Sequence[object], python: str = sys.executable, thread_count: int | None = None
) -> Measurement:
    """Run `python` with `arguments`, and exit if it fails. The last line that it prints must be JSON."""
    command = [sys.executable, "-c", _WRAPPER_SCRIPT, python, *map(str, arguments)]
    environment = os.environ | ({"OMP_NUM_THREADS": str(thread_count)} if thread_count else {})
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        exit_code = subprocess.call(command, stdout=stdout, stderr=stderr, env=environment)
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            sys.exit(stderr.read())
        *_, result_line, usage_line = stdout.readlines()
    seconds, peak_mb = map(float, usage_line.split())
    return Measurement(json.loads(result_line), seconds, peak_mb)


def run_lexkiln(*arguments: object) -> Measurement:
    """Measure the command `lexkiln ARGUMENTS --json`."""
    return measure_process(["-m", "lexkiln", *arguments, "--json"])


def run_peer(
    script: str, *arguments: object, python: str = sys.executable, thread_count: int | None = None
) -> Measurement:
    """Measure `script`, the name of a file in this directory, under the interpreter `python`."""
    return measure_process([Path(__file__).with_name(script), *arguments], python, thread_count)


def add_work_option(parser: argparse.ArgumentParser) -> None:
    help_text = "a directory that caches prepared data and untimed results for later runs on the same input"
    parser.add_argument("--work", type=Path, required=True, help=help_text)


def load_or_compute(cache_path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON in `cache_path`, first writing the result of `compute()` to it if it does not exist."""
    if not cache_path.exists():
        storage.write_json(cache_path, compute())
    return storage.read_json(cache_path)


def prepare_text(corpus: str, directory: Path, tokenizer: str | None = None, overrides: Sequence[str] = ()) -> Path:
    """Prepare `corpus` under `directory`, and return the directory of the prepared data.

    If `tokenizer` is None, one is trained on `corpus` with `overrides`. Its default vocabulary size is 8,192.
    """
    if tokenizer is None:
        tokenizer = str(directory / "tokenizer")
        if not Path(tokenizer).exists():  # if the corpus has changed since, `prepare` rejects the cached data
            run_lexkiln("tokenizer", corpus, "--out", tokenizer, "--set", "sample_mb=30", *overrides)
    run_lexkiln("prepare", corpus, "--out", directory / "data", "--tokenizer", tokenizer, "--set", "executor=local")
    return directory / "data"


def prepare_images(images: str, directory: Path) -> Path:
    """Prepare `images` under `directory`, and return the directory of the prepared data."""
    run_lexkiln("prepare", images, "--out", directory / "images", "--set", "val_fraction=0.15")
    return directory / "images"


def format_median_and_range(values: Sequence[float], digits: int = 0) -> str:
    """Return "MEDIAN (MIN to MAX)" with `digits` decimal places, or only the value if there is one."""
    median = f"{statistics.median(values):,.{digits}f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*column_names: str) -> None:
    """Start a new Markdown table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
