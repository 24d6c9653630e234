"""The exceptions that end a command with a one-line message and an exit code, instead of a traceback."""

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, the shell's convention for Ctrl-C


class UserError(Exception):
    """The user's command, config or input files are invalid. The message says how to fix them."""

    exit_code = 2


class RunError(Exception):
    """A valid command failed while running, and may succeed if it is repeated."""

    exit_code = 1


class Stopped(KeyboardInterrupt):
    """A run saved a checkpoint and stopped on request. Repeating the command resumes it.

    This is a KeyboardInterrupt so that `except Exception` does not catch it.
    """

    exit_code = 75  # EX_TEMPFAIL

    def __init__(self, message: str, exit_code: int = exit_code) -> None:
        super().__init__(message)
        self.exit_code = exit_code
