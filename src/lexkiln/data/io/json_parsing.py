"""Parses JSON Lines records and JSON arrays of any size, with a limit on their nesting depth."""

import decimal
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from pydantic_core import from_json

from lexkiln.data.io.line_reader import MAX_NESTING_DEPTH, LineReader

_TOO_DEEP_MESSAGE = f"JSON is nested more than {MAX_NESTING_DEPTH} levels deep"
# ijson's C backend crashes the process on an integer that Python refuses to convert.
_MAX_DIGITS = sys.int_info.default_max_str_digits
_LONG_INTEGER = re.compile(rf"[:,\[]\s*+-?[0-9]{{{_MAX_DIGITS + 1}}}")


def describe_json_error(error: ValueError) -> str:
    """Return the message of an error from pydantic-core's parser, with its recursion limit stated as a depth."""
    return str(error).replace("recursion limit exceeded", _TOO_DEEP_MESSAGE)


def parse_jsonl_record(line: bytes) -> dict[str, Any]:
    """Return the JSON object in `line`. Raise UnicodeError if it has undecodable bytes, or else ValueError."""
    try:
        record = from_json(line, cache_strings="keys")
    except ValueError as error:
        line.decode()  # The parser reports invalid UTF-8 as a syntax error.
        reason = describe_json_error(error).partition(" at line")[0]
        if reason == _TOO_DEEP_MESSAGE:
            raise ValueError(reason) from None
        raise ValueError(f"not a complete JSON object ({reason}); JSONL has one object per line") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; JSONL has one object per line")
    return record


class JsonItemParser:
    """Parses JSON incrementally, so the file may be larger than memory.

    It uses ijson's low-level events, because `ijson.items` stores the path of every open value, which takes memory that
    is quadratic in the depth.
    """

    def __init__(self, stream: TextIO, reader: LineReader) -> None:
        self._stream = stream
        self._reader = reader
        self._item_size = 0
        self._token_size = 0
        self._overlap = ""

    def read(self, size: int) -> bytes:
        """Return the next chunk for ijson. It rescans an unfinished string, so chunks grow with the current token."""
        self._reader.check_document_size(self._reader.line_number + 1, self._item_size)
        text = self._stream.read(max(size, self._token_size) if size else 0)
        self._item_size += len(text)
        self._token_size += len(text)
        text_with_overlap = self._overlap + text
        if _LONG_INTEGER.search(text_with_overlap):
            raise self._reader.build_error(
                self._reader.line_number + 1, f"an integer has more than {_MAX_DIGITS} digits"
            )
        self._overlap = text_with_overlap[-2 * _MAX_DIGITS :]
        return text.encode()

    def iter_items(self) -> Iterator[tuple[int, Any]]:
        """Yield each item with its number. Arrays and objects inside an item are left empty, as they are not text."""
        item: Any = None
        item_depth = 0
        key = ""
        for depth, event, value in self._iter_events():
            if depth == 0:
                item_depth = 1 if event in ("start_array", "end_array") else 0
            if depth == item_depth:
                if not event.startswith("end_"):
                    item = value
                if not event.startswith("start_"):
                    self._reader.line_number += 1
                    self._item_size = 0
                    yield self._reader.line_number, item
            elif depth == item_depth + 1 and isinstance(item, dict):
                if event == "map_key":
                    key = value
                elif not event.startswith("end_"):
                    item[key] = value

    def _iter_events(self) -> Iterator[tuple[int, str, Any]]:
        """Yield the depth, name and value of each event. The value of a container's start is an empty container."""
        import ijson

        depth = 0
        try:
            for event, value in ijson.basic_parse(self, multiple_values=True):
                self._token_size = 0
                if event in ("start_map", "start_array"):
                    if depth > MAX_NESTING_DEPTH:
                        raise self._reader.build_error(self._reader.line_number + 1, _TOO_DEEP_MESSAGE)
                    yield depth, event, {} if event == "start_map" else []
                    depth += 1
                else:
                    if event in ("end_map", "end_array"):
                        depth -= 1
                    yield depth, event, value
        except (ijson.JSONError, decimal.InvalidOperation) as error:
            reason = str(error).strip().splitlines()[0]
            raise self._reader.build_error(
                self._reader.line_number + 1, f"not valid JSON, or truncated ({reason})"
            ) from None
