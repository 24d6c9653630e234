"""Files of word vectors: word2vec's text and binary formats, and GloVe's text format."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lexkiln import storage
from lexkiln.data.io.files import FileRange, get_content_suffix
from lexkiln.data.io.line_reader import FileReadConfig, LineReader
from lexkiln.errors import UserError

_BINARY_DTYPE = np.dtype("<f4")
# Any first line, followed by a line with a word and at least three numbers.
_TEXT_FORMAT_PATTERN = re.compile(r".+\n\S+(?: -?\d[\d.e-]*){3,} ?\n")


class _FileContents(NamedTuple):
    header_count: int | None  # The number of vectors according to the header line, if there is one.
    words: list[str]
    vectors: list[np.ndarray]


def write_word_vectors(path: Path, words: Sequence[str], vectors: np.ndarray) -> None:
    """Write `vectors` [len(words), hidden_size] to `path` in word2vec's text format."""
    line_format = "%s" + " %.6g" * vectors.shape[1] + "\n"
    lines = (line_format % (word, *vector.tolist()) for word, vector in zip(words, vectors, strict=True))
    storage.write_text(path, f"{len(words)} {vectors.shape[1]}\n" + "".join(lines))


def is_word_vector_file(path: Path, config: FileReadConfig) -> bool:
    """Return True if `path` contains word vectors. GloVe's files end in .txt, so those are detected by content."""
    suffix = get_content_suffix(path)
    if suffix != ".txt":
        return suffix in (".vec", ".bin")
    return bool(_TEXT_FORMAT_PATTERN.match(LineReader(FileRange(path), config, Counter()).read_head()))


def read_word_vectors(path: Path, config: FileReadConfig) -> tuple[list[str], np.ndarray]:
    """Return the words in `path` and their vectors, of shape [word_count, hidden_size]."""
    reader = LineReader(FileRange(path), config, Counter())
    read_contents = _read_binary_format if get_content_suffix(path) == ".bin" else _read_text_format
    header_count, words, rows = read_contents(reader)
    if not words or header_count not in (None, len(words)):
        detail = f", but its header declares {header_count}" if header_count else ""
        raise UserError(f"{path} contains {len(words):,} vectors{detail}; check that the file is complete")
    vectors = np.stack(rows)
    is_finite = np.isfinite(vectors).all(1)
    if not is_finite.all():
        raise UserError(f"{path}: the vector of {words[is_finite.argmin()]!r} is not finite")
    return words, vectors


def _read_text_format(reader: LineReader) -> _FileContents:
    """Read one word and its vector per line. The header line is optional, because GloVe's files have none."""
    header_count = None
    hidden_size = 0
    words = []
    vectors = []
    for line in filter(str.strip, reader.iter_lines()):
        fields = re.split("[ \t]+", line.strip(" \t\n"))  # Other white space can be part of a word.
        if not hidden_size and len(fields) == 2 and all(map(str.isdecimal, fields)):
            header_count, hidden_size = map(int, fields)
            continue
        hidden_size = hidden_size or max(len(fields) - 1, 1)
        try:
            vectors.append(np.array(fields[1:], np.float32).reshape(hidden_size))
            words.append(fields[0].encode().decode())  # The round trip fails if the word had undecodable bytes.
        except UnicodeError:
            raise reader.build_error(reader.line_number, reader.encoding_error_message) from None
        except ValueError:
            raise reader.build_error(reader.line_number, f"expected a word and {hidden_size} numbers") from None
    return _FileContents(header_count, words, vectors)


def _read_binary_format(reader: LineReader) -> _FileContents:
    """Read a header line, followed by entries of a word, a space and its little-endian fp32 vector."""
    with reader.translate_read_errors(), reader.file_range.open() as file:
        content = file.read()
    header = re.match(rb"(\d+) (\d{1,6})\s*?\n", content)
    if not header:
        raise UserError(
            f"{reader.file_range.path} is not in word2vec's binary format; for a fastText model, pass its .vec file"
        )
    header_count, hidden_size = map(int, header.groups())
    entry_pattern = re.compile(rb"\n?([^ ]+) (.{%d})" % (_BINARY_DTYPE.itemsize * hidden_size), re.DOTALL)
    offset = header.end()
    words = []
    vectors = []
    while entry := entry_pattern.match(content, offset):
        # The original tool can truncate a long word in the middle of a character.
        words.append(entry[1].decode(reader.config.encoding, "replace"))
        vectors.append(np.frombuffer(entry[2], _BINARY_DTYPE))
        offset = entry.end()
    return _FileContents(header_count, words, vectors)
