"""Support for commands that a W&B agent starts as the trials of a sweep."""

import os
from pathlib import Path


def get_sweep_trial_id() -> str | None:
    """Return the W&B run id that the agent assigned to this trial, or None outside a sweep."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def get_trial_directory(output_directory: Path) -> Path:
    """Return this trial's subdirectory of `output_directory`, or `output_directory` itself outside a sweep.

    All trials run the same command, and so have the same `--out`. A path that already ends in the id is unchanged.
    """
    trial_id = get_sweep_trial_id()
    return output_directory / trial_id if trial_id and output_directory.name != trial_id else output_directory
