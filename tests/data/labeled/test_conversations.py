"""Every supported layout of a conversation file gives the same messages."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.conversations import read_conversations
from lexkiln.errors import UserError

USER = {"role": "user", "content": "Translate.\n\n猫"}
REPLY = {"role": "assistant", "content": "cat"}


def read_messages(path, drop_counts=None, **settings):
    conversations = read_conversations(
        path, ExampleReadConfig(**settings), Counter() if drop_counts is None else drop_counts
    )
    return [list(conversation.messages) for conversation in conversations]


def write_rows(directory, *rows):
    path = directory / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY], "id": 1},
        {"messages": json.dumps([USER, REPLY])},
        {"Conversations": [{"from": "Human", "value": USER["content"]}, {"from": "gpt", "value": "cat"}]},
        {"messages": [USER | {"content": [{"type": "text", "text": USER["content"]}]}, REPLY | {"name": None}]},
        {"prompt": USER["content"], "completion": "cat"},
        {"prompt": [USER], "completion": [REPLY]},
        {"instruction": "Translate.", "input": "猫", "output": "cat"},
        {"instruction": "Translate.", "context": "猫", "response": "cat", "category": "words"},
        {"instruction": USER["content"], "input": "", "output": "cat", "system": "", "history": []},
        {"input": USER["content"], "output": "cat"},
        {"指示": "Translate.", "入力": "猫", "応答": "cat"},
    ],
)
def test_read_conversations_accepts_common_layouts(row, tmp_path):
    assert read_messages(write_rows(tmp_path, row)) == [[USER, REPLY]]


def test_read_conversations_reads_spreadsheet_export_with_named_columns(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes('\ufeffOur data\r\n\r\nAsk;Reply\r\n"Translate.\r\n\r\n猫";cat\r\n;\r\n'.encode())
    assert read_messages(path, text_key="ask", label_key="reply") == [[USER, REPLY]]


def test_read_conversations_removes_null_keys_of_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"messages": [USER, REPLY | {"weight": 1}]}]), tmp_path / "rows.parquet")
    assert read_messages(tmp_path / "rows.parquet") == [[USER, REPLY | {"weight": 1}]]


def test_read_conversations_trains_only_on_completion(tmp_path):
    path = write_rows(tmp_path, {"system": "Be brief.", "prompt": [USER, REPLY, USER], "completion": [REPLY]})
    system = {"role": "system", "content": "Be brief."}
    assert read_messages(path) == [[system, USER, REPLY | {"weight": 0}, USER, REPLY]]


def test_read_conversations_parses_tool_call_arguments(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    ((_, message),) = read_messages(write_rows(tmp_path, {"messages": [USER, call]}))
    assert message["tool_calls"] == [{"function": {"name": "f", "arguments": {"x": 1}}}]


@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([USER], "no assistant reply"),
        ([USER, REPLY | {"content": " "}], "reply is empty"),
        ([USER | {"role": "asistant"}, REPLY], "the role 'asistant'"),
        ([USER | {"content": [{"type": "image"}]}, REPLY], "not text"),
        ([USER, REPLY | {"weight": 0.5}], "weight 0.5"),
        ("Hello", "not a JSON list"),
        ([USER, REPLY] * 501, "limit is 1,000"),
    ],
)
def test_read_conversations_rejects_or_counts_bad_row(messages, expected_error, tmp_path):
    path = write_rows(tmp_path, {"messages": [USER, REPLY]}, {"messages": messages})
    with pytest.raises(UserError, match=f"line 2: .*{expected_error}"):
        read_messages(path)
    drop_counts = Counter()
    assert read_messages(path, drop_counts, bad_records="skip") == [[USER, REPLY]]
    assert drop_counts == {"bad_record": 1}
