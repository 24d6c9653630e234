"""Streams the articles of a MediaWiki XML export, such as Wikipedia's `pages-articles` dumps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from lexkiln.data.io.line_reader import MAX_NESTING_DEPTH, LineReader
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts

_CHUNK_CHARACTERS = 1 << 16
_MAX_PAGE_CHARACTERS = 4 << 20  # twice the largest page that Wikipedia accepts
_ARTICLE_NAMESPACE = "0"
_HIDDEN_NAMESPACES = ("6", "14")  # files and categories
_REDIRECT = re.compile(r"\s*[#＃](?:REDIRECT|転送|リダイレクト)[\s:]*\[\[", re.IGNORECASE)
_PAGE_FIELDS = ("title", "ns", "redirect")
_REVISION_FIELDS = ("timestamp", "model", "text")


@dataclass
class _Page:
    line_number: int
    fields: dict[str, str] = field(default_factory=dict)
    latest_revision: dict[str, str] = field(default_factory=dict)


def read_mediawiki(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the title and prose of each article's latest revision, and count every other page as dropped."""
    from lexkiln.data.readers.wikitext import MarkupTooDeepError, convert_wikitext

    parser = _DumpParser(reader)
    record_number = 0
    for page in parser.iter_pages():
        # The number identifies the document, so pages on one line must not share it.
        record_number = max(page.line_number, record_number + 1)
        title = page.fields.get("title", "").strip()
        if reason := _find_drop_reason(page, parser.namespaces):
            reader.record_drop(record_number, reason, title)
            continue
        hidden_namespaces = [name for name, key in parser.namespaces.items() if key in _HIDDEN_NAMESPACES]
        try:
            prose = convert_wikitext(page.latest_revision.get("text", ""), hidden_namespaces)
        except MarkupTooDeepError as error:
            reader.record_drop(record_number, "page_too_deep", f"{title}: {error}")
        else:
            yield record_number, f"{title}\n\n{prose}" if prose else ""


def _find_drop_reason(page: _Page, namespaces: dict[str, str]) -> str | None:
    """Return why `page` is not an article to convert, or None if it is one."""
    prefix, colon, _ = page.fields.get("title", "").partition(":")
    # Exports before schema 0.6 have no <ns> element.
    title_namespace = namespaces.get(prefix.casefold(), _ARTICLE_NAMESPACE) if colon else _ARTICLE_NAMESPACE
    wikitext = page.latest_revision.get("text", "")
    if page.fields.get("ns", title_namespace).strip() != _ARTICLE_NAMESPACE:
        return "page_not_article"
    if "redirect" in page.fields or _REDIRECT.match(wikitext):
        return "page_redirect"
    if page.latest_revision.get("model", "wikitext").strip() != "wikitext":
        return "page_not_wikitext"
    return "page_too_large" if len(wikitext) > _MAX_PAGE_CHARACTERS else None


class _DumpParser:
    """Parses a dump incrementally. It holds at most two revisions of a page, however long the page's history is."""

    def __init__(self, reader: LineReader) -> None:
        self.namespaces: dict[str, str] = {}  # from case-folded name to key
        self._reader = reader
        self._open_elements: list[str] = []
        self._text_pieces: list[str] = []
        self._element_size = 0  # characters read since an element last ended
        self._namespace_key = ""
        self._page = _Page(0)
        self._revision: dict[str, str] = {}
        self._finished_pages: list[_Page] = []
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._start_element
        self._parser.EndElementHandler = self._end_element
        self._parser.CharacterDataHandler = self._text_pieces.append
        self._parser.StartDoctypeDeclHandler = self._reject_doctype

    def iter_pages(self) -> Iterator[_Page]:
        with self._reader.open() as stream:
            while chunk := stream.read(_CHUNK_CHARACTERS):
                self._parse_chunk(chunk)
                yield from self._finished_pages
                self._finished_pages.clear()
        self._parse_chunk("")
        yield from self._finished_pages

    def _parse_chunk(self, chunk: str) -> None:
        """Feed `chunk` to the parser. An empty one marks the end of the file."""
        reader = self._reader
        self._element_size += len(chunk)
        reader.check_document_size(self._parser.CurrentLineNumber, self._element_size)
        try:
            self._parser.Parse(chunk, not chunk)
        except UnicodeEncodeError as error:
            line_number = reader.line_number + chunk.count("\n", 0, error.start) + 1
            raise reader.build_error(line_number, reader.encoding_error_message) from None
        except expat.ExpatError as error:
            problem = "not well-formed XML" if chunk else "the dump is truncated"
            raise reader.build_error(error.lineno, f"{problem} ({expat.ErrorString(error.code)})") from None
        reader.line_number += chunk.count("\n")

    def _reject_doctype(self, *_: object) -> None:
        """Entities can be declared only in a DOCTYPE, so this rules out entity expansion and external entities."""
        raise self._reader.build_error(
            self._parser.CurrentLineNumber, "a MediaWiki dump must not have a DOCTYPE declaration"
        )

    def _start_element(self, qualified_name: str, attributes: dict[str, str]) -> None:
        name = qualified_name.rpartition(" ")[2]
        line_number = self._parser.CurrentLineNumber
        if not self._open_elements and name != "mediawiki":
            raise self._reader.build_error(line_number, f"the root element is <{name}>, expected <mediawiki>")
        self._open_elements.append(name)
        if len(self._open_elements) > MAX_NESTING_DEPTH:
            raise self._reader.build_error(line_number, f"XML is nested more than {MAX_NESTING_DEPTH} levels deep")
        self._text_pieces.clear()
        if name == "page":
            self._page = _Page(line_number)
        elif name == "revision":
            self._revision = {}
        elif name == "namespace":
            self._namespace_key = attributes.get("key", "")
        elif self._open_elements[-2:-1] == ["text"]:
            raise self._reader.build_error(
                line_number, f"<text> contains the element <{name}>; its wikitext must be XML-escaped"
            )

    def _end_element(self, qualified_name: str) -> None:
        text = "".join(self._text_pieces)
        self._text_pieces.clear()
        self._element_size = 0
        match self._open_elements[1:]:
            case ["siteinfo", "namespaces", "namespace"]:
                self.namespaces[text.strip().casefold()] = self._namespace_key
            case ["page", "revision", name] if name in _REVISION_FIELDS:
                self._revision[name] = text
            case ["page", "revision"]:
                # ISO 8601 timestamps in UTC sort as strings.
                if self._revision.get("timestamp", "") >= self._page.latest_revision.get("timestamp", ""):
                    self._page.latest_revision = self._revision
            case ["page", name] if name in _PAGE_FIELDS:
                self._page.fields[name] = text
            case ["page"]:
                self._finished_pages.append(self._page)
        self._open_elements.pop()
