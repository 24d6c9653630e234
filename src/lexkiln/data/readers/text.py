"""Reads plain text, with one document for each file, paragraph or line."""

from collections.abc import Iterable

from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts


def read_plain_text(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    return group_lines_into_documents(enumerate(reader.iter_lines(), 1), reader, config)


def group_lines_into_documents(
    lines: Iterable[tuple[int, str]], reader: LineReader, config: CorpusReadConfig
) -> NumberedTexts:
    """Join the numbered `lines` according to `config.document`, and yield each text with its first line number.

    A line or a paragraph loses its final newline, but a whole file keeps it.
    """
    if config.document == "line":
        yield from ((line_number, line.removesuffix("\n")) for line_number, line in lines)
        return
    splits_paragraphs = config.document == "paragraph"
    document_lines: list[str] = []
    first_line_number = 1
    document_size = 0
    for line_number, line in lines:
        if splits_paragraphs and line.isspace():
            if document_lines:
                yield first_line_number, "".join(document_lines).removesuffix("\n")
            document_lines = []
            document_size = 0
        else:
            if not document_lines:
                first_line_number = line_number
            document_lines.append(line)
            document_size += len(line)
            reader.check_document_size(first_line_number, document_size)
    if not splits_paragraphs:
        yield first_line_number, "".join(document_lines)
    elif document_lines:
        yield first_line_number, "".join(document_lines).removesuffix("\n")
