"""Trains a recipe with and without `train.fp8`, and fails if the final validation losses differ by more than 0.02.

Both runs have the same initial weights and batches. Validation uses no FP8, so the losses compare the trained weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import add_work_option, prepare_text, print_header, print_row, run_lexkiln

MAX_LOSS_DIFFERENCE = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--recipe", default="gpt-tiny")
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", help="overrides for both runs")
    add_work_option(parser)
    options = parser.parse_args()
    data_directory = prepare_text(options.text, options.work)
    validation_losses = []
    print_header("train.fp8", "steps", "training loss", "validation loss", "tokens/s")
    for fp8 in ("false", "true"):
        with tempfile.TemporaryDirectory() as directory:
            arguments = ["--data", data_directory, "--out", Path(directory) / "run"]
            overrides = [*options.overrides, f"train.fp8={fp8}"]
            result = run_lexkiln("pretrain", options.recipe, *arguments, "--set", *overrides).result
        validation_losses.append(result["val_loss"])
        losses = (f"{result[name]:.4f}" for name in ("loss", "val_loss"))
        print_row(fp8, result["steps"], *losses, f"{result['tokens_per_s']:,.0f}")
    reference_loss, fp8_loss = validation_losses
    print(f"\nFP8 changes the validation loss by {fp8_loss - reference_loss:+.4f}")
    if not abs(fp8_loss - reference_loss) <= MAX_LOSS_DIFFERENCE:
        sys.exit(f"The difference exceeds {MAX_LOSS_DIFFERENCE}")


if __name__ == "__main__":
    main()
