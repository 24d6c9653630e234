"""Renders values, and mappings of them, as aligned `name  value` lines that are safe to print to a terminal."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lexkiln.reporting.formatting import format_number, format_text_table

# Given a field's value and its indented, padded name, a field renderer returns the lines that replace the default.
type FieldRenderer = Callable[[Any, str], Iterable[str]]

INDENT = "  "
_MAX_VALUE_LENGTH = 600
_SIGNIFICANT_DIGITS = 5
_MAX_CONFUSION_CLASSES = 14
_IDEOGRAPHIC_SPACE = "\u3000"


def format_value(value: Any) -> str:
    """Return `value` on one line. Control characters are escaped, so that a corpus cannot control the terminal."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return format_number(value, _SIGNIFICANT_DIGITS)
    if not value:
        return "none"
    text = ", ".join(map(format_value, value)) if isinstance(value, list) else str(value)
    escaped_text = "".join(
        character if character.isprintable() or character == _IDEOGRAPHIC_SPACE else repr(character)[1:-1]
        for character in text[:_MAX_VALUE_LENGTH]
    )
    return f"{escaped_text} ..." if len(text) > _MAX_VALUE_LENGTH else escaped_text


def render_fields(
    fields: Mapping[str, Any], field_renderers: Mapping[str, FieldRenderer] | None = None, indent: str = ""
) -> Iterator[str]:
    """Yield a line for each of `fields`. A nested mapping, or each mapping in a list, is indented below its name.

    A field at any depth whose name is in `field_renderers`, and whose value is a mapping or a list, is rendered by that
    function instead.
    """
    field_renderers = field_renderers or {}
    name_width = max(map(len, fields), default=0)
    for name, value in fields.items():
        label = f"{indent}{format_value(name):{name_width}}"
        if name in field_renderers and isinstance(value, Mapping | list):
            yield from field_renderers[name](value, label)
        elif isinstance(value, Mapping) and value:
            yield label.rstrip()
            yield from render_fields(value, field_renderers, indent + INDENT)
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            for number, item in enumerate(value, 1):
                yield f"{label.rstrip()} {number}"
                item_fields = {key: item_value for key, item_value in item.items() if key != "ids"}
                yield from render_fields(item_fields, field_renderers, indent + INDENT)
        else:
            yield f"{label}  {format_value(value)}"


def get_indent(label: str) -> str:
    return label.removesuffix(label.lstrip())


def render_confusion_matrix(counts: Mapping[str, Mapping[str, int]], label: str) -> Iterator[str]:
    """Yield a table of `counts`, whose outer keys are the true classes and whose inner keys are the predicted ones."""
    if len(counts) > _MAX_CONFUSION_CLASSES:
        yield f"{label}  a matrix of {len(counts):,} classes; use --json to see it"
        return
    yield f"{label.rstrip()} (rows are true classes, columns are predicted classes)"
    rows = [["", *map(format_value, counts)]]
    for true_class, row in counts.items():
        rows.append([format_value(true_class), *(format_number(row.get(name, 0)) for name in counts)])
    for line in format_text_table(rows, right_aligned_columns=range(1, len(rows))):
        yield get_indent(label) + INDENT + line
