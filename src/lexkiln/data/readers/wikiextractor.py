"""Reads WikiExtractor's output: `<doc>` blocks, or JSON Lines with `--json`."""

import html
import re
from typing import Any

from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts

DOC_START = re.compile(r"^[^\S\n]*<doc\s+id=.*>[^\S\n]*$", re.IGNORECASE | re.MULTILINE)
_UNESCAPED_CHARACTER = re.compile(r"[<>]|&(?!(?:amp|lt|gt|quot);)")
# These limits let most lines skip the search for a tag.
_MAX_TAG_INDENT = 8
_MAX_END_TAG_LINE_LENGTH = 32


def read_wikiextractor(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the text of each `<doc>` block, whose first line is the article's title."""
    body: list[str] = []
    start_line_number = 0  # 0 outside a block
    body_size = 0
    for line in reader.iter_lines():
        if "<" in line[:_MAX_TAG_INDENT] and DOC_START.match(line):
            if start_line_number:
                reader.handle_bad_record(start_line_number, "this <doc> is never closed")
            body = []
            start_line_number = reader.line_number
            body_size = 0
        elif not start_line_number:
            if not line.isspace():
                reader.handle_bad_record(
                    reader.line_number, "text outside <doc>...</doc> (format=text reads it as plain text)"
                )
        elif len(line) < _MAX_END_TAG_LINE_LENGTH and line.strip().lower() == "</doc>":
            # Some versions escape the article but not its title.
            title_and_article = "".join(body).strip("\n").partition("\n")
            yield start_line_number + 1, "".join(map(unescape_text, title_and_article))
            start_line_number = 0
        else:
            body.append(line)
            body_size += len(line)
            reader.check_document_size(start_line_number, body_size)
    if start_line_number:
        reader.handle_bad_record(start_line_number, "this <doc> is never closed; the file is truncated")


def is_wikiextractor_record(record: dict[str, Any]) -> bool:
    """Return True if `record` has a title and the URL by page id that WikiExtractor's `--json` writes."""
    return "title" in record and "?curid=" in str(record.get("url"))


def unescape_text(text: str) -> str:
    """Undo WikiExtractor's HTML escaping, if it was applied to `text`.

    Escaping depends on the version and on `--html-safe`, and the file does not record it. Text with a bare `&`, `<` or
    `>` was not escaped, so the entities in it are part of the article.
    """
    if "&" not in text or _UNESCAPED_CHARACTER.search(text):
        return text
    return html.unescape(text)
