"""The argument types of `lexkiln.api`, and the conversion of Python values to the settings that commands take.

`lexkiln --help` imports this module, so it imports pydantic only inside functions.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lexkiln.errors import UserError

DataSources = str | Path | Sequence[str | Path] | Mapping[Any, float]  # A mapping gives each directory's weight.
Recipe = str | Path | Mapping[str, Any]
Overrides = str | Sequence[str] | Mapping[str, Any]


def normalize_recipe(recipe: Recipe) -> Recipe:
    """Return a name or a path unchanged, and a mapping as JSON-serializable settings by dotted key."""
    return _normalize_settings(recipe) if isinstance(recipe, Mapping) else recipe


def normalize_overrides(overrides: Overrides) -> list[str]:
    """Return `overrides` as the `key=value` strings of `--set`, in which form they can be passed to ranks and jobs."""
    if isinstance(overrides, Mapping):
        return [
            f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for key, value in _normalize_settings(overrides).items()
        ]
    items = [overrides] if isinstance(overrides, str) else list(overrides)
    for item in items:
        if not isinstance(item, str):
            raise UserError(f"set takes a mapping or strings of the form key=value, not {item!r}")
    return items


def _normalize_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in _iter_settings(values, ""):
        if key in settings:
            raise UserError(f"{key} is given twice")
        settings[key] = value
    return settings


def _iter_settings(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    from lexkiln.config import CUSTOM_ARGUMENTS_SECTION, normalize_key

    for name, value in values.items():
        key = normalize_key(f"{prefix}{name}")
        if CUSTOM_ARGUMENTS_SECTION.search(key):
            yield key, _encode_custom_argument(key, value)
        elif isinstance(value, Mapping):
            yield from _iter_settings(value, f"{key}.")
        else:
            yield key, _convert_value(value)


def _encode_custom_argument(key: str, value: Any) -> str:
    """Return `value` as JSON. These values are parsed as JSON later, so the string "123" has to be quoted."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_convert_path_or_array)
    except TypeError, ValueError:
        raise UserError(
            f"{key} has a value of type {type(value).__name__}, which cannot be stored with the run; "
            "use numbers, strings, booleans, None, lists and mappings"
        ) from None


def _convert_path_or_array(value: Any) -> Any:
    """Return a path as a string, and a NumPy or torch value as a number or a list. Raise TypeError otherwise."""
    return value.tolist() if _is_array(value) else os.fspath(value)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "tolist")


def _convert_value(value: Any) -> Any:
    """Return `value` as a JSON-serializable value. A user's class, function or instance becomes a reference."""
    if isinstance(value, os.PathLike) or _is_array(value):
        return _convert_path_or_array(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_convert_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _convert_value(item) for key, item in value.items()}
    from lexkiln.references import make_reference

    return make_reference(value)
