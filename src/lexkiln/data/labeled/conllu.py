"""Reads and writes CoNLL-U, the format of Universal Dependencies."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.io.files import FileRange
from lexkiln.data.io.line_reader import FileReadConfig, LineReader
from lexkiln.errors import UserError

CONLLU_COLUMN_COUNT = 10
SentenceLines = list[tuple[int, str]]  # (line number, line) for each line of a sentence
_HEAD_COLUMN_INDEX = 6
_WORD_COLUMN_COUNT = 7  # FORM to DEPREL
_TEXT_COMMENT = re.compile(r"#\s*text\s*=\s*(.*\S)")


class ConlluWord(NamedTuple):
    """A syntactic word, with the columns FORM to DEPREL."""

    form: str
    lemma: str
    upos: str
    xpos: str
    feats: str
    head: int  # the 1-based index of the head word, or 0 for the root
    relation: str
    opens_token: bool = True  # False for the later words of a multiword token, such as the `n't` of `don't`


@dataclass(frozen=True, slots=True)
class ConlluSentence:
    """A sentence, with no `words` if it is not annotated. Apart from whitespace, their forms concatenate to `text`."""

    source_location: str
    text: str
    words: tuple[ConlluWord, ...] = ()

    @property
    def content(self) -> str:
        return self.text


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def iter_sentence_blocks(path: Path, config: FileReadConfig) -> Iterator[SentenceLines]:
    """Yield each group of consecutive non-blank lines of the file."""
    lines = enumerate(LineReader(FileRange(path), config, Counter()).read_validated_lines(), 1)
    for is_blank, block in itertools.groupby(lines, key=lambda numbered_line: not numbered_line[1].strip()):
        if not is_blank:
            yield [(line_number, line.rstrip("\n")) for line_number, line in block]


def is_conllu(block: SentenceLines) -> bool:
    """Return True if `block` has a line with the ID 1 and at least ten tab-separated fields."""
    return any(line.startswith("1\t") and line.count("\t") >= CONLLU_COLUMN_COUNT - 1 for _, line in block)


def iter_word_fields(path: Path, block: SentenceLines) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and fields of each word and multiword token. Empty nodes, such as `8.1`, are skipped."""
    for line_number, line in block:
        if line.startswith("#"):
            continue
        location = f"{path}, line {line_number}"
        fields = [field.strip() for field in line.rstrip().split("\t")]
        if len(fields) != CONLLU_COLUMN_COUNT or not re.fullmatch(r"\d+([-.]\d+)?", fields[0], re.ASCII):
            raise UserError(f"{location}: not a CoNLL-U line; expected an ID and nine more tab-separated fields")
        if "." not in fields[0]:
            yield location, fields


def read_conllu_sentences(path: Path, config: FileReadConfig, drop_counts: Counter[str]) -> list[ConlluSentence]:
    """Return the sentences of a CoNLL-U file. For the bad_records policy, a record is a sentence."""
    sentences = []
    bad_record_handler = BadRecordHandler(config.bad_records, drop_counts)
    for block in iter_sentence_blocks(path, config):
        with bad_record_handler:
            if rows := list(iter_word_fields(path, block)):
                comment_text = next((match[1] for _, line in block if (match := _TEXT_COMMENT.match(line))), None)
                sentences.append(_parse_sentence(rows, comment_text))
    return sentences


def _parse_sentence(rows: Sequence[tuple[str, list[str]]], comment_text: str | None) -> ConlluSentence:
    """Return the sentence of the (location, fields) `rows`. Without `comment_text`, its tokens make up its text."""
    word_count = sum("-" not in fields[0] for _, fields in rows)
    has_heads = any(fields[_HEAD_COLUMN_INDEX] != "_" for _, fields in rows)
    words: list[ConlluWord] = []
    token_text = ""
    token_start_id = 0
    token_end_id = 0
    for location, (id_field, form, lemma, upos, xpos, feats, head, relation, _, misc) in rows:
        range_start, _, range_end = id_field.partition("-")
        word_id = int(range_start)
        if word_id != len(words) + 1 or not form:
            raise UserError(f"{location}: expected word {len(words) + 1}; a blank line may be missing above")
        if word_id > token_end_id:
            token_text += form if "spaceafter=no" in misc.lower() else f"{form} "
            token_start_id = word_id
            token_end_id = int(range_end or range_start)
        if range_end:  # The words of a multiword token are on the following lines.
            continue
        if has_heads and (not head.isdecimal() or int(head) > word_count or int(head) == word_id):
            raise UserError(f"{location}: the head {head!r} is neither 0 nor another word of this sentence")
        head_id = int(head) if has_heads else 0
        opens_token = word_id == token_start_id
        words.append(ConlluWord(form, lemma, upos.upper(), xpos, feats, head_id, relation.lower(), opens_token))
    sentence = ConlluSentence(rows[0][0], comment_text or token_text.strip(), tuple(words) if has_heads else ())
    if has_heads:
        _validate_sentence(sentence)
    return sentence


def _validate_sentence(sentence: ConlluSentence) -> None:
    """Raise UserError unless the word forms concatenate to the text, and exactly one word is the root."""
    text = remove_whitespace(sentence.text)
    forms = remove_whitespace("".join(word.form for word in sentence.words))
    if text != forms:
        pairs = enumerate(zip(text, forms, strict=False))
        mismatch_index = next((index for index, (expected, actual) in pairs if expected != actual), len(forms))
        raise UserError(
            f"{sentence.source_location}: the word forms differ from the sentence's text, starting at "
            f"{text[mismatch_index:][:12]!r}; the words of a multiword token must also concatenate to its form"
        )
    root_count = sum(word.head == 0 for word in sentence.words)
    if root_count != 1:
        raise UserError(f"{sentence.source_location}: the sentence has {root_count} roots, expected exactly one root")


def format_conllu_sentence(sentence_id: int, text: str, words: Sequence[ConlluWord]) -> str:
    """Return a CoNLL-U block for `words`, with its final blank line. `SpaceAfter=No` is derived from `text`."""
    lines = [f"# sent_id = {sentence_id}", f"# text = {' '.join(text.split())}"]
    # Offsets count the characters that are not whitespace.
    space_offsets = set(itertools.accumulate(map(len, text.split())))
    word_end_offsets = list(itertools.accumulate(len(remove_whitespace(word.form)) for word in words))
    token_starts = [index for index, word in enumerate(words) if word.opens_token]
    for start, stop in itertools.pairwise([*token_starts, len(words)]):
        token_misc = "_" if word_end_offsets[stop - 1] in space_offsets else "SpaceAfter=No"
        is_multiword = stop - start > 1
        if is_multiword:
            form = "".join(word.form for word in words[start:stop])
            empty_fields = ["_"] * (CONLLU_COLUMN_COUNT - 3)  # all but ID, FORM and MISC
            lines.append("\t".join([f"{start + 1}-{stop}", form, *empty_fields, token_misc]))
        for index in range(start, stop):
            word_fields = map(str, words[index][:_WORD_COLUMN_COUNT])
            lines.append("\t".join([str(index + 1), *word_fields, "_", "_" if is_multiword else token_misc]))
    return "\n".join(lines) + "\n\n"
