"""Times training steps on one 80 GB GPU beside transformers, and splits each step by kind of kernel.

Compiling takes longer than measuring, so all rows first warm up concurrently, each in its own process. They are then
measured one at a time. The benchmark needs no network and no input files.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from gpu_contestants import (
    Contestant,
    LexkilnFinetuning,
    LexkilnPretraining,
    PeerFinetuning,
    PeerPretraining,
    Workload,
)
from gpu_inputs import prepare_input
from gpu_profile import KERNEL_KINDS, StepMeasurement, sum_by_kernel_kind
from harness import print_header, print_row

GPT2 = Workload("gpt2-124m", "bpe", 64, 64, 32, 20, ("model.vocab_size=50257",))
GPT_1B = Workload("gpt-1b", "bpe", 64, 8, 8, 4, ("model.vocab_size=50257",))
BERT = Workload("bert-base", "wordpiece", 128, 128, 64, 20, ("model.vocab_size=30522",))
MODERNBERT = Workload("modernbert-base", "bpe", 128, 64, 32, 12, ("model.vocab_size=50368",))
VIT = Workload("vit-base", "images", 128, 128, 128, 80)
CONTESTANTS: dict[tuple[str, str], Contestant] = {
    ("gpt2-124m", "lexkiln"): LexkilnPretraining(GPT2, compares_with_fp32=True),
    ("gpt2-124m", "transformers"): PeerPretraining(GPT2),
    ("sst2", "lexkiln"): LexkilnFinetuning(400),
    ("sst2", "Trainer"): PeerFinetuning(150),
    ("bert-base", "lexkiln"): LexkilnPretraining(BERT),
    ("bert-base", "transformers"): PeerPretraining(BERT),
    ("vit-base", "lexkiln"): LexkilnPretraining(VIT, ("train.cuda_graphs=true",)),  # the default without a callback
    ("vit-base", "transformers"): PeerPretraining(VIT),
    ("modernbert-base", "lexkiln"): LexkilnPretraining(MODERNBERT),
    ("modernbert-base", "transformers"): PeerPretraining(MODERNBERT),
    ("gpt-1b", "lexkiln"): LexkilnPretraining(GPT_1B),
    ("gpt-1b", "lexkiln, FP8"): LexkilnPretraining(GPT_1B, ("train.fp8=true",)),
    ("gpt-1b", "transformers"): PeerPretraining(GPT_1B),
}
UNITS = {"sst2": "rows", "vit-base": "images"}
INPUT_NAMES = ("bpe", "wordpiece", "images", "sst2")
MAX_CONCURRENT_WARMUPS = 7  # Each holds up to 10 GB of the GPU's memory.


def run_contestant(contestant: Contestant, connection: Connection, warmup_slots: Any) -> None:
    """Receive the inputs and warm up. On the next message, measure. Each of the two phases sends its result."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output has only the tables.
    inputs = connection.recv()
    # Kernels that are timed while other rows share the GPU must not enter the cache of kernel checks.
    with (
        warmup_slots,
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache_directory),
    ):
        contestant.run(inputs, is_warmup=True)
        gc.collect()
        torch.cuda.empty_cache()
    connection.send(None)
    connection.recv()
    connection.send(contestant.run(inputs, is_warmup=False))


def measure_contestants(labels: list[tuple[str, str]], directory: Path) -> dict[tuple[str, str], StepMeasurement]:
    """Print a row for each of `labels`, and return the measurements of those that did not fail."""
    context = multiprocessing.get_context("spawn")
    warmup_slots = context.Semaphore(MAX_CONCURRENT_WARMUPS)
    workers = {}
    for label in labels:
        connection, worker_connection = context.Pipe()
        process = context.Process(target=run_contestant, args=(CONTESTANTS[label], worker_connection, warmup_slots))
        process.start()
        worker_connection.close()  # A failed worker now causes an EOFError here.
        workers[label] = process, connection
    with ThreadPoolExecutor() as executor:
        paths = executor.map(lambda name: prepare_input(name, directory / name), INPUT_NAMES)
    inputs = dict(zip(INPUT_NAMES, paths, strict=True))
    for _, connection in workers.values():
        connection.send(inputs)
    for _, connection in workers.values():
        connection.poll(None)
    print_header("", "", "per second", "step, ms", *KERNEL_KINDS, "idle")
    measurements = {}
    for label, (process, connection) in workers.items():
        try:
            connection.recv()
            connection.send(None)
            measurements[label] = connection.recv()
        except EOFError:
            print_row(*label, "failed")
        else:
            print_measurement(label, measurements[label])
        process.join()
    return measurements


def print_measurement(label: tuple[str, str], measurement: StepMeasurement) -> None:
    kind_milliseconds = list(sum_by_kernel_kind(measurement.kernel_milliseconds).values())
    idle_milliseconds = max(measurement.step_milliseconds - sum(kind_milliseconds), 0)
    times = (f"{value:.1f}" for value in (measurement.step_milliseconds, *kind_milliseconds, idle_milliseconds))
    print_row(*label, f"{measurement.items_per_second:,.0f} {UNITS.get(label[0], 'tokens')}", *times)


def main() -> None:
    row_names = [*dict.fromkeys(name for name, _ in CONTESTANTS), "generation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=row_names, default=row_names)
    parser.add_argument("--no-peers", action="store_true", help="measure only lexkiln's training steps")
    parser.add_argument("--profiles", type=Path, help="a JSON file that receives the time of every kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU")
    start_time = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    labels = [
        (name, library)
        for name, library in CONTESTANTS
        if name in options.rows and (library.startswith("lexkiln") or not options.no_peers)
    ]
    with tempfile.TemporaryDirectory() as directory:
        measurements = measure_contestants(labels, Path(directory))
    if "generation" in options.rows:
        subprocess.run([sys.executable, Path(__file__).with_name("generation.py")], check=True)
    if options.profiles:
        profiles = {" ".join(label): measurement.kernel_milliseconds for label, measurement in measurements.items()}
        options.profiles.write_text(json.dumps(profiles, indent=1))
    print(f"\nThe benchmark took {time.perf_counter() - start_time:.0f} s")
    sys.exit(len(measurements) < len(labels))


if __name__ == "__main__":
    main()
