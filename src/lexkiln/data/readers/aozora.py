"""Reads Aozora Bunko texts, and removes their header, ruby, editorial annotations and colophon."""

import re
import sys

from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.readers.accents import compose_accents
from lexkiln.data.readers.config import CorpusReadConfig, NumberedTexts
from lexkiln.data.readers.text import group_lines_into_documents

# A long work starts with a legend of its notation, between two horizontal rules. A short one may have only a colophon.
_LEGEND_TITLE = "テキスト中に現れる記号について"
AOZORA_SIGNATURE = re.compile(
    rf"^-{{20,}}\n[【《]{_LEGEND_TITLE}[】》]|^底本：(?:.*\n){{1,60}}.*青空文庫", re.MULTILINE
)
_ACCENT_NOTATION = "アクセント分解"
_HORIZONTAL_RULE = re.compile(r"-{20,}\s*")
_COLOPHON_PREFIXES = ("底本：", "底本:", "［＃本文終わり］")
_CREDITS_PREFIX = "青空文庫作成ファイル"
_MAX_HEADER_LINE_COUNT = 12  # the title, author and translator
# A gaiji is a character that Shift_JIS lacks, written as an annotation that describes it.
_GAIJI_ANNOTATION = re.compile(r"※［＃([^［］]{1,300})］")
_MISSING_CHARACTER = "〓"  # the geta mark, which typesetters use for an unavailable character
_MARKUP = re.compile(r"［＃[^［］]{0,2000}］|《[^《》]{0,300}》|｜")
_MAX_ANNOTATION_DEPTH = 3
# A markup character that belongs to the text is written as a gaiji. It is escaped as a Unicode noncharacter while the
# markup is removed.
_MARKUP_CHARACTERS = "《》［］｜＃"
_NONCHARACTERS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5"
_ESCAPE_TABLE = str.maketrans(_MARKUP_CHARACTERS, _NONCHARACTERS)
_UNESCAPE_TABLE = str.maketrans(_NONCHARACTERS, _MARKUP_CHARACTERS)
_LONG_REPEAT_MARKS = {"／″＼": "〲", "／＼": "〱"}
_EUC_PLANE_2_PREFIX = b"\x8f"
_EUC_BYTE_OFFSET = 0xA0

type _NumberedLines = list[tuple[int, str]]


def read_aozora(reader: LineReader, config: CorpusReadConfig) -> NumberedTexts:
    """Yield the body of the file's one work, divided into documents according to `config.document`."""
    lines = list(enumerate(reader.read_validated_lines(), 1))
    start = _find_body_start(lines)
    stop = next((number - 1 for number, line in lines[start:] if line.startswith(_COLOPHON_PREFIXES)), len(lines))
    _check_single_work(lines[stop:], reader)
    body = ((number, _remove_markup(line)) for number, line in lines[start:stop])
    # Only a work that declares the notation uses it. In any other, 〔he's〕 is an English phrase in brackets.
    if any(_ACCENT_NOTATION in line for _, line in lines[:start] + lines[stop:]):
        body = ((number, compose_accents(line)) for number, line in body)
    return ((number, text.strip("\n")) for number, text in group_lines_into_documents(body, reader, config))


def _find_body_start(lines: _NumberedLines) -> int:
    """Return the index of the line after the legend, or else after the blank line that ends the header, or else 0."""
    title_number = next((number for number, line in lines if not line.isspace()), 1)
    header_end = title_number + _MAX_HEADER_LINE_COUNT - 1
    rule_numbers = [number for number, line in lines if _HORIZONTAL_RULE.fullmatch(line)]
    if len(rule_numbers) > 1 and rule_numbers[0] <= header_end:
        return rule_numbers[1]
    return next((number for number, line in lines[title_number:header_end] if line.isspace()), 0)


def _check_single_work(colophon: _NumberedLines, reader: LineReader) -> None:
    """Raise UserError if `colophon` contains another work, which would otherwise be discarded with it."""
    legend_numbers = [number for number, line in colophon if _LEGEND_TITLE in line]
    credits_numbers = [number for number, line in colophon if line.startswith(_CREDITS_PREFIX)]
    if second_work_numbers := legend_numbers + credits_numbers[1:]:
        message = "a second Aozora work follows the first; put each work in a separate file"
        raise reader.build_error(min(second_work_numbers), message)


def _remove_markup(line: str) -> str:
    line = _GAIJI_ANNOTATION.sub(lambda match: _decode_gaiji(match[1]).translate(_ESCAPE_TABLE), line)
    for _ in range(_MAX_ANNOTATION_DEPTH):
        line = _MARKUP.sub("", line)
    for spelling, mark in _LONG_REPEAT_MARKS.items():
        line = line.replace(spelling, mark)
    return line.translate(_UNESCAPE_TABLE)


def _decode_gaiji(annotation: str) -> str:
    """Return the character that `annotation` gives by Unicode code point, or by JIS X 0213 plane, row and cell."""
    if (match := re.search(r"U\+([0-9A-Fa-f]{4,6})", annotation)) and int(match[1], 16) <= sys.maxunicode:
        return chr(int(match[1], 16))
    if match := re.search(r"(?:水準|、)([12])-([1-8]?\d|9[0-4])-([1-8]?\d|9[0-4])(?:、|$)", annotation):
        plane, row, cell = map(int, match.groups())
        prefix = _EUC_PLANE_2_PREFIX if plane == 2 else b""
        encoded = prefix + bytes([_EUC_BYTE_OFFSET + row, _EUC_BYTE_OFFSET + cell])
        return encoded.decode("euc_jis_2004", "ignore") or _MISSING_CHARACTER
    return _MISSING_CHARACTER
