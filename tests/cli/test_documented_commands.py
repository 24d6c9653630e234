"""Every `lexkiln` command in a `sh` block of the documentation parses, and its `--set` keys exist."""

import itertools
import re
import shlex
from pathlib import Path

import pytest

from lexkiln.cli.config_keys import list_baseline_predict_variants, list_config_variants
from lexkiln.commands.parser import parse_command_arguments
from lexkiln.commands.submit_stages import is_cluster_override
from lexkiln.config import parse_overrides, require_known_keys
from lexkiln.errors import UserError
from lexkiln.launch.slurm.pipeline import is_pipeline_file

ROOT = Path(__file__).parents[2]
SHELL_BLOCK = re.compile(r"^ *```sh\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELL_OPERATORS = {">", ">>", "2>", "|", "&&", "&", ";"}


def iter_documented_commands():
    """Yield the arguments of each command. One that is abbreviated with `...` is not a complete command."""
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for block in SHELL_BLOCK.findall(path.read_text("utf-8")):
            for line in block.replace("\\\n", " ").splitlines():
                tokens = shlex.split(line, comments=True) if "lexkiln " in line else []
                for previous, token, index in zip(["&&", *tokens], tokens, itertools.count(1)):
                    if token == "lexkiln" and previous in ("&&", "$", "-m", "--module") and "..." not in tokens:
                        argv = list(itertools.takewhile(lambda token: token not in SHELL_OPERATORS, tokens[index:]))
                        yield pytest.param(argv, id=f"{path.name}: {' '.join(argv)}")


def validate_command_line(argv):
    command, *argv = argv
    if "--help" in [command, *argv]:
        return
    arguments = parse_command_arguments(command, argv)
    overrides = list(arguments["set"])
    if command == "submit":
        command_overrides = [override for override in overrides if not is_cluster_override(override)]
        overrides = list(filter(is_cluster_override, overrides))
        if not is_pipeline_file(arguments["command"][0]):
            validate_command_line([*arguments["command"], *(f"--set={override}" for override in command_overrides)])
    variants = list_config_variants(command)
    if command == "predict":  # The model may be the run of any baseline.
        variants += list_baseline_predict_variants()
    variants = [variant for variant in variants if variant.name in argv[:1]] or variants
    fields = {key: field for variant in variants for key, field in variant.fields.items()}
    require_known_keys(parse_overrides(overrides), fields)


DOCUMENTED_COMMANDS = list(iter_documented_commands())


@pytest.mark.slow
@pytest.mark.parametrize("argv", DOCUMENTED_COMMANDS)
def test_documented_command_parses_with_known_keys(argv):
    validate_command_line(argv)


def test_documented_commands_include_readme_pipeline():
    commands = {parameter.values[0][0] for parameter in DOCUMENTED_COMMANDS}
    assert commands >= {"tokenizer", "prepare", "pretrain", "finetune", "export", "submit"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export run --output model", "--output"),
        ("baseline ngram --data text --out run --set model.cell=gru", "unknown key 'model.cell'"),
        ("submit generate model --set cluster.nodes=1 temprature=0", "did you mean 'temperature'"),
    ],
)
def test_command_line_validation_rejects_invalid_command(command, message):
    with pytest.raises(UserError, match=message):
        validate_command_line(command.split())
