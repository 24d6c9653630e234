"""Reads sentences with one tag per word, from CoNLL columns, CoNLL-U, or the list columns that `datasets` writes."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lexkiln.data.io.arrow import ARROW_SUFFIXES
from lexkiln.data.io.files import JSON_SUFFIXES, get_content_suffix
from lexkiln.data.labeled import conllu
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.tables import read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)
_MAX_TITLE_LINES = 30
_CONLLU_DETECTION_BLOCK_COUNT = 3
_WORD_COLUMNS = ("tokens", "words")
_TAG_COLUMNS = {"ner": ("ner_tags", "ner", "tags", "labels"), "pos": ("upos", "pos_tags", "pos", "tags", "labels")}
_WORD_HEADER_NAMES = {"word", "token", *_WORD_COLUMNS}
_TAG_HEADER_NAMES = {"tag", "label", *_TAG_COLUMNS["ner"], *_TAG_COLUMNS["pos"]}
_CONLLU_TAG_INDICES = {"upos": 3, "xpos": 4}
_ENTITY_IN_MISC = re.compile(r"(?:^|\|)(?:NE|NER|name)=([^|]+)", re.IGNORECASE)
# A comment must have the form `# key = value`, because `#` and hashtags are words.
_METADATA_LINE = re.compile(r"-DOCSTART-|# [^\t]* = ")
_ROLE_LETTERS = set("BIMESLUW")  # the prefixes of IOB, BIOES, BILOU and related tagging schemes

type _Row = tuple[str, list[str]]  # (location, fields) of a line
type _TaggedWord = tuple[str, str, str]  # (location, word, tag), where the tag is empty in an untagged file


@dataclass(frozen=True, slots=True)
class TaggedSentence:
    """A tokenized sentence. `source_locations` and `tags` have one item for each word."""

    source_locations: tuple[str, ...]
    words: tuple[str, ...]
    tags: tuple[str, ...] | None = None

    @property
    def content(self) -> str:
        return " ".join(self.words)


def read_tagged_sentences(
    path: Path, config: ExampleReadConfig, drop_counts: Counter[str], task: str
) -> list[TaggedSentence]:
    """Return the sentences of a file with the tags for `task`, `ner` or `pos`. A file of only words gives no tags."""
    if get_content_suffix(path) in JSON_SUFFIXES | ARROW_SUFFIXES:
        sentences = list(_iter_table_sentences(path, config, drop_counts, task))
    else:
        sentences = _read_conll_sentences(path, config, task)
    if task != "ner":
        return sentences
    for sentence in sentences:
        if any(map(str.isdecimal, sentence.tags or ())):
            raise UserError(
                f"{sentence.source_locations[0]}: the tags are numbers with no names, so entity boundaries are "
                "unknown; use tags such as B-PER"
            )
    return _mark_single_letter_types(sentences)


def _mark_single_letter_types(sentences: list[TaggedSentence]) -> list[TaggedSentence]:
    """Prefix `I-` where single-letter tags are entity types, such as P and L, so that L is not read as BILOU's role."""
    tags = {tag.upper() for sentence in sentences for tag in sentence.tags or ()}
    letters = {tag for tag in tags if len(tag) == 1 and tag.isalpha()} - {"O"}
    if letters <= _ROLE_LETTERS:
        return sentences
    return [
        replace(sentence, tags=tuple(f"I-{tag}" if tag.upper() in letters else tag for tag in sentence.tags))
        if sentence.tags
        else sentence
        for sentence in sentences
    ]


def _read_conll_sentences(path: Path, config: ExampleReadConfig, task: str) -> list[TaggedSentence]:
    """Return the sentences of a file with one word per line: CoNLL-U, or any other columns."""
    blocks = list(conllu.iter_sentence_blocks(path, config))
    if any(map(conllu.is_conllu, blocks[:_CONLLU_DETECTION_BLOCK_COUNT])):
        tagged_blocks = [list(_iter_conllu_words(path, block, config, task)) for block in blocks]
    else:
        tagged_blocks = _parse_column_blocks(path, blocks, config, task)
    sentences = []
    for tagged_words in filter(None, tagged_blocks):
        locations, words, tags = zip(*tagged_words, strict=True)
        sentences.append(TaggedSentence(locations, words, tags if any(tags) else None))
    return sentences


def _iter_conllu_words(
    path: Path, block: conllu.SentenceLines, config: ExampleReadConfig, task: str
) -> Iterator[_TaggedWord]:
    """Yield the words of a CoNLL-U sentence. Entity tags come from the MISC column."""
    pos_index = _CONLLU_TAG_INDICES.get(normalize_name(config.label_key or "upos"))
    if pos_index is None:
        raise UserError(f"label_key={config.label_key} must be upos or xpos for the CoNLL-U file {path}")
    for location, fields in conllu.iter_word_fields(path, block):
        if "-" in fields[0]:  # a multiword token
            continue
        if task == "pos":
            tag = fields[pos_index]
        else:
            entity = _ENTITY_IN_MISC.search(fields[-1])
            tag = entity[1] if entity else "O"
        yield location, fields[1], tag


