"""Configures the real W&B client for offline use, and reads the records that it writes."""

import json
import subprocess
import sys


def build_offline_wandb_environment(directory):
    """Return the environment variables that keep W&B offline and its cache, config and data under `directory`."""
    directory_variables = {f"WANDB_{name}_DIR": str(directory / name) for name in ("CACHE", "CONFIG", "DATA")}
    return directory_variables | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def read_wandb_records(run_directory):
    """Return the records of every offline W&B session in `run_directory`, decoded by W&B's command-line tool."""
    records = []
    for session_directory in sorted(run_directory.glob("wandb/offline-run-*")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", session_directory]
        records += map(json.loads, subprocess.check_output(command).splitlines())
    return records


def extract_wandb_history(records):
    """Return the logged metric rows among `records`."""
    return [record["history"]["item"] for record in records if record["type"] == "history"]
