"""The table of commands. `lexkiln.api` fills it, and the CLI and `submit` derive their grammar from it."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

type CommandFunction = Callable[..., Mapping[str, Any]]

COMMANDS: dict[str, CommandFunction] = {}


def register_command[FunctionT: CommandFunction](function: FunctionT) -> FunctionT:
    """Make `function` the command of the same name. `--help` lists commands in the order of their registration."""
    COMMANDS[function.__name__] = function
    return function


def load_commands() -> Mapping[str, CommandFunction]:
    """Return all commands by name, whether or not `lexkiln.api` has been imported yet."""
    importlib.import_module("lexkiln.api")  # It is a higher layer, and is imported only for its registrations.
    return COMMANDS
