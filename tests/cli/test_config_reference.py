"""The config reference, and the config keys in `--help`."""

import pytest

from lexkiln.cli.config_keys import list_baseline_predict_variants, list_config_variants
from lexkiln.cli.config_reference import format_key_help, render_config_reference
from lexkiln.commands.registry import COMMANDS
from lexkiln.config_synonyms import SYNONYMS_BY_KEY


def list_all_fields():
    variants = [variant for command in COMMANDS for variant in list_config_variants(command)]
    return [entry for variant in variants + list_baseline_predict_variants() for entry in variant.fields.items()]


@pytest.mark.slow
def test_config_reference_is_current(pytestconfig):
    page = (pytestconfig.rootpath / "docs/config-reference.md").read_text("utf-8")
    assert page == render_config_reference(), "run: python -m lexkiln.cli.config_reference > docs/config-reference.md"


@pytest.mark.slow
def test_config_fields_have_descriptions():
    assert sorted({key for key, field in list_all_fields() if not field.description}) == []


@pytest.mark.slow
def test_synonyms_refer_to_existing_keys():
    assert SYNONYMS_BY_KEY.keys() - dict(list_all_fields()).keys() == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_key_help_is_empty_only_for_commands_without_keys(command):
    assert bool(format_key_help(command, [])) != ("has no config keys" in COMMANDS[command].__doc__)


def test_key_help_describes_only_named_variant():
    assert "model.cell" in format_key_help("baseline", ["--help"])
    assert "model.cell" not in format_key_help("baseline", ["ngram", "--help"])
