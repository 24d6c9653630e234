"""Formats the descriptions of the config fields for `--help` and for docs/config-reference.md.

To regenerate that page, run `python -m lexkiln.cli.config_reference > docs/config-reference.md`.
"""

import json
import shutil
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from lexkiln.cli.config_keys import DERIVED, ConfigVariant, list_baseline_predict_variants, list_config_variants
from lexkiln.config import get_union_members
from lexkiln.reporting.formatting import format_markdown_table

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "list", tuple: "list", dict: "mapping"}
# The neural baselines share these sections, so the page lists them once.
_TRAINER_SECTIONS = ("train.", "optimizer.", "parallel.", "checkpoint.", "wandb.", "monitor.", "custom.")
_HELP_INDENT = " " * 6
_MAX_HELP_WIDTH = 120

_INTRODUCTION = """\
# Config reference

This page lists every key that `--set`, a recipe file or the `set` argument of a `lexkiln.api` function takes.
`lexkiln COMMAND --help` prints the same descriptions. The commands `inspect`, `recipes`, `status`, `logs`, `cancel`
and `report` have no keys.

Where a key or its default applies only to some variants of a command, the Default column names them in parentheses. A
default of `derived` is computed from the model, the data or other keys, and `null` means that the key is unset.

The page is generated from the descriptions of the config fields. To update it, run
`python -m lexkiln.cli.config_reference > docs/config-reference.md`."""
_REMARKS_BY_COMMAND = {
    "tokenizer": "",
    "prepare": "The input is text if `--tokenizer` is given, and images otherwise. A `--recipe` replaces the defaults.",
    "pretrain": "`plan`, `verify` and `quickstart` take the same keys. `model.family` selects the variant. The "
    "defaults apply to keys that the recipe does not set; `lexkiln recipes NAME` prints a built-in recipe.",
    "finetune": "`squad2` and `jsquad` have the keys and defaults of `squad`, `pos` those of `ner`, `jglue` those of "
    "`glue`, and every other task of the two benchmarks those of `classify`. For `images`, the keys without a section "
    "configure the preparation of raw images.",
    "export": "These keys apply to a model. Exporting prepared data takes none.",
    "generate": "",
    "predict": "For the run of a baseline, the config reference lists other keys, under `predict with a baseline`.",
    "evaluate": "",
    "baseline": "`lexkiln baseline NAME --help` shows only the keys of that baseline.",
    "submit": "`doctor` takes the same keys. In a cluster config file or a pipeline stage, omit `cluster.`.",
}


@dataclass(frozen=True)
class KeyDescription:
    """One key. `variants_by_default` maps each default to the variants that have it, or to [] if all do."""

    key: str
    type_name: str
    description: str
    variants_by_default: dict[str, list[str]]

    def format_defaults(self, quote: str = "") -> str:
        return "; ".join(
            f"{quote}{default}{quote} ({', '.join(variants)})" if variants else f"{quote}{default}{quote}"
            for default, variants in self.variants_by_default.items()
        )


def describe_keys(variants: Sequence[ConfigVariant]) -> list[KeyDescription]:
    """Return the keys of `variants`, grouped by section. Keys with the same type and description are merged."""
    defaults_by_key: dict[tuple[str, str, str], dict[str, list[str]]] = {}
    for variant in variants:
        for key, field in variant.fields.items():
            if key in variant.defaults:
                default = _format_default(variant.defaults[key])
            elif field.is_required():
                default = "required"
            elif field.default_factory_takes_validated_data:
                default = _format_default(DERIVED)
            else:
                default = _format_default(field.get_default(call_default_factory=True))
            identity = (key, _format_type(field.annotation), " ".join((field.description or "").split()))
            defaults_by_key.setdefault(identity, {}).setdefault(default, []).append(variant.name)
    descriptions = []
    for (key, type_name, description), variants_by_default in defaults_by_key.items():
        for names in variants_by_default.values():
            if len(names) == len(variants):
                names.clear()
        descriptions.append(KeyDescription(key, type_name, description, variants_by_default))
    keys = [description.key for description in descriptions]
    sections = [_get_section(key) for key in keys]
    return sorted(descriptions, key=lambda entry: (sections.index(_get_section(entry.key)), keys.index(entry.key)))


def _get_section(key: str) -> str:
    return key.rpartition(".")[0]


def _format_default(value: Any) -> str:
    if value is DERIVED:
        return "derived"
    is_plain_string = isinstance(value, str) and value.strip() and value.isprintable()
    return value if is_plain_string else json.dumps(value, ensure_ascii=False)


def _format_type(annotation: Any) -> str:
    names: list[str] = []
    for member in get_union_members(annotation):
        if get_origin(member) is Literal:
            names += map(_format_default, get_args(member))
        else:
            names.append(_TYPE_NAMES.get(get_origin(member) or member, "string"))
    return ", ".join(dict.fromkeys(names))


def format_key_help(command: str, argv: Sequence[str]) -> str:
    """Return the keys of `command` as plain text. If `argv` names one of its variants, only that one is described."""
    variants = list_config_variants(command)
    if not variants:
        return ""
    variants = [variant for variant in variants if variant.name in argv[:1]] or variants
    width = min(shutil.get_terminal_size().columns, _MAX_HELP_WIDTH)
    lines = ["Config keys for --set:"]
    if remark := _REMARKS_BY_COMMAND.get(command):
        lines += textwrap.wrap(remark, width, initial_indent="  ", subsequent_indent="  ")
    for entry in describe_keys(variants):
        heading = f"{entry.key} ({entry.type_name}), default: {entry.format_defaults()}"
        lines += textwrap.wrap(heading, width, initial_indent="  ", subsequent_indent="    ")
        lines += textwrap.wrap(entry.description, width, initial_indent=_HELP_INDENT, subsequent_indent=_HELP_INDENT)
    return "\n".join(lines)


def render_config_reference() -> str:
    """Return the content of docs/config-reference.md."""
    paragraphs = [_INTRODUCTION]
    for command, remark in _REMARKS_BY_COMMAND.items():
        paragraphs += [f"## {command}", textwrap.fill(remark, _MAX_HELP_WIDTH)]
        variants = list_config_variants(command)
        if command != "baseline":
            paragraphs.append(_render_key_table(variants))
            continue
        neural_variants = [variant for variant in variants if "parallel.zero" in variant.fields]
        paragraphs += ["### All neural baselines", _render_key_table(neural_variants, _is_trainer_key)]
        for variant in variants:
            paragraphs.append(f"### {variant.name}")
            if variant in neural_variants:
                paragraphs.append("This baseline also takes the keys of [all neural baselines](#all-neural-baselines).")
                paragraphs.append(_render_key_table([variant], lambda key: not _is_trainer_key(key)))
            else:
                paragraphs.append(_render_key_table([variant]))
    paragraphs += [
        "## predict with a baseline",
        "The column names, and the settings of beam search, default to those that the run was trained with.",
        _render_key_table(list_baseline_predict_variants()),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _is_trainer_key(key: str) -> bool:
    return key.startswith(_TRAINER_SECTIONS)


def _render_key_table(variants: Sequence[ConfigVariant], is_included: Callable[[str], bool] = bool) -> str:
    rows = [
        [f"`{entry.key}`", entry.type_name, entry.format_defaults(quote="`"), entry.description]
        for entry in describe_keys(variants)
        if is_included(entry.key)
    ]
    escaped_rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return format_markdown_table(["Key", "Type", "Default", "Description"], escaped_rows)


if __name__ == "__main__":
    print(render_config_reference(), end="")
