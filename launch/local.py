"""Starts this machine's ranks of a command with DeepSpeed's launcher, and ensures that no rank outlives the command.

`lexkiln --help` imports this module, so it imports pydantic and torch only inside functions.
"""

import base64
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from lexkiln.distributed.environment import RENDEZVOUS_FILE_VARIABLE, DistributedEnvironment
from lexkiln.errors import INTERRUPTED_EXIT_CODE, RunError, Stopped, UserError
from lexkiln.file_locks import supports_flock
from lexkiln.training.fault_tolerance.graceful_stop import STOP_SIGNALS, install_signal_handler, is_repeated_sigint

if TYPE_CHECKING:
    from lexkiln.training.config import DeviceType

_PR_SET_PDEATHSIG = 1
_SHARED_MEMORY_DIRECTORY = "/dev/shm"


def resolve_world_size(requested_ranks: int | None) -> int:
    """Return the value of `--ranks`, or else the world size of this process's launcher, or else 1."""
    environment = DistributedEnvironment.from_environment()
    if requested_ranks is not None and requested_ranks < 1:
        raise UserError(f"--ranks must be at least 1, not {requested_ranks}")
    if environment.has_launcher and requested_ranks not in (None, environment.world_size):
        raise UserError(
            f"--ranks {requested_ranks} contradicts the launcher, which started {environment.world_size} ranks"
        )
    return requested_ranks or environment.world_size


def run_on_ranks(
    train_rank: Callable[[DistributedEnvironment], object],
    *,
    world_size: int,
    device: DeviceType,
    command: str,
    options: Mapping[str, Any],
    overrides: Sequence[str],
) -> None:
    """Run `train_rank` on each of `world_size` ranks, and return when it has finished.

    If this process already is one of those ranks, it calls `train_rank` itself. Otherwise it starts ranks that run
    `lexkiln <command>` with `options` and `overrides`, and each of those arrives at this function again. `options` maps
    a flag's name to a value, to a list of values, to None to omit the flag, or to settings that are passed as a file.
    """
    environment = DistributedEnvironment.from_environment()
    if world_size == environment.world_size:
        train_rank(environment)
        return
    from lexkiln.config import parse_overrides

    recipe = options.get("recipe")
    recipe_settings = recipe if isinstance(recipe, Mapping) else {}
    require_importable_references({**recipe_settings, **parse_overrides(overrides)})
    from lexkiln.training.device import choose_device

    device_type = choose_device(device, DistributedEnvironment(world_size=world_size, local_world_size=world_size)).type
    with tempfile.TemporaryDirectory(prefix="lexkiln-") as directory:
        flags = _format_flags({**options, "set": list(overrides)}, Path(directory))
        launch_local_ranks(world_size, device_type, [command, *flags])


def require_importable_references(settings: Mapping[str, Any]) -> None:
    """Raise a UserError if a value in `settings` refers to a Python object that no other process can import."""
    from lexkiln.config import parse_list
    from lexkiln.references import is_process_local

    for key, value in settings.items():
        if reference := next(filter(is_process_local, parse_list(value)), None):
            raise UserError(
                f"{key} is the object {reference.rpartition(':')[2]}, which exists only in this process and cannot be "
                "passed to ranks or to a job; pass a class or function that is defined at the top level of an "
                "imported module, or FILE.py:Name"
            )


def _format_flags(options: Mapping[str, Any], directory: Path) -> list[str]:
    """Return `options` as command-line flags. A mapping is written to a YAML file in `directory`.

    Names and values are joined with `=`, so that a value that starts with a dash is not parsed as a flag.
    """
    flags = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            path = directory / f"{name}.yaml"
            path.write_text(json.dumps(value, ensure_ascii=False, indent=2), "utf-8")  # JSON is valid YAML.
            flags.append(f"--{name}={path}")
        elif isinstance(value, list):
            flags += [f"--{name}={item}" for item in value]
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


