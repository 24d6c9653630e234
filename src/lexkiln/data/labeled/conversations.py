"""Reads conversations from a table: lists of messages, prompts with completions, or instructions with responses."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.tables import DataTable, read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
_MAX_MESSAGE_COUNT = 1000  # A template renders the whole history for each reply.
_MESSAGES_COLUMNS = ("messages", "conversations", "conversation")
# The first of these names that a table has is used.
_PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "指示", "質問", "input", "user", "入力")
_CONTEXT_COLUMNS = ("input", "context", "入力", "文脈")
_RESPONSE_COLUMNS = ("completion", "output", "response", "answer", "assistant", "応答", "回答", "出力")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_KEY_ALIASES = {"from": "role", "value": "content"}  # ShareGPT's names


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages in the form that chat templates take. An assistant message whose `weight` is 0 is only context."""

    source_location: str
    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def content(self) -> str:
        """The model's input, so that two replies to one prompt are never on both sides of a split."""
        inputs = (message for message in self.messages if message["role"] != "assistant" or message.get("weight") == 0)
        return "\t".join(normalize_name(message["content"]) for message in inputs)


class _Columns(NamedTuple):
    prompt: str | None  # Without a `response`, it has the whole conversation.
    context: str | None
    response: str | None
    system: str | None


def read_conversations(path: Path, config: ExampleReadConfig, drop_counts: Counter[str]) -> list[Conversation]:
    """Return the conversations in the table at `path`, and count dropped rows by reason in `drop_counts`."""
    table = read_table(path, config, drop_counts, lambda names: _find_columns(names, config) is not None)
    if not table.column_names:
        return []
    columns = _find_columns(table.column_names, config)
    if columns is None:
        column_names = ", ".join(repr(name[:30]) for name in table.column_names[:12])
        raise UserError(
            f"{path}: among {column_names} there is neither a column `messages`, nor a prompt and a response; "
            "set text_key to the prompts, label_key to the responses, and pair_key to any context. "
            "If the file has no header, name its columns: columns=prompt,completion"
        )
    _reject_unread_history(table)
    if len(table.column_names) > len(used_columns := list(filter(None, columns))):
        log.info(f"{path}: reading the columns {', '.join(used_columns)}")
    conversations = []
    bad_record_handler = BadRecordHandler(config.bad_records, drop_counts)
    for location, row in table.rows:
        with bad_record_handler:
            try:
                conversations.append(Conversation(location, _parse_row(row, columns), parse_tools(row.get("tools"))))
            except ValueError as error:
                raise UserError(f"{location}: {error}; set bad_records=skip to drop such rows") from None
    return conversations


def _find_columns(names: Sequence[str], config: ExampleReadConfig) -> _Columns | None:
    """Return the columns among `names` that form a conversation, or None if they do not form one."""
    keys = (config.text_key, config.pair_key, config.label_key)
    explicit_prompt, explicit_context, explicit_response = (key and normalize_name(key) for key in keys)
    unused_names = set(names) - {explicit_prompt, explicit_context, explicit_response}
    if not {explicit_prompt, explicit_context, explicit_response} - {None} <= set(names):
        return None

    def take_column(candidates: Sequence[str]) -> str | None:
        name = next((name for name in candidates if name in unused_names), None)
        unused_names.discard(name or "")
        return name

    system = take_column(_SYSTEM_COLUMNS)
    if not any(keys) and (messages := take_column(_MESSAGES_COLUMNS)):
        return _Columns(messages, None, None, system)
    prompt = explicit_prompt or take_column((*_PROMPT_COLUMNS, *_MESSAGES_COLUMNS))
    response = explicit_response or take_column(_RESPONSE_COLUMNS)
    if not prompt or not (response or explicit_prompt):
        return None
    return _Columns(prompt, explicit_context or take_column(_CONTEXT_COLUMNS), response, system)


def _reject_unread_history(table: DataTable) -> None:
    for location, row in table.rows:
        if row.get("history") not in (None, "", "[]", []):
            raise UserError(f"{location}: earlier turns in the column `history` are not read; use a list of `messages`")


