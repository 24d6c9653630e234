"""Reads a text file line by line, and reports each error with its file and line number."""

import codecs
import contextlib
import io
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from pydantic import Field, PositiveInt, field_validator

from lexkiln.config import Config
from lexkiln.data.io.bad_records import BAD_RECORD_DROP_REASON, BadRecordHandler, BadRecordPolicy
from lexkiln.data.io.decompression import DECOMPRESSION_ERRORS, is_io_failure
from lexkiln.data.io.files import FileRange
from lexkiln.errors import UserError

# The limit for JSON values and XML elements. pydantic-core's JSON parser has the same limit built in.
MAX_NESTING_DEPTH = 200
_HEAD_CHARACTERS = 1 << 16


class FileReadConfig(Config):
    """Settings that apply to every text input file."""

    encoding: str = Field(
        "utf-8",
        description="The text encoding of the input files: any Python codec, such as cp932 or utf-16. "
        "It is never detected automatically.",
    )
    bad_records: BadRecordPolicy = Field(
        "fail",
        description="With `fail`, an invalid record stops the command; with `skip`, it is dropped and counted. "
        "A corrupt or truncated compressed file always stops the command.",
    )
    max_document_mb: PositiveInt = Field(
        256, description="The maximum size of one document, record or line in megabytes. A larger one is an error."
    )

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"encoding={name} is not a text encoding; try utf-8, cp932 or utf-16") from None
        return codecs.lookup(name).name.removesuffix("-sig")


class LineReader:
    """Makes one pass over `file_range`, and counts the dropped records by reason in `drop_counts`.

    A `record_number` starts at 1 and counts `location_unit`s: lines, unless a subclass sets rows, items or records.
    """

    location_unit = "line"

    def __init__(self, file_range: FileRange, config: FileReadConfig, drop_counts: Counter[str]) -> None:
        self.file_range = file_range
        self.config = config
        self.drop_counts = drop_counts
        self.max_document_size = config.max_document_mb << 20
        self.line_number = 0
        self.encoding_error_message = (
            f"not {config.encoding} text; set encoding (cp932 for Shift_JIS, utf-16, cp1252, ...)"
        )
        self._bad_record_handler = BadRecordHandler(config.bad_records)  # `record_drop` does the counting.

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """Yield a text stream in which undecodable bytes are surrogates.

        They raise an error only when their document is encoded, at which point their line number is known.
        """
        encoding = "utf-8-sig" if self.config.encoding == "utf-8" else self.config.encoding
        with (
            self.translate_read_errors(),
            io.TextIOWrapper(self.file_range.open(), encoding, "surrogateescape") as stream,
        ):
            yield stream

    @contextlib.contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Raise decoding and decompression errors as a UserError with the location. I/O errors propagate."""
        try:
            yield
        except UnicodeError:
            raise self.build_error(self.line_number + 1, self.encoding_error_message) from None
        except DECOMPRESSION_ERRORS as error:
            if is_io_failure(error):
                raise
            raise self.build_error(self.line_number + 1, f"the file is corrupt or truncated ({error})") from None

    def build_error(self, record_number: int, message: str) -> UserError:
        """Return a UserError that has the location of `record_number` before `message`."""
        if self.location_unit == "line":
            location = self.file_range.format_location(record_number)
        else:
            location = f"{self.file_range.path}, {self.location_unit} {record_number}"
        return UserError(f"{location}: {message}")

    def check_document_size(self, record_number: int, character_count: int) -> None:
        """Raise UserError if `character_count` exceeds max_document_mb, regardless of the bad_records policy."""
        if character_count > self.max_document_size:
            raise self.build_error(
                record_number,
                f"a document is over max_document_mb={self.config.max_document_mb}; increase that limit or, "
                "for plain text, set document=paragraph or document=line",
            )

    def handle_bad_record(self, record_number: int, message: str) -> None:
        """Raise UserError with `message`, or record the drop, according to the bad_records policy."""
        self._bad_record_handler.handle(lambda: self.build_error(record_number, message))
        self.record_drop(record_number, BAD_RECORD_DROP_REASON, message)

    def record_drop(self, record_number: int, reason: str, detail: str) -> None:
        """Count a dropped record under `reason`. A subclass may also log `record_number` and `detail`."""
        self.drop_counts[reason] += 1

    def read_head(self) -> str:
        """Return the first characters of the file, for format detection."""
        with self.open() as stream:
            return stream.read(_HEAD_CHARACTERS)

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines, which end at LF, CRLF or CR. Unlike in `str.splitlines`, U+2028 and U+2029 are text."""
        with self.open() as stream:
            while line := stream.readline(self.max_document_size + 1):
                self.line_number += 1
                if len(line) > self.max_document_size:
                    self.check_document_size(self.line_number, len(line))
                # Files that were joined with `cat` have BOMs in the middle.
                yield line.removeprefix("\ufeff") or "\n"

    def iter_utf8_lines(self) -> Iterator[bytes]:
        """Yield the lines of `iter_lines` as UTF-8 bytes, which are invalid if the line has undecodable bytes."""
        if self.config.encoding != "utf-8":
            yield from (line.encode(errors="surrogatepass") for line in self.iter_lines())
            return
        # Latin-1 maps each byte to one character, so this finds the line ends without the cost of decoding UTF-8.
        with self.translate_read_errors(), io.TextIOWrapper(self.file_range.open(), "latin-1") as stream:
            while line := stream.readline(self.max_document_size + 1).encode("latin-1"):
                self.line_number += 1
                if len(line) > self.max_document_size:
                    line = self._read_long_line(line, stream)
                # An editor may add a BOM to text that already starts with one.
                yield line.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8) or b"\n"

    def _read_long_line(self, line: bytes, stream: TextIO) -> bytes:
        """Return `line` with its remainder from the Latin-1 `stream`. The size limit counts characters, not bytes."""
        while True:
            self.check_document_size(self.line_number, len(line.decode(errors="replace")))
            remainder = "" if line.endswith(b"\n") else stream.readline(self.max_document_size)
            if not remainder:
                return line
            line += remainder.encode("latin-1")

    def read_validated_lines(self) -> list[str]:
        """Return all the lines of a file that fits in memory. Raise UserError if any has the wrong encoding."""
        lines = []
        for line in self.iter_lines():
            try:
                line.encode()
            except UnicodeEncodeError:
                raise self.build_error(self.line_number, self.encoding_error_message) from None
            if self.line_number == 1 and "\0" in line:  # UTF-16 without a BOM can be valid UTF-8.
                raise self.build_error(self.line_number, self.encoding_error_message)
            lines.append(line)
        return lines
