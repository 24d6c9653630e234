"""Reads the documents of a corpus file with the reader for its format."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lexkiln.data.io.files import FileRange
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers import aozora, mediawiki, records, warc, wikiextractor
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts
from lexkiln.data.readers.detection import detect_format
from lexkiln.data.readers.text import read_plain_text

# A crash or an interrupted download leaves zeroed blocks in a file.
_ZEROED_BLOCK = "\0" * 512


class _FileFormat(NamedTuple):
    read: Callable[[LineReader, CorpusReadConfig], NumberedTexts]
    location_unit: str = "line"


_FILE_FORMATS = {
    "text": _FileFormat(read_plain_text),
    "wiki": _FileFormat(wikiextractor.read_wikiextractor),
    "mediawiki": _FileFormat(mediawiki.read_mediawiki),
    "aozora": _FileFormat(aozora.read_aozora),
    "jsonl": _FileFormat(records.read_jsonl),
    "json": _FileFormat(records.read_json_array, "item"),
    "csv": _FileFormat(records.read_delimited),
    "parquet": _FileFormat(records.read_columnar, "row"),
    "arrow": _FileFormat(records.read_columnar, "row"),
    "warc": _FileFormat(warc.read_warc, "record"),
}


def resolve_file_format(path: Path, config: CorpusReadConfig) -> str:
    """Return the format that `config` names, or the detected one if `config.format` is `auto`."""
    return detect_format(path, config) if config.format == "auto" else config.format


class DocumentReader(LineReader):
    """Reads the documents in `file_range`, in any supported format."""

    def __init__(self, file_range: FileRange, config: CorpusReadConfig, drop_counts: Counter[str]) -> None:
        super().__init__(file_range, config, drop_counts)
        self._config = config
        self._file_format = _FILE_FORMATS[resolve_file_format(file_range.path, config)]
        self.location_unit = self._file_format.location_unit

    def iter_documents(self) -> Iterator[tuple[int, bytes]]:
        """Yield each document's record number and UTF-8 text. Blank documents are counted as dropped."""
        counts_lines = self.location_unit == "line"
        for record_number, text in self._file_format.read(self, self._config):
            if not text or text.isspace():
                self.drop_counts["empty"] += 1
                continue
            if counts_lines and (offset := text.find(_ZEROED_BLOCK)) >= 0:
                line_number = record_number + text.count("\n", 0, offset)
                self.handle_bad_record(line_number, "a run of NUL bytes; the file is corrupt")
                continue
            try:
                yield record_number, text.encode()
            except UnicodeEncodeError as error:
                line_offset = text.count("\n", 0, error.start) if counts_lines else 0
                self.handle_bad_record(record_number + line_offset, self.encoding_error_message)


def read_documents(file_range: FileRange, config: CorpusReadConfig, drop_counts: Counter[str]) -> Iterator[bytes]:
    """Yield the documents in `file_range` as UTF-8, and count the dropped ones by reason in `drop_counts`."""
    return (text for _, text in DocumentReader(file_range, config, drop_counts).iter_documents())
