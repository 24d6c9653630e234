"""Reads the prompts of `generate` from text files and tables."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.io.files import get_content_suffix
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.conversations import parse_messages, parse_tools
from lexkiln.data.labeled.prediction_inputs import read_located_lines, resolve_input_file, validate_input_text
from lexkiln.data.labeled.tables import TABLE_SUFFIXES, read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
_PROMPT_COLUMNS = ("prompt", "プロンプト", "text", "テキスト")
_MESSAGES_COLUMNS = ("messages", "conversations", "conversation")
_SPREADSHEET_SUFFIXES = {".xlsx", ".xls", ".ods"}  # `read_table` explains how to convert them.


class ChatPrompt(NamedTuple):
    """A conversation that awaits the assistant's reply."""

    messages: list[dict[str, Any]]
    tools: tuple[dict[str, Any], ...] = ()


def read_prompt_file(path: Path, config: ExampleReadConfig, is_chat: bool = False) -> list[str | ChatPrompt]:
    """Return the prompt of each row of a table, or each non-blank line of any other file.

    If `is_chat`, a row may hold a conversation instead of a text.
    """
    resolve_input_file(path)
    if get_content_suffix(path) in TABLE_SUFFIXES | _SPREADSHEET_SUFFIXES:
        prompts = _read_prompt_column(path, config, is_chat)
    else:
        prompts = [line for _, line in read_located_lines(path, config)]
    if not prompts:
        raise UserError(f"{path} contains no prompt")
    return prompts


def _read_prompt_column(path: Path, config: ExampleReadConfig, is_chat: bool) -> list[str | ChatPrompt]:
    """Return the cells of the prompt column. They are not stripped, because a prompt may end with a newline."""
    default_candidates = _MESSAGES_COLUMNS + _PROMPT_COLUMNS if is_chat else _PROMPT_COLUMNS
    candidates = [normalize_name(config.text_key)] if config.text_key else default_candidates

    def find_column(names: Sequence[str]) -> str | None:
        return next((name for name in candidates if name in names), None)

    drop_counts = Counter[str]()
    table = read_table(path, config, drop_counts, lambda names: find_column(names) is not None)
    if not table.column_names:
        return []
    column = find_column(table.column_names)
    if column is None and not is_chat and set(_MESSAGES_COLUMNS) & set(table.column_names):
        raise UserError(f"{path} contains conversations; pass --chat to generate the replies")
    if column is None:
        raise UserError(
            f"{path} has no column {candidates[0]!r}; set text_key to the column of prompts or, if the file has no "
            "header, name its columns: columns=prompt"
        )
    prompts: list[str | ChatPrompt] = []
    for location, row in table.rows:
        with BadRecordHandler(config.bad_records, drop_counts):
            prompt = row.get(column)
            if is_chat and (column in _MESSAGES_COLUMNS or isinstance(prompt, list)):
                prompts.append(_parse_conversation(location, row, column))
                continue
            if not isinstance(prompt, str):
                raise UserError(f"{location}: the column {column!r} contains no text")
            validate_input_text(f"{location}: the column {column!r}", prompt)
            prompts.append(
                ChatPrompt([*_get_system_messages(row), {"role": "user", "content": prompt}]) if is_chat else prompt
            )
    if drop_counts:
        log.warning(f"{path}: read {len(prompts):,} prompt(s), and dropped {drop_counts.total():,} row(s)")
    return prompts


def _get_system_messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the message in the column `system`, if `row` has one."""
    system = row.get("system")
    return [{"role": "system", "content": system}] if isinstance(system, str) and system.strip() else []


def _parse_conversation(location: str, row: dict[str, Any], column: str) -> ChatPrompt:
    """Return the conversation in `column`, without a final reply, so that a file for `finetune sft` can be used."""
    try:
        messages = parse_messages(row.get(column), column)
        tools = parse_tools(row.get("tools"))
    except ValueError as error:
        raise UserError(f"{location}: {error}") from None
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise UserError(f"{location}: the conversation has no user message to reply to")
    return ChatPrompt(messages if messages[0]["role"] == "system" else _get_system_messages(row) + messages, tools)
