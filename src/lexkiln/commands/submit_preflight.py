"""Validates a command that will run later, possibly on files that earlier stages have yet to write."""

import annotationlib
import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lexkiln import hub
from lexkiln.commands.baseline import validate_baseline
from lexkiln.commands.doctor import validate_doctor
from lexkiln.commands.evaluate import validate_evaluate
from lexkiln.commands.export import validate_export
from lexkiln.commands.finetune import validate_finetune
from lexkiln.commands.generate import validate_generate
from lexkiln.commands.inspect import validate_inspect
from lexkiln.commands.plan import validate_plan
from lexkiln.commands.predict import validate_predict
from lexkiln.commands.prepare import validate_prepare
from lexkiln.commands.pretrain import validate_pretrain
from lexkiln.commands.quickstart import validate_quickstart
from lexkiln.commands.recipes import validate_recipes
from lexkiln.commands.report import validate_report
from lexkiln.commands.submit_inputs import get_argument_values
from lexkiln.commands.tokenizer import validate_tokenizer
from lexkiln.commands.validation import ValidationContext
from lexkiln.commands.verify import validate_verify
from lexkiln.errors import UserError
from lexkiln.training.run_directory import locate_checkpoint

VALIDATORS: dict[str, Callable[..., object]] = {
    "baseline": validate_baseline,
    "doctor": validate_doctor,
    "evaluate": validate_evaluate,
    "export": validate_export,
    "finetune": validate_finetune,
    "generate": validate_generate,
    "inspect": validate_inspect,
    "plan": validate_plan,
    "predict": validate_predict,
    "prepare": validate_prepare,
    "pretrain": validate_pretrain,
    "quickstart": validate_quickstart,
    "recipes": validate_recipes,
    "report": validate_report,
    "tokenizer": validate_tokenizer,
    "verify": validate_verify,
}
_PATH_PARAMETERS = ("out", "cluster")
_MODEL_PARAMETERS = ("model", "run", "tokenizer", "init", "extend")


def run_preflight_checks(
    command: str,
    arguments: Mapping[str, Any],
    world_size: int,
    pending_outputs: Sequence[Path],
    pending_baselines: Mapping[Path, str] | None = None,
) -> object:
    """Call the validation function of `command` with those of `arguments` that it declares, and return its result.

    `pending_outputs` are the paths that earlier stages will have written when the command starts.
    """
    context = ValidationContext(
        world_size=world_size,
        is_preflight=True,
        pending_outputs=pending_outputs,
        pending_baselines=pending_baselines or {},
    )
    values = {**arguments, "overrides": arguments["set"], "context": context}
    values |= {name: Path(arguments[name]).expanduser() for name in _PATH_PARAMETERS if arguments.get(name)}
    declared_values = {name: values[name] for name in list_validator_parameters(command) if name in values}
    result = VALIDATORS[command](**declared_values)
    for name in get_argument_values(arguments, _MODEL_PARAMETERS):
        _require_plausible_model_name(name, context)
    return result


def list_validator_parameters(command: str) -> list[str]:
    # The annotations are not evaluated, because some name classes that are imported only for type checking.
    return list(inspect.signature(VALIDATORS[command], annotation_format=annotationlib.Format.STRING).parameters)


def _require_plausible_model_name(name: str, context: ValidationContext) -> None:
    """Raise a UserError unless `name` exists, will be written by an earlier stage, or may be a Hugging Face name."""
    if context.is_pending(name) or locate_checkpoint(name)[0].directory.exists():
        return
    matches = difflib.get_close_matches(name, [path.name for path in context.pending_outputs], n=1)
    is_misspelled_output = bool(matches) and abs(len(matches[0]) - len(name)) <= 1
    if is_misspelled_output or not hub.is_possible_name(name):
        suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
        raise UserError(f"{name} does not exist, and no earlier stage writes it{suggestion}")
