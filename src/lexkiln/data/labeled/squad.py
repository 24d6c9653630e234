"""Reads extractive question answering data: SQuAD's nested JSON, or one question per row as in `datasets`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.io.files import FileRange, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.tables import parse_json, read_table
from lexkiln.errors import UserError

_ID_FIELD = re.compile(r'"id"\s*:\s*"?([^",}\s]+)')


@dataclass(frozen=True, slots=True)
class SquadExample:
    """A question. `answer_spans` are character ranges of `context`: empty if it is unanswerable, None if unlabeled."""

    source_location: str
    id: str
    question: str
    context: str
    answer_spans: tuple[range, ...] | None = None

    @property
    def content(self) -> str:
        return self.context

    @property
    def answer_texts(self) -> list[str]:
        return [self.context[span.start : span.stop] for span in self.answer_spans or ()]


class _Answer(pydantic.BaseModel):
    text: str
    answer_start: pydantic.NonNegativeInt


class _QuestionRecord(pydantic.BaseModel):
    id: str | int | None = None
    question: str
    context: str
    answers: list[_Answer] | None = None
    is_impossible: bool = False

    @pydantic.field_validator("answers", mode="before")
    @classmethod
    def _transpose_answers(cls, answers: Any) -> Any:
        """Convert the dictionary of lists that `datasets` stores to a list of dictionaries."""
        if isinstance(answers, dict) and all(isinstance(values, list) for values in answers.values()):
            return [dict(zip(answers, values, strict=True)) for values in zip(*answers.values(), strict=True)]
        return answers


def read_squad_examples(
    path: Path, config: ExampleReadConfig, drop_counts: Counter[str], needs_labels: bool
) -> list[SquadExample]:
    """Return the questions in a file. If `needs_labels`, one without an `answers` field is a bad record."""
    examples_by_id: dict[str, SquadExample] = {}
    bad_record_handler = BadRecordHandler(config.bad_records, drop_counts)
    for record_number, (location, values) in enumerate(_iter_records(path, config, drop_counts), 1):
        with bad_record_handler:
            example = _parse_example(location, values, f"{path.name}-{record_number}", needs_labels)
            if example.id in examples_by_id:  # A predictions file has one answer for each id.
                raise UserError(f"{location}: the id {example.id} is used twice")
            examples_by_id[example.id] = example
    return list(examples_by_id.values())


def _iter_records(path: Path, config: ExampleReadConfig, drop_counts: Counter[str]) -> Iterator[tuple[str, Any]]:
    """Yield the location and the fields of each question, from either format."""
    if get_content_suffix(path) == ".json":
        lines = LineReader(FileRange(path), config, drop_counts).read_validated_lines()
        if re.search(r'"paragraphs"\s*:', "".join(lines)):
            yield from _iter_nested_records(path, lines)
            return
    table = read_table(path, config, drop_counts, _has_required_columns)
    if table.column_names and not _has_required_columns(table.column_names):
        raise UserError(f"{path} is not in SQuAD's format, and has no columns 'question' and 'context'")
    yield from table.rows


def _has_required_columns(names: Sequence[str]) -> bool:
    return "question" in names and "context" in names


def _iter_nested_records(path: Path, lines: list[str]) -> Iterator[tuple[str, Any]]:
    # The JSON parser reports no positions, so the line of each question is found by its id.
    line_numbers_by_id = {
        question_id: line_number for line_number, line in enumerate(lines, 1) for question_id in _ID_FIELD.findall(line)
    }
    try:
        document = parse_json(path, "".join(lines))
        for article in document["data"] if isinstance(document, dict) else document:
            for paragraph in article["paragraphs"]:
                for record in paragraph["qas"]:
                    question_id = json.dumps(record.get("id")).strip('"')
                    location = f"{path}, line {line_numbers_by_id.get(question_id, 1)}, question {question_id}"
                    yield location, record | {"context": paragraph["context"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not in SQuAD's format; expected the keys data, paragraphs, context and qas ({error!r})"
        ) from None


def _parse_example(location: str, values: Any, default_id: str, needs_labels: bool) -> SquadExample:
    try:
        record = _QuestionRecord.model_validate(values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        raise UserError(f"{location}: {'.'.join(map(str, details['loc']))}: {details['msg'].lower()}") from None
    answers = [] if record.is_impossible else record.answers
    if answers is None and needs_labels:
        raise UserError(f"{location}: the question has no answers")
    spans = None if answers is None else tuple(_locate_answer(answer, record.context, location) for answer in answers)
    question_id = default_id if record.id is None else str(record.id)
    return SquadExample(location, question_id, record.question.strip(), record.context, spans)


def _locate_answer(answer: _Answer, context: str, location: str) -> range:
    """Return the character range of `answer`, or raise UserError if `context` has another text there."""
    span = range(answer.answer_start, answer.answer_start + len(answer.text))
    actual = context[span.start : span.stop]
    if not answer.text.strip() or actual != answer.text:
        raise UserError(
            f"{location}: the answer {answer.text!r} is not at answer_start={answer.answer_start}, "
            f"where the context has {actual!r}; offsets must count characters"
        )
    return span
