"""Compares the step time and the total time of `lexkiln finetune` with those of transformers' Trainer.

Steps are timed after the first third of the run, to exclude compilation. With `--steps 0`, the commands only
evaluate a model that is already fine-tuned.
"""

import argparse
import statistics
import tempfile

from harness import Measurement, print_header, print_row, run_lexkiln, run_peer

from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.run_directory import RunDirectory

# The row label and the flags of peer_finetune.py, by --peers choice.
PEERS = {
    "default": ("Trainer, padded to the full length", []),
    "best": ("Trainer, padded to the longest row", ["--best"]),
    "compiled": ("The same, compiled", ["--best", "--compile"]),
}


def print_result(label: str, run: Measurement, step_seconds: float | None) -> None:
    scores = ", ".join(f"{metric} {value:.4g}" for metric, value in run.result["metrics"].items())
    print_row(label, f"{step_seconds:.3g}" if step_seconds else "", f"{run.seconds:.0f}", scores, f"{run.peak_mb:,.0f}")


def benchmark_peers(options: argparse.Namespace) -> None:
    arguments = [options.task, options.model, options.data, "--steps", options.steps]
    if options.batch:
        arguments += ["--batch", options.batch]
    for name in options.peers:
        label, flags = PEERS[name]
        run = run_peer("peer_finetune.py", *arguments, *flags)
        print_result(label, run, run.result.get("step_seconds"))


def benchmark_lexkiln(options: argparse.Namespace) -> None:
    arguments = [options.task, "--model", options.model, "--data", options.data]
    if not options.steps:
        print_result("lexkiln", run_lexkiln("evaluate", *arguments), None)
        return
    overrides = [f"train.steps={options.steps}"]
    if options.batch:
        overrides.append(f"train.global_batch={options.batch}")
    with tempfile.TemporaryDirectory() as directory:
        run = run_lexkiln("finetune", *arguments, "--out", directory, "--set", *overrides)
        step_seconds = RunDirectory(directory).metrics.compute_step_seconds()
    warmup_steps = options.steps // 3 + 1
    print_result("lexkiln", run, statistics.mean(step_seconds[warmup_steps:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="squad, or a GLUE classification task")
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    PretrainedModelSource(options.model)  # downloads the model, so that no measurement includes the download
    print_header(options.task, "seconds a step", "whole command", "score", "peak MB")
    benchmark_peers(options)
    benchmark_lexkiln(options)


if __name__ == "__main__":
    main()
