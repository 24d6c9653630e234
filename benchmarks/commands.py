"""Measures the costs other than training steps: startup, generation, perplexity, checkpoints and a second rank."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import (
    add_work_option,
    format_median_and_range,
    prepare_text,
    print_header,
    print_row,
    run_lexkiln,
    run_peer,
)

from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.run_directory import RunDirectory

PROMPT = "The history of the alphabet"
NEW_TOKEN_COUNT = 64
SCORED_DOCUMENT_COUNT = 6
MAX_SCORED_CHARACTERS = 2500
CHECKPOINT_INTERVAL = 4
# Each layout is (world size, tensor-parallel size, ZeRO stage).
LAYOUTS = [(1, 1, 0), (2, 1, 0), (2, 1, 1), (2, 1, 2), (2, 1, 3), (2, 2, 0)]
LAYOUT_STEPS = 8
WARMUP_STEPS = 2


def benchmark_startup(repeat_count: int) -> None:
    """Time two commands that exit before doing any work."""
    print_header("start-up", "seconds")
    invalid_argv = ["pretrain", "gpt-tiny", "--data", "none", "--out", "none", "--set", "train.stepz=1"]
    for label, argv in {"`--help`": ["--help"], "A mistake in a config": invalid_argv}.items():
        durations = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "lexkiln", *argv], capture_output=True, check=False)
            durations.append(time.perf_counter() - start_time)
        print_row(label, format_median_and_range(durations, 2))


def write_scored_documents(data_directory: Path, path: Path) -> None:
    """Write the first validation documents of `data_directory` to `path`, truncated to fit the model's context."""
    dataset = PreparedDataset(data_directory)
    texts = [dataset.tokenizer.decode(token_ids[:-1].tolist()) for token_ids in dataset.open_split("validation")]
    records = ({"text": text[:MAX_SCORED_CHARACTERS]} for text in texts[:SCORED_DOCUMENT_COUNT])
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def benchmark_inference(model: str, data_directory: Path, work_directory: Path, repeat_count: int) -> None:
    """Time greedy generation and perplexity in both libraries. The last column shows that their outputs agree."""
    PretrainedModelSource(model)  # downloads the model, so that no measurement includes the download
    text_path = work_directory / "scored.jsonl"
    write_scored_documents(data_directory, text_path)
    greedy_flags = ["--prompt", PROMPT, "--set", "temperature=0", f"max_new_tokens={NEW_TOKEN_COUNT}"]
    peer_flags = ["--prompt", PROMPT, "--count", NEW_TOKEN_COUNT]
    commands = {
        "Generation, transformers": lambda: run_peer("peer_inference.py", model, *peer_flags),
        "Generation, lexkiln": lambda: run_lexkiln("generate", model, *greedy_flags),
        "Perplexity, transformers": lambda: run_peer("peer_inference.py", model, "--text", text_path),
        "Perplexity, lexkiln": lambda: run_lexkiln("evaluate", "perplexity", "--model", model, "--data", text_path),
    }
    print_header(model, "seconds for the command", "tokens/s", "peak MB", "last id, or loss")
    for label, run_command in commands.items():
        runs = [run_command() for _ in range(repeat_count)]
        result = runs[0].result
        if "ids" in result:
            throughput = format_median_and_range([run.result["tokens_per_s"] for run in runs], 1)
            output = result["ids"][-1]
        else:
            throughput = ""
            output = f"{result['metrics']['loss']:.4f}"
        seconds = format_median_and_range([run.seconds for run in runs], 1)
        print_row(label, seconds, throughput, f"{runs[0].peak_mb:,.0f}", output)


def measure_step_seconds(data_directory: Path, step_count: int, *arguments: object) -> list[float]:
    """Train gpt-tiny and return the duration of each step. `arguments` are overrides, optionally followed by flags."""
    overrides = [f"train.steps={step_count}", "train.val_examples=2", "train.compile=false"]
    with tempfile.TemporaryDirectory() as directory:
        run_lexkiln(
            "pretrain", "gpt-tiny", "--data", data_directory, "--out", directory, "--set", *overrides, *arguments
        )
        return RunDirectory(directory).metrics.compute_step_seconds()


def benchmark_checkpoint_overhead(data_directory: Path) -> None:
    """Measure the time that a checkpoint adds, including the CPU time that its writer takes from later steps."""
    overrides = ["model.hidden=768", "model.heads=12", "train.global_batch=2", "optimizer.kind=adamw"]

    def measure_with_interval(interval: int) -> list[float]:
        seconds = measure_step_seconds(
            data_directory, 4 * CHECKPOINT_INTERVAL, *overrides, f"checkpoint.every={interval}"
        )
        return seconds[CHECKPOINT_INTERVAL:]

    without_checkpoints = measure_with_interval(1000)
    with_checkpoints = measure_with_interval(CHECKPOINT_INTERVAL)
    overhead = CHECKPOINT_INTERVAL * (statistics.mean(with_checkpoints) - statistics.mean(without_checkpoints))
    print_header("4 layers of width 768", "seconds")
    print_row("A step", format_median_and_range(without_checkpoints, 2))
    print_row("What a checkpoint adds", f"{overhead:.2f}")


def benchmark_fork(data_directory: Path, repeat_count: int) -> None:
    """Time one more step of a stopped run as a resume and as a fork."""
    overrides = ["model.hidden=768", "model.heads=12", "train.global_batch=1", "train.val_examples=1"]
    recipe = ["pretrain", "gpt-tiny", "--data", data_directory, "--set", *overrides]
    seconds: dict[str, list[float]] = {"A fork": [], "A resume": []}
    with tempfile.TemporaryDirectory() as directory:
        parent = Path(directory) / "parent"
        run_lexkiln(*recipe, "--out", parent, "--stop-at", 1)
        for step in range(2, 2 + repeat_count):
            fork_flags = ["--fork", parent, "--out", Path(directory) / str(step)]
            seconds["A fork"].append(run_lexkiln(*recipe, *fork_flags, "--stop-at", step).seconds)
            seconds["A resume"].append(run_lexkiln(*recipe, "--out", parent, "--stop-at", step).seconds)
    print_header("4 layers of width 768, with one step and one save", "seconds for the command")
    for label, durations in seconds.items():
        print_row(label, format_median_and_range(durations, 1))


def benchmark_layouts(data_directory: Path) -> None:
    print_header("ranks", "tensor", "ZeRO", "seconds a step of gpt-tiny, on the same cores")
    for world_size, tp_size, zero_stage in LAYOUTS:
        arguments = [f"parallel.tensor={tp_size}", f"parallel.zero={zero_stage}", "--ranks", world_size]
        step_seconds = measure_step_seconds(data_directory, LAYOUT_STEPS, *arguments)
        print_row(world_size, tp_size, zero_stage, format_median_and_range(step_seconds[WARMUP_STEPS:], 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    add_work_option(parser)
    options = parser.parse_args()
    data_directory = prepare_text(options.text, options.work / "bpe")
    benchmark_startup(3 * options.repeats)
    benchmark_inference(options.model, data_directory, options.work, options.repeats)
    benchmark_checkpoint_overhead(data_directory)
    benchmark_fork(data_directory, options.repeats)
    benchmark_layouts(data_directory)


if __name__ == "__main__":
    main()
