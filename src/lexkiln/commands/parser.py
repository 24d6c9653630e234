"""The command-line grammar, derived from the signatures in `lexkiln.api`. The CLI and `submit` both parse with it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from lexkiln.commands.arguments import DataSources, Overrides, Recipe
from lexkiln.commands.registry import CommandFunction, load_commands
from lexkiln.errors import UserError

# The command line has no mappings. --data may be repeated, and --set takes any number of values.
_CLI_ANNOTATIONS: list[tuple[Any, Any]] = [
    (Overrides, Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]),
    (DataSources, list[str]),
    (DataSources | None, list[str] | None),
    (Recipe, str),
    (Recipe | None, str | None),
]
# These may start with a hyphen. --prompt may be repeated.
_FREE_TEXT_ANNOTATIONS = {
    "prompt": Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, json_list=False, show_default=False)],
    "command": Annotated[str, Parameter(allow_leading_hyphen=True)],
}
_JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.", show_default=False)]


def build_cli_app(commands: Mapping[str, CommandFunction], run_command: Callable[..., None]) -> App:
    """Return an app whose commands call `run_command` with the command's function, its arguments, and `as_json`."""
    app = App(
        name="lexkiln",
        help="From a raw corpus to a pre-trained, exported model. Start with `lexkiln quickstart`.",
        help_formatter="plain",
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        suppress_keyboard_interrupt=False,
    )
    for index, (name, function) in enumerate(commands.items()):
        app.command(_wrap_command(function, run_command), name=name, sort_key=index)
    return app


def parse_command_arguments(command: str, argv: Sequence[str]) -> dict[str, Any]:
    """Parse `argv`, the arguments after the name `command`, and return every parameter's value by name."""
    app = build_cli_app({command: load_commands()[command]}, print)
    try:
        _, bound_arguments, _ = app.parse_args([command, *argv], exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise UserError(str(error)) from None
    if "set" not in bound_arguments.signature.parameters:
        raise UserError("--help and --version cannot be submitted as a job")
    bound_arguments.apply_defaults()
    return bound_arguments.arguments


def _wrap_command(function: CommandFunction, run_command: Callable[..., None]) -> Callable[..., None]:
    """Return a function with the docstring of `function`, and with its signature adapted to the command line."""

    def invoke_command(*args: Any, **kwargs: Any) -> None:
        run_command(function, *args, **kwargs)

    parameters = [_adapt_parameter(parameter) for parameter in inspect.signature(function).parameters.values()]
    parameters.append(inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JsonFlag))
    vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    invoke_command.__doc__ = function.__doc__
    return invoke_command


def _adapt_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    if parameter.name in _FREE_TEXT_ANNOTATIONS:
        return parameter.replace(annotation=_FREE_TEXT_ANNOTATIONS[parameter.name])
    for api_annotation, cli_annotation in _CLI_ANNOTATIONS:
        if parameter.annotation == api_annotation:
            return parameter.replace(annotation=cli_annotation)
    return parameter
