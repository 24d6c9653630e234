"""The `lexkiln` program. It prints a command's result to stdout, and everything else to stderr."""

import contextlib
import inspect
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from cyclopts import App, CycloptsError

from lexkiln.cli.display import TqdmLogHandler, render_result
from lexkiln.commands.parser import build_cli_app
from lexkiln.commands.registry import CommandFunction, load_commands
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import INTERRUPTED_EXIT_CODE, RunError, Stopped, UserError
from lexkiln.garbage_collection import postpone_collection

_NONZERO_RANK_ERROR_DELAY_SECONDS = 5
_SIGNAL_EXIT_CODE_BASE = 128
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
_INVALID_PATH_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, or in `sys.argv`. An expected failure exits with one line and no traceback."""
    argv = list(sys.argv[1:] if arguments is None else arguments)
    if argv and argv[0].startswith(("--local_rank=", "--local-rank=")):  # The `deepspeed` launcher inserts this flag.
        del argv[0]
    if arguments is None:
        postpone_collection()
    environment = DistributedEnvironment.from_environment()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    _configure_logging(environment)
    _configure_signals(environment)
    try:
        app = build_cli_app(load_commands(), _run_command)
        _add_config_keys_to_help(app, argv)
        app(argv, exit_on_error=False, print_error=False)
    except KeyboardInterrupt as interrupt:
        sys.exit(interrupt.exit_code if isinstance(interrupt, Stopped) else INTERRUPTED_EXIT_CODE)
    except (UserError, CycloptsError, RunError, OSError) as error:
        if isinstance(error, UserError):  # This is recorded before the other ranks fail because this one has exited.
            environment.write_job_marker("status", str(error.exit_code))
        if environment.rank:
            # The launcher kills all ranks when one exits. If rank 0 has the same error, only it should print it.
            time.sleep(_NONZERO_RANK_ERROR_DELAY_SECONDS)
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        is_user_error = isinstance(error, (UserError, CycloptsError, *_INVALID_PATH_ERRORS))
        sys.exit(UserError.exit_code if is_user_error else RunError.exit_code)


def _configure_logging(environment: DistributedEnvironment) -> None:
    logger = logging.getLogger("lexkiln")
    logger.handlers = [TqdmLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.ERROR if environment.rank else logging.INFO)


def _configure_signals(environment: DistributedEnvironment) -> None:
    if environment.rendezvous_file:
        from lexkiln.launch.local import init_rank_signals

        init_rank_signals()
    elif not environment.has_launcher:
        # Unwinding the stack shuts Ray down. A rank keeps the default action, because a Python handler would not run
        # while it waits in a collective.
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number))


def _add_config_keys_to_help(app: App, argv: Sequence[str]) -> None:
    """If `argv` asks for a command's help, append that command's config keys to it. No other call imports them."""
    if argv and argv[0] in load_commands() and not set(app.help_flags).isdisjoint(argv):
        from lexkiln.cli.config_reference import format_key_help

        app[argv[0]].help_epilogue = format_key_help(argv[0], argv[1:])


def _run_command(function: CommandFunction, *args: Any, as_json: bool = False, **kwargs: Any) -> None:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its default lock is a semaphore, for which Python starts a tracker process.
    with _redirect_stdout_to_stderr() as stdout, _track_job_inputs(function, args, kwargs):
        result = function(*args, **kwargs)
        if DistributedEnvironment.from_environment().rank == 0:
            print(json.dumps(result) if as_json else render_result(result, function.__name__), file=stdout)
    if result.get("passed") is False:
        raise RunError("a check has failed")


def _track_job_inputs(
    function: CommandFunction, args: Sequence[Any], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that records the command's input fingerprints if it runs as a submitted job."""
    from lexkiln.launch.slurm.client import JOB_DIRECTORY_VARIABLE

    if JOB_DIRECTORY_VARIABLE not in os.environ:
        return contextlib.nullcontext()
    from lexkiln.commands.submit_inputs import record_job_inputs

    return record_job_inputs(inspect.signature(function).bind(*args, **kwargs).arguments)


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[TextIO]:
    """Send whatever libraries and child processes print to stderr, and yield a stream for the original stdout."""
    sys.stdout.flush()
    with os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w", encoding="utf-8") as stdout:
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), _STDOUT_DESCRIPTOR)
