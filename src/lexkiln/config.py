"""Immutable, validated configs, built from YAML files and `key=value` overrides.

Each `Config` subclass is defined next to the code that it configures. In this module, "settings" are the values before
validation, in a flat mapping with dotted keys such as `optimizer.lr`.
"""

import contextlib
import difflib
import importlib.resources
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from lexkiln.config_synonyms import find_equivalent_key
from lexkiln.errors import UserError

_MAX_LISTED_KEYS = 10
_SCIENTIFIC_NOTATION = re.compile(r"[\d.]+[eE]\+?\d\d?")
# Matches the section of a key such as `custom.optimizer_args.T_max`, which holds a keyword argument of a user's code.
CUSTOM_ARGUMENTS_SECTION = re.compile(r"(?:^|\.)custom\.\w+_args\.", re.IGNORECASE)


class FrozenModel(pydantic.BaseModel):
    """An immutable, validated record that rejects unknown fields."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Config(FrozenModel):
    """Settings that users can set. Every field has a description, from which the config reference is generated."""


def get_builtin_config_directory(name: str) -> Path:
    """Return the directory of the built-in recipes for `name`: pretrain, finetune, prepare or baselines."""
    return Path(str(importlib.resources.files("lexkiln.configs") / name))


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """Return the settings in the YAML file at `path`, by dotted key.

    If `as_text`, scalars are returned as they were written. Otherwise YAML reads `4:00:00` as 14400 and `0123` as 83.
    """
    from lexkiln.yaml_files import load_yaml

    document = load_yaml(path, as_text) or {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must contain `key: value` lines, not a list")
    settings: dict[str, Any] = {}
    for key, value in _iter_leaves(document):
        if normalize_key(key) in settings:
            raise UserError(f"{path}: {key} is given twice")
        settings[normalize_key(key)] = value
    return settings


def find_yaml(name: str | Path, builtin_directory: Path) -> Path:
    """Return the file `name` if it exists, or else the recipe of that name in `builtin_directory`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    builtin_names = sorted(recipe_path.stem for recipe_path in builtin_directory.glob("*.yaml"))
    if str(name).lower() in builtin_names:
        return builtin_directory / f"{str(name).lower()}.yaml"
    if path.suffix.lower() in (".yaml", ".yml") or len(path.parts) > 1:
        raise UserError(f"no such file: {name}")
    raise UserError(f"unknown recipe {str(name)!r}; {format_suggestion(str(name), builtin_names)}")


def to_yaml(config: Config) -> str:
    import yaml

    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def normalize_key(key: str) -> str:
    """Return `key` in lower case, except for the name of a keyword argument of a user's code."""
    key = key.strip()
    section = CUSTOM_ARGUMENTS_SECTION.search(key)
    return key[: section.end()].lower() + key[section.end() :] if section else key.lower()


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested mapping `values` as a flat dictionary whose dotted keys start with `prefix`."""
    return dict(_iter_leaves(values, prefix))


def _iter_leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unflatten_dict(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, whose keys are dotted, as nested dictionaries."""
    root: dict[str, Any] = {}
    for key, value in settings.items():
        *section_names, field_name = key.split(".")
        section = root
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[field_name] = value
    return root


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the settings in `overrides`, each of the form `key=value`.

    `null` becomes None. Other values stay strings until the field's type is known, so that `text_key=no` is not read
    as false.
    """
    settings: dict[str, Any] = {}
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator or not key.strip():
            raise UserError(f"--set takes key=value, not {override!r}")
        settings[normalize_key(key)] = None if value == "null" else value
    return settings


def parse_list(value: Any) -> list[str]:
    """Return the items of a setting that is a list, a JSON array, a comma-separated string or None."""
    value = _parse_json_array(value)
    items = value if isinstance(value, list | tuple) else str(value or "").split(",")
    return [text for item in items if (text := str(item).strip())]


def _parse_json_array(value: Any) -> Any:
    """Return the list that `value` encodes, or `value` itself if it is not a JSON array."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def iter_config_fields(config_class: type[Config], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting of `config_class`, including those of its sections."""
    for name, field in config_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from iter_config_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def build_config[ConfigT: Config](
    config_class: type[ConfigT], overrides: Sequence[str] = (), base: Mapping[str, Any] | None = None
) -> ConfigT:
    """Apply `overrides` to the settings in `base`, and validate the result as a `config_class`.

    An invalid setting raises a UserError of one line that names the key.
    """
    fields = dict(iter_config_fields(config_class))
    settings = flatten_dict(base or {}) | parse_overrides(overrides)
    require_known_keys(settings, fields)
    values = {}
    for key, value in settings.items():
        if _is_free_form_entry(key, fields):
            values[key] = value
        elif key in fields:
            values[key] = _coerce_value(key, value, fields[key].annotation)
    try:
        return config_class.model_validate(unflatten_dict(values))
    except pydantic.ValidationError as error:
        raise UserError(_format_validation_error(error, fields)) from None


