"""Detects the format of a corpus file from its name and its first characters."""

import re
from collections import Counter
from pathlib import Path

from lexkiln.data.io.files import JSON_SUFFIXES, FileRange, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers import aozora, wikiextractor
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.errors import UserError

_BINARY_FORMATS = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow", ".warc": "warc", ".wet": "warc"}
# Read as plain text, these would train a model on their markup without any error.
_UNSUPPORTED_SUFFIXES = {".zip", ".tar", ".tgz", ".7z", ".rar", ".wat", ".bin", ".idx"}
_UNSUPPORTED_SUFFIXES |= {".pdf", ".ps", ".rtf", ".doc", ".docx", ".odt", ".epub", ".xls", ".xlsx", ".pptx", ".ipynb"}
_MARKUP_SUFFIXES = {".xml", ".html", ".htm", ".xhtml", ".mht", ".mhtml", ".sgml", ".svg"}
_UNSUPPORTED_SIGNATURES = {
    "a PDF file": rb"%PDF-\d",
    "a PostScript file": rb"%!PS",
    "an RTF file": rb"\{\\rtf\d",
    "a ZIP archive or an Office document": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s).{257}ustar(?:\x00|  \x00)",
    "compressed, but its name does not end in .gz, .bz2, .xz or .zst to match": (
        rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd"
    ),
    "a Git LFS pointer, not the data (run `git lfs pull`)": rb"version https://git-lfs\.github\.com/spec/",
}
_SIGNATURE_BYTES = 512
_ENCODING_CHECK_CHARACTERS = 16

_XML_PROLOG = r"(?:\s|<\?[^>]*>|<!--.*?-->)*+"
_MEDIAWIKI_START = re.compile(rf"{_XML_PROLOG}<(?:!DOCTYPE\s+|\w+:)?mediawiki[\s>]", re.DOTALL)
_MARKUP_START = re.compile(
    rf"\s*<\?xml\s|{_XML_PROLOG}<(?:!DOCTYPE\s|(?:html|head|body)[\s>]|[\w:]+\s[^<>]*\bxmlns\b)",
    re.DOTALL | re.IGNORECASE,
)
_JSON_LINE = re.compile(r'\s*\{[ \t]*"[^"\n]*"\s*:.*(?:\}\s*\n|\Z)')
_JSON_OBJECTS = re.compile(r'\s*+\[?\s*\{\s*"[^"\n]*"\s*:')  # in an array, or indented over several lines
_JSON_DOCUMENT_START = re.compile(r'\s*(?:\[|\{[ \t]*\n\s*")')


def detect_format(path: Path, config: CorpusReadConfig) -> str:
    """Return the name of the file's format, or raise UserError if it is a format that no reader supports.

    The suffix is not enough: WikiExtractor's files have none, C4's JSON Lines end in `.json`, and the parts of a
    Wikipedia dump end in page ranges such as `.xml-p1p41242`.
    """
    suffix = get_content_suffix(path)
    if suffix in _BINARY_FORMATS:
        return _BINARY_FORMATS[suffix]
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path}: {suffix} files are not read as text; extract or convert it, or set format")
    if "-multistream-index" in path.name:
        raise UserError(f"{path} is the index of a Wikipedia dump, not text; pass only the dump's XML files")
    reader = LineReader(FileRange(path), config, Counter())
    _check_signature(reader)
    head = reader.read_head()
    is_table = suffix in (".csv", ".tsv") or bool(config.columns)
    if re.match(r"WARC/1\.\d\n", head):
        return "warc"
    # In a file of records, a later NUL is reported with the line of its record.
    if "\0" in (head[:_ENCODING_CHECK_CHARACTERS] if is_table or suffix in JSON_SUFFIXES else head):
        raise UserError(
            f"{path} is not {config.encoding} text, as it contains NUL bytes; if it is UTF-16, set encoding=utf-16"
        )
    if suffix in JSON_SUFFIXES:
        return "json" if _JSON_DOCUMENT_START.match(head) else "jsonl"
    return "csv" if is_table else _detect_text_format(path, head)


def _check_signature(reader: LineReader) -> None:
    """Raise UserError if the file starts with the signature of an unsupported format."""
    with reader.translate_read_errors(), reader.file_range.open() as stream:
        first_bytes = stream.read(_SIGNATURE_BYTES)
    for description, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, first_bytes):
            raise UserError(f"{reader.file_range.path} is {description}; extract or convert it to text")


def _detect_text_format(path: Path, head: str) -> str:
    """Return the format of a file whose suffix does not identify it, from its first characters, `head`."""
    if _JSON_LINE.match(head):
        return "jsonl"
    if _JSON_OBJECTS.match(head):
        return "json"
    if _MEDIAWIKI_START.match(head):
        return "mediawiki"
    if "<" in head and wikiextractor.DOC_START.search(head):
        return "wiki"
    if get_content_suffix(path) in _MARKUP_SUFFIXES or _MARKUP_START.match(head):
        raise UserError(f"{path} is HTML or XML; extract its text first, or set format=text to keep the markup")
    return "aozora" if not head.isascii() and aozora.AOZORA_SIGNATURE.search(head) else "text"
