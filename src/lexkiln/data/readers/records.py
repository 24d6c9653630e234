"""Reads the text field of structured records: JSON Lines, JSON arrays, CSV, TSV, Parquet and Arrow."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from lexkiln.data.io.arrow import ArrowFile
from lexkiln.data.io.delimited import DelimitedReader
from lexkiln.data.io.json_parsing import JsonItemParser, parse_jsonl_record
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts
from lexkiln.data.readers.wikiextractor import is_wikiextractor_record, unescape_text
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name


def read_jsonl(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the `text_key` value of each non-blank line."""
    for line in reader.iter_utf8_lines():
        try:
            if line.startswith(b"{") or not line.decode().isspace():
                yield reader.line_number, _extract_text(parse_jsonl_record(line), config)
        except UnicodeError:
            reader.handle_bad_record(reader.line_number, reader.encoding_error_message)
        except ValueError as error:
            reader.handle_bad_record(reader.line_number, str(error))


def read_json_array(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the texts of an array of objects or strings, or of a sequence of top-level objects as `jq` writes them."""
    with reader.open() as stream:
        yield from _iter_texts(JsonItemParser(stream, reader).iter_items(), reader, config)


def read_delimited(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the `text_key` column of a CSV or TSV file."""
    text_column = normalize_name(config.text_key)
    table = DelimitedReader(
        reader,
        iter_lines=lambda: LineReader(reader.file_range, config, Counter()).iter_lines(),
        is_header=lambda names: text_column in names,
        explicit_columns=config.columns,
    )
    if table.column_names and text_column not in table.column_names:
        has_undecodable_bytes = any("\ud800" <= character <= "\udfff" for character in "".join(table.column_names))
        if has_undecodable_bytes:
            raise reader.build_error(1, reader.encoding_error_message)
        raise UserError(
            f"{reader.file_range.path} has no column {text_column!r} among {table.column_names[:10]}; set text_key, "
            "or name the columns of a file that has no header, as in columns=label,text"
        )
    for line_number, cells in table.iter_cells():
        yield line_number, cells[table.column_names.index(text_column)]


def read_columnar(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the `text_key` column of a Parquet or Arrow file, without reading its other columns."""
    file = ArrowFile(reader.file_range.path, config.format)
    try:
        text_column = config.resolve_text_key(file.column_names)
    except ValueError as error:
        raise UserError(f"{reader.file_range.path}: {error}") from None
    for row_index, batch in file.iter_batches_in_range(reader.file_range, [text_column], reader.max_document_size):
        try:
            yield from _iter_texts(enumerate(batch.column(0).to_pylist(), row_index + 1), reader, config)
        except UnicodeError:
            raise reader.build_error(row_index + 1, "the batch that starts at this row is not UTF-8 text") from None


def _extract_text(record: Any, config: CorpusReadConfig) -> str:
    """Return the `text_key` value of a dictionary, or else `record` itself. Raise ValueError if it is not a string."""
    text = record
    if isinstance(record, dict):
        text = record[config.text_key if config.text_key in record else config.resolve_text_key(list(record))]
    if not isinstance(text, str):
        raise ValueError(f"{config.text_key!r} is {'null' if text is None else type(text).__name__}, expected a string")
    return unescape_text(text) if isinstance(record, dict) and is_wikiextractor_record(record) else text


def _iter_texts(records: Iterable[tuple[int, Any]], reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the text of each numbered record, and apply the bad_records policy to those that have none."""
    for record_number, record in records:
        try:
            text = _extract_text(record, config)
        except ValueError as error:
            reader.handle_bad_record(record_number, str(error))
        else:
            reader.check_document_size(record_number, len(text))
            yield record_number, text