def _parse_column_blocks(
    path: Path, blocks: list[conllu.SentenceLines], config: ExampleReadConfig, task: str
) -> list[list[_TaggedWord]]:
    """Return the tagged words of each of `blocks`, whose columns are separated by tabs or spaces."""
    header, row_blocks = _split_header([_split_fields(path, block) for block in blocks])
    rows = [row for block in row_blocks for row in block]
    column_count = _require_equal_widths(rows)
    names = header if len(header) == column_count else []

    def get_column_index(key: str, default_index: int) -> int:
        """Return the index of the column that the config key `key` names or numbers, if it is set."""
        value = getattr(config, key)
        if not value:
            return min(default_index, column_count - 1)
        if normalize_name(value) in names:
            return names.index(normalize_name(value))
        if not value.isdecimal() or not 1 <= int(value) <= column_count:
            raise UserError(
                f"{key}={value} must be the number or the name of one of the {column_count} columns of {path}"
            )
        return int(value) - 1

    has_id_column = column_count > 2 and all(fields[0].isdecimal() for _, fields in rows)
    named_word_indices = (index for index, name in enumerate(names) if name in _WORD_HEADER_NAMES)
    word_index = get_column_index("text_key", next(named_word_indices, 1 if has_id_column else 0))
    named_tag_indices = _find_tag_columns(names, task)
    if task == "pos":
        tag_index = get_column_index("label_key", named_tag_indices[0] if named_tag_indices else word_index + 1)
    else:
        tag_index = get_column_index("label_key", named_tag_indices[-1] if named_tag_indices else column_count - 1)
    has_tags = tag_index != word_index
    return [
        [(location, fields[word_index], fields[tag_index] if has_tags else "") for location, fields in block]
        for block in row_blocks
    ]


def _split_fields(path: Path, block: conllu.SentenceLines) -> list[_Row]:
    """Split each line of `block` at tabs, or at spaces if it has none. Comments and document markers are skipped."""
    return [
        (f"{path}, line {line_number}", re.split(" *\t *" if "\t" in line.strip() else " +", line.strip(" \t")))
        for line_number, line in block
        if not _METADATA_LINE.match(line)
    ]


def _require_equal_widths(rows: list[_Row]) -> int:
    """Return the most common field count of `rows`, or raise UserError for the first row that has another."""
    width_counts = Counter(len(fields) for _, fields in rows)
    column_count = width_counts.most_common(1)[0][0] if width_counts else 1
    for location, fields in rows:
        if len(fields) != column_count:
            raise UserError(f"{location}: {len(fields)} column(s), but most lines have {column_count}")
    return column_count


def _find_tag_columns(names: Sequence[str], task: str) -> list[int]:
    """Return the indices of the columns named for `task`, or else of those with a generic name such as `tag`."""
    generic_names = {"tag", "tags", "label", "labels"}
    task_names = set(_TAG_COLUMNS[task]) - generic_names
    expected = task_names if task_names.intersection(names) else generic_names
    return [index for index, name in enumerate(names) if name in expected]


def _split_header(blocks: list[list[_Row]]) -> tuple[list[str], list[list[_Row]]]:
    """Return the column names, if the file has a header, and the rows below it. Only a title may precede a header."""
    title_line_count = 0
    for index, block in enumerate(blocks):
        if title_line_count > _MAX_TITLE_LINES:
            break
        location, fields = block[0] if block else ("", [])
        names = [normalize_name(field.strip('"')) for field in fields]
        if _WORD_HEADER_NAMES.intersection(names) and _TAG_HEADER_NAMES.intersection(names):
            if title_line_count:
                log.info(f"{location} is the header; the lines above it are not data")
            body = [block[1:], *blocks[index + 1 :]]
            if fields[0].startswith('"'):
                body = [[(row[0], list(map(_unquote_field, row[1]))) for row in rows] for rows in body]
            return names, body
        title_line_count += len(block)
    return [], blocks


def _unquote_field(field: str) -> str:
    match = re.fullmatch(r'"(.*)"', field)
    return match[1].replace('""', '"') if match else field


def _iter_table_sentences(
    path: Path, config: ExampleReadConfig, drop_counts: Counter[str], task: str
) -> Iterator[TaggedSentence]:
    """Yield a sentence for each row of a table that has a list of words and, optionally, a list of tags."""
    table = read_table(path, config, drop_counts, is_header=bool)

    def find_column(explicit_name: str | None, default_names: Sequence[str]) -> str:
        candidates = [normalize_name(explicit_name)] if explicit_name else default_names
        return next((name for name in candidates if name in table.column_names), "")

    word_column = find_column(config.text_key, _WORD_COLUMNS)
    tag_column = find_column(config.label_key, _TAG_COLUMNS[task])
    class_names = dict(enumerate(table.class_names.get(tag_column, [])))
    for location, row in table.rows:
        words = row.get(word_column)
        tags = row.get(tag_column)
        if not isinstance(words, list):
            raise UserError(f"{location}: no list of words among {table.column_names[:12]}; set text_key")
        if tag_column and not (isinstance(tags, list) and len(tags) == len(words)):
            raise UserError(f"{location}: {tag_column!r} must contain a tag for each of the {len(words)} words")
        if not all(isinstance(value, str | int | float) for value in [*words, *(tags or ())]):
            raise UserError(
                f"{location}: each word and tag must be a string or a number, not null, a list or an object"
            )
        if words:
            tag_names = tuple(str(class_names.get(tag, tag)) for tag in tags) if tags else None
            yield TaggedSentence((location,) * len(words), tuple(map(str, words)), tag_names)
        else:
            drop_counts["empty"] += 1
