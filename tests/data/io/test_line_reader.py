"""Reading lines as UTF-8 bytes, against reading them as text."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.io.files import FileRange
from lexkiln.data.io.line_reader import FileReadConfig, LineReader
from lexkiln.errors import UserError

MAX_LINE_CHARACTERS = 12


def read_lines(path, encoding, iter_lines):
    """Return the lines that `iter_lines` yields for a reader of `path`, or the error message."""
    reader = LineReader(FileRange(path), FileReadConfig(encoding=encoding), Counter())
    reader.max_document_size = MAX_LINE_CHARACTERS
    try:
        return list(iter_lines(reader))
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@given(st.lists(st.sampled_from(["a", "é", "漢字", "🙂🙂", "\x85", "\u2028", "\n", "\r", "\r\n"]), max_size=30))
def test_iter_utf8_lines_matches_iter_lines(encoding, tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes("".join(pieces).encode(encoding))
    expected = read_lines(path, encoding, lambda reader: map(str.encode, reader.iter_lines()))
    assert read_lines(path, encoding, LineReader.iter_utf8_lines) == expected


def test_iter_utf8_lines_removes_byte_order_marks(tmp_path):
    (tmp_path / "a.txt").write_text("\ufeff\ufeffa\n\ufeffb\n\ufeff", "utf-8")
    assert read_lines(tmp_path / "a.txt", "utf-8", LineReader.iter_utf8_lines) == [b"a\n", b"b\n", b"\n"]