def require_known_keys(settings: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> None:
    """Raise a UserError with a suggestion if `settings` has a key that is not in `fields`."""
    for key, value in settings.items():
        if key in fields or _is_free_form_entry(key, fields):
            continue
        is_empty_section = value is None and any(field_key.startswith(f"{key}.") for field_key in fields)
        if not is_empty_section:
            raise UserError(f"unknown key {key!r}; {format_key_suggestion(key, list(fields))}")


def _is_free_form_entry(key: str, fields: Mapping[str, FieldInfo]) -> bool:
    """Return True if `key` is inside a field of type `dict`, whose entries have no schema."""
    parent_keys = (key[: dot.start()] for dot in re.finditer(r"\.", key))
    return any(parent in fields and get_origin(fields[parent].annotation) is dict for parent in parent_keys)


def get_union_members(annotation: Any) -> list[Any]:
    """Return the alternatives of the type `annotation`, without `Annotated` metadata and without None."""
    if isinstance(annotation, TypeAliasType):
        return get_union_members(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return get_union_members(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in get_union_members(argument)]
    return [] if annotation is NoneType else [annotation]


def _coerce_value(key: str, value: Any, annotation: Any) -> Any:
    """Normalize `value` for a field of type `annotation`.

    `BF16` becomes `bf16`, `1e4` becomes an integer, and a JSON array becomes a list. A list of strings for a string
    field is joined with commas. YAML's `yes` is rejected as a number, although pydantic would convert it to 1.
    """
    member_types = get_union_members(annotation)
    if isinstance(value, bool) and member_types in ([int], [float]):
        raise UserError(f"{key}={value} should be a number")
    if isinstance(items := _parse_json_array(value), list):
        if any(get_origin(member_type) in (list, tuple) for member_type in member_types):
            return items
        if member_types == [str] and items and all(isinstance(item, str) for item in items):
            return ",".join(items)
    if not isinstance(value, str):
        return value
    if get_origin(annotation) is Literal:
        return value.strip().lower()
    if member_types == [int] and _SCIENTIFIC_NOTATION.fullmatch(value):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _format_validation_error(error: pydantic.ValidationError, known_keys: Collection[str]) -> str:
    """Return one line that describes the first invalid key in `error`."""
    details = error.errors()
    first_detail = details[0]
    if first_detail["type"] == "value_error":  # The messages of our own validators name their keys.
        return str(first_detail["ctx"]["error"])
    location = [str(part) for part in first_detail["loc"]]
    while len(location) > 1 and ".".join(location) not in known_keys:  # A union appends its member's name.
        location.pop()
    key = ".".join(location)
    if first_detail["type"] == "missing":
        return f"{key} is not set"
    expectations = [
        detail["msg"].removeprefix("Input should be ")
        for detail in details
        if list(detail["loc"][: len(location)]) == location
    ]
    return f"{key}={first_detail['input']} should be {' or '.join(expectations)}"


def format_suggestion(name: str, choices: Sequence[str]) -> str:
    """Return a clause that suggests the choice that is closest to `name`, or lists `choices` if none is close."""
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from: {', '.join(choices)}"


def format_key_suggestion(key: str, known_keys: Sequence[str]) -> str:
    """Return a clause that suggests which of `known_keys` was meant by the unknown `key`.

    The candidates are, in order: the equivalent of another library's option, the same name in another section, and a
    similar spelling. If there is none, the clause lists at most `_MAX_LISTED_KEYS` keys.
    """
    if not known_keys:
        return "this command has none"
    name = key.rpartition(".")[2]
    same_name_keys = (known_key for known_key in known_keys if known_key.rpartition(".")[2] == name)
    if suggestion := find_equivalent_key(key, known_keys) or next(same_name_keys, None):
        return f"did you mean {suggestion!r}?"
    section = key.partition(".")[0]
    candidates = [known_key for known_key in known_keys if known_key.partition(".")[0] == section] or known_keys
    if len(candidates) <= _MAX_LISTED_KEYS or difflib.get_close_matches(key, candidates, n=1):
        return format_suggestion(key, candidates)
    closest_keys = difflib.get_close_matches(key, candidates, n=_MAX_LISTED_KEYS, cutoff=0)
    return f"the closest keys are {', '.join(closest_keys)}; --help lists all of them"


def describe_differences(old_settings: Mapping[str, Any], new_settings: Mapping[str, Any]) -> list[str]:
    """Return one clause for each key whose value differs between `old_settings` and `new_settings`."""
    old_values = flatten_dict(old_settings)
    new_values = flatten_dict(new_settings)
    return [
        f"{key} changed from {old_values.get(key)} to {new_values.get(key)}"
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    ]


def get_available_cpu_count() -> int:
    """Return the number of CPUs that this process may use, which Slurm or taskset can limit."""
    affinity_count = os.process_cpu_count() or 1
    # Not every Slurm installation binds its jobs to their CPUs.
    return min(affinity_count, int(os.environ.get("SLURM_CPUS_PER_TASK", affinity_count)))