def launch_local_ranks(
    rank_count: int, device_type: str, argv: Sequence[str], stdout: int = subprocess.DEVNULL
) -> None:
    """Run `lexkiln <argv>` on `rank_count` ranks. By default their stdout is discarded, as the caller has its own."""
    with create_rendezvous_directory() as directory:
        command = build_launcher_command(rank_count, device_type, ["lexkiln", *argv])
        exit_code = run_launcher(command, device_type, f"{directory}/ranks", stdout)
    if exit_code in (Stopped.exit_code, INTERRUPTED_EXIT_CODE):
        raise Stopped("the ranks were stopped", exit_code)
    if exit_code:
        error_class = UserError if exit_code == UserError.exit_code else RunError
        raise error_class(f"a rank exited with status {exit_code}")


def create_rendezvous_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary directory for the rendezvous file of one node's ranks, which torch locks with `flock`."""
    parent = None if supports_flock(Path(tempfile.gettempdir())) else _SHARED_MEMORY_DIRECTORY
    return tempfile.TemporaryDirectory(prefix="lexkiln-", dir=parent)


def build_launcher_command(
    ranks_per_node: int, device_type: str, module_argv: Sequence[str], node_rank: int = 0, node_count: int = 1
) -> list[str]:
    """Return the command that runs `python -m <module_argv>` on the ranks of the node `node_rank`."""
    # The launcher overwrites CUDA_VISIBLE_DEVICES with the ids that it is given, so it is given those of this job.
    # For the other nodes, it uses only the number of ids.
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") if device_type == "cuda" else None
    device_ids = visible_devices.split(",")[:ranks_per_node] if visible_devices else list(range(ranks_per_node))
    if len(device_ids) < ranks_per_node:
        raise UserError(f"{ranks_per_node} ranks need as many GPUs, but CUDA_VISIBLE_DEVICES lists {len(device_ids)}")
    world_info = {f"node-{index}": device_ids for index in range(node_count)}
    encoded_world_info = base64.urlsafe_b64encode(json.dumps(world_info).encode()).decode()
    flags = [
        "--log_level=critical",
        "--no_local_rank",
        f"--node_rank={node_rank}",
        f"--world_info={encoded_world_info}",
    ]
    return [sys.executable, "-m", "deepspeed.launcher.launch", *flags, "--module", *module_argv]


def run_launcher(command: Sequence[str], device_type: str, rendezvous_file: str, stdout: int | None = None) -> int:
    """Run the launcher `command`, and return the exit code of the first rank that failed, or 0.

    A stop signal to this process is forwarded to the ranks. A repeated SIGINT kills them.
    """
    environment_variables = os.environ | {
        "DS_ACCELERATOR": device_type,
        # A file in the working directory must not shadow a library in the ranks when it does not in this process.
        "PYTHONSAFEPATH": "1",
        RENDEZVOUS_FILE_VARIABLE: rendezvous_file,
    }
    launcher = subprocess.Popen(
        command, env=environment_variables, stdout=stdout, process_group=0, preexec_fn=_init_launcher_signals
    )
    received_signals: list[int] = []

    def forward_signal(signal_number: int, _: FrameType | None) -> None:
        should_kill = is_repeated_sigint(signal_number, received_signals)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL if should_kill else signal_number)
        received_signals.append(signal_number)

    try:
        with install_signal_handler(forward_signal):
            exit_code = launcher.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
    if exit_code and received_signals:
        return INTERRUPTED_EXIT_CODE if signal.SIGINT in received_signals else Stopped.exit_code
    return exit_code


def _init_launcher_signals() -> None:
    """Block the stop signals, on which the launcher would kill any rank that needs over 30 seconds to save."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _set_parent_death_signal(signal.SIGKILL)


def init_rank_signals() -> None:
    """Unblock the stop signals in a rank that `run_launcher` started, which inherits the launcher's signal mask."""
    _set_parent_death_signal(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _set_parent_death_signal(signal_number: signal.Signals) -> None:
    """Ask the kernel to send `signal_number` to this process when its parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))