def _parse_row(row: Mapping[str, Any], columns: _Columns) -> tuple[dict[str, Any], ...]:
    """Return the messages of `row`, or raise ValueError."""
    prompt = row.get(columns.prompt or "")
    context = _parse_content(row.get(columns.context or ""))
    if columns.response is None:
        messages = parse_messages(prompt, columns.prompt)
    else:
        if isinstance(prompt, list):  # Only the completion is trained on, even if the prompt has earlier replies.
            messages = [_exclude_from_loss(message) for message in parse_messages(prompt, columns.prompt)]
        elif parts := [text for text in (_parse_content(prompt), context) if text.strip()]:
            messages = [{"role": "user", "content": "\n\n".join(parts)}]
        else:
            raise ValueError(f"the column {columns.prompt!r} is empty")
        response = row.get(columns.response)
        is_text = not isinstance(response, list)
        messages += parse_messages(
            [{"role": "assistant", "content": response}] if is_text else response, columns.response
        )
    messages[0] = _exclude_from_loss(messages[0])  # A greeting that opens a conversation has no prompt.
    system = _parse_content(row.get(columns.system or ""))
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
        raise ValueError("the conversation has no assistant reply to train on")
    return tuple(messages)


def _exclude_from_loss(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def parse_messages(value: Any, column: str | None) -> list[dict[str, Any]]:
    """Return the messages in `value`, a list or its JSON text from the column `column`, or raise ValueError."""
    messages = _parse_json_cell(value)
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'the column {column!r} is not a JSON list such as [{{"role": "user", "content": "Hi"}}]')
    if len(messages) > _MAX_MESSAGE_COUNT:
        raise ValueError(f"the conversation has {len(messages):,} messages, and the limit is {_MAX_MESSAGE_COUNT:,}")
    return list(map(_parse_message, messages))


def _parse_message(raw_message: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet gives every message all keys of any message, with null values.
    message = {normalize_name(key): value for key, value in raw_message.items() if value is not None}
    message = {_KEY_ALIASES.get(key, key): value for key, value in message.items()}
    role = normalize_name(str(message.get("role", "")))
    message["role"] = role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"a message has the role {role[:30]!r}, expected system, user, assistant or tool")
    if "content" not in message and role != "assistant":
        raise ValueError(f"a {role} message has no `content`")
    message["content"] = _parse_content(message.get("content"))
    if tool_calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_parse_tool_call, _parse_objects(tool_calls, "tool_calls")))
    if role == "assistant" and not (message["content"].strip() or tool_calls):
        raise ValueError("the assistant's reply is empty")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message has the weight {message['weight']!r}, expected 0 or 1")
    return dict(sorted(message.items()))  # The data's fingerprint must not depend on the order of the keys.


def _parse_content(value: Any) -> str:
    """Return a text, a number or a list of text parts as one string, and a missing value as an empty one."""
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in value]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError("a message has a part that is not text")
        return "".join(map(str, parts))
    if isinstance(value, dict | bytes):
        raise ValueError(f"expected a text, got {str(value)[:40]}")
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, default=str)


def _parse_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Return `call` with its arguments as an object, which templates expect. OpenAI's files have a JSON string."""
    function = call.get("function")
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": _parse_json_cell(function["arguments"])}}


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Return the function schemas in `value`, a list or its JSON text, or raise ValueError."""
    return tuple(_parse_objects(value, "tools")) if value else ()


def _parse_objects(value: Any, name: str) -> list[dict[str, Any]]:
    objects = _parse_json_cell(value)
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise ValueError(f"`{name}` is not a JSON list of objects")
    return objects


def _parse_json_cell(value: Any) -> Any:
    """Return the value that `value` encodes if it is a string of JSON, as in a CSV file, and otherwise `value`."""
    try:
        return from_json(value) if isinstance(value, str) else value
    except ValueError:
        return value
