"""Reads web archives: the main text of the HTML pages in a WARC file, and the extracted text in a WET file."""

import codecs
import io
import re
from collections import Counter
from http import HTTPStatus
from typing import IO, Any

from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts

_RECORD_TERMINATOR = b"\r\n\r\n"
# Browsers decode these charsets with a superset, and pages rely on that.
_BROWSER_CODECS = {"shift_jis": "cp932", "gbk": "gb18030", "euc_kr": "cp949", "utf-8": "utf-8-sig"}
_TAG = re.compile(rb"<(/?)([a-z][^\s/<>]*)")
_HTML_CONTENT_TYPES = ("text/html", "application/xhtml+xml")
# Parsing time is quadratic in a page's depth. Real pages are far below both limits.
_MAX_PAGE_BYTES = 16 << 20
_MAX_OPEN_TAG_COUNT = 20_000
# Extraction is quadratic in the depth too, even if every tag is closed. Browsers stop nesting elements at 512 levels.
_MAX_HTML_DEPTH = 1000
_TOO_DEEP_SELECTOR = "* > " * _MAX_HTML_DEPTH + "*"


def read_warc(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the text of response and conversion records. Other records are neither documents nor counted as drops."""
    from fastwarc.warc import ArchiveIterator, WarcRecordType

    with reader.translate_read_errors(), reader.file_range.open() as file:
        stream = _TailRecordingReader(file)
        for record in ArchiveIterator(stream, parse_http=False, stream_detect=False):
            reader.line_number += 1
            content_length = record.content_length
            reader.check_document_size(reader.line_number, content_length)
            record.freeze()
            if len(record.reader.read()) < content_length:
                raise reader.build_error(reader.line_number, "the file is truncated")
            record.reader.seek(0)
            if record.record_type == WarcRecordType.conversion:
                yield reader.line_number, record.reader.read().decode("utf-8-sig", "surrogateescape")
            elif record.record_type == WarcRecordType.response:
                try:
                    yield reader.line_number, _extract_main_text(record)
                except _UnusablePageError as error:
                    url = (record.headers.get("WARC-Target-URI") or "").strip("<>")
                    reader.record_drop(reader.line_number, str(error), url)
    if not stream.tail.isspace():
        raise reader.build_error(reader.line_number, "the file is truncated")


class _TailRecordingReader(io.RawIOBase):
    """Keeps the last bytes read in `tail`, because the parser accepts a file that is truncated inside a header."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.tail = _RECORD_TERMINATOR

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int = -1) -> bytes:
        block = self._stream.read(size)
        tail_size = len(_RECORD_TERMINATOR)
        self.tail = (self.tail + block[-tail_size:])[-tail_size:]
        return block


class _UnusablePageError(Exception):
    """The archive is intact, but the server's response is not a usable page. The message is the drop reason."""


def _has_too_many_open_tags(page: bytes) -> bool:
    """Return True if more than _MAX_OPEN_TAG_COUNT tags are open at some point, without parsing `page`."""
    if page.count(b"<") <= _MAX_OPEN_TAG_COUNT:
        return False
    open_counts: Counter[bytes] = Counter()
    total_open_count = 0
    for tag in _TAG.finditer(page.lower()):
        slash, name = tag.groups()
        if not slash:
            open_counts[name] += 1
            total_open_count += 1
        elif open_counts[name]:
            open_counts[name] -= 1
            total_open_count -= 1
        if total_open_count > _MAX_OPEN_TAG_COUNT:
            return True
    return False


def _read_html(record: Any) -> str:
    """Return the HTML body of a response `record`, decoded as a browser would, or raise _UnusablePageError."""
    from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

    try:
        record.parse_http(auto_decode="all", quirks_mode=True)
        page = record.reader.read(_MAX_PAGE_BYTES + 1)
    except OSError, ValueError:
        raise _UnusablePageError("page_unreadable") from None
    if not record.is_http or (record.http_content_type or "").lower() not in _HTML_CONTENT_TYPES:
        raise _UnusablePageError("page_not_html")
    if record.http_headers.status_code != HTTPStatus.OK:
        raise _UnusablePageError("page_http_error")
    if len(page) > _MAX_PAGE_BYTES or _has_too_many_open_tags(page):
        raise _UnusablePageError("page_too_large")
    declared_encoding = map_encoding_to_html5(record.http_charset or "", fallback_utf8=False)
    codec = codecs.lookup(declared_encoding or detect_encoding(page, from_html_meta=True) or "utf-8").name
    return page.decode(_BROWSER_CODECS.get(codec, codec), "replace")


def _extract_main_text(record: Any) -> str:
    """Return the text of the page in `record` without boilerplate such as navigation, or raise _UnusablePageError."""
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    tree = HTMLTree.parse(_read_html(record))
    if tree.document is not None and tree.document.query_selector(_TOO_DEEP_SELECTOR) is not None:
        raise _UnusablePageError("page_too_deep")
    return extract_plain_text(tree, main_content=True, alt_texts=False)
