"""Reads a user's own multiple-choice questions from a table."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lexkiln.config import parse_list
from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.labeled.config import TableReadConfig
from lexkiln.data.labeled.tables import read_table
from lexkiln.errors import UserError
from lexkiln.evaluation.few_shot.choices import (
    LETTERS,
    Choices,
    find_choice_columns,
    format_cell,
    get_answer_index,
    infer_answer_format,
    read_choices,
)
from lexkiln.evaluation.few_shot.config import MultipleChoiceConfig
from lexkiln.evaluation.few_shot.tasks import FewShotExample, Row, build_choice_example, get_text
from lexkiln.text_utils import normalize_name

# Names are compared without spaces, underscores and hyphens. The first that a table has is used.
_QUESTION_NAMES = (
    *("question", "questiontext", "問題", "問題文", "質問", "設問", "問い"),
    *("prompt", "query", "stem", "goal", "input", "text", "q"),
)
_ANSWER_NAMES = (
    *("answerindex", "answeridx", "answerkey", "correctanswer", "correctoption", "correctchoice", "correct", "正解"),
    *("answer", "label", "gold", "target", "答え", "解答", "正答"),
)
_PASSAGE_NAMES = ("passage", "context", "article", "paragraph", "本文")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_DEFAULT_TEMPLATES = {"text": "Question: {question}\nAnswer:", "letter": "{question}\n{options}\nAnswer:"}


class _Columns(NamedTuple):
    question: str | None
    choices: list[str]
    answer: str | None


class _Question(NamedTuple):
    location: str
    prompt: str
    choices: Choices
    answer: str


def read_user_questions(
    paths: Sequence[Path], config: MultipleChoiceConfig, table_config: TableReadConfig, drop_counts: Counter[str]
) -> list[FewShotExample]:
    """Return the questions in the files of one split, and count dropped rows by reason in `drop_counts`."""
    questions = [question for path in paths for question in _read_questions(path, config, table_config, drop_counts)]
    answer_format = config.answer_format or infer_answer_format(
        [(question.location, question.answer, question.choices) for question in questions], config.bad_records == "skip"
    )
    examples = []
    for location, prompt, choices, answer in questions:
        with BadRecordHandler(config.bad_records, drop_counts):
            texts = choices.texts if config.continuation == "text" else tuple(LETTERS[: len(choices.texts)])
            answer_index = get_answer_index(location, answer, choices, answer_format)
            delimiter = "" if prompt[-1:].isspace() else " "
            examples.append(build_choice_example(location, prompt, texts, answer_index, delimiter))
    return examples


def _read_questions(
    path: Path, config: MultipleChoiceConfig, table_config: TableReadConfig, drop_counts: Counter[str]
) -> list[_Question]:
    table = read_table(path, table_config, drop_counts, lambda names: all(_find_columns(names, config)))
    if not table.column_names:
        return []
    columns = _find_columns(table.column_names, config)
    for key, column in zip(("question_key", "choice_keys", "answer_key"), columns, strict=True):
        if not column:
            raise UserError(
                f"{path}: cannot find {key}={getattr(config, key) or '...'} among the columns {table.column_names}; "
                "set that key or, if the file has no header, name its columns: columns=question,A,B,C,D,answer"
            )
    assert columns.question
    assert columns.answer
    template = config.template.replace("\\n", "\n") if config.template else _DEFAULT_TEMPLATES[config.continuation]
    _validate_template(template, path, table.column_names)
    passage_column = None if config.template else _find_column(table.column_names, None, _PASSAGE_NAMES)
    questions = []
    for location, row in table.rows:
        with BadRecordHandler(config.bad_records, drop_counts):
            choices = _clean_choices(location, read_choices(location, row, columns.choices))
            if len(choices.texts) > len(LETTERS) and (config.continuation == "letter" or "{options}" in template):
                raise UserError(f"{location}: {len(choices.texts)} choices are more than the letters A to Z can name")
            prompt = _fill_template(location, template, row, columns.question, choices)
            if passage_column not in (None, columns.question):
                prompt = f"{_clean_text(format_cell(location, row.get(passage_column)))}\n{prompt}".lstrip()
            questions.append(_Question(location, prompt, choices, get_text(location, row, columns.answer)))
    return questions


def _find_columns(column_names: Sequence[str], config: MultipleChoiceConfig) -> _Columns:
    if config.choice_keys:
        explicit_columns = list(map(normalize_name, parse_list(config.choice_keys)))
        choice_columns = explicit_columns if set(explicit_columns) <= set(column_names) else []
    else:
        choice_columns = find_choice_columns(column_names)
    return _Columns(
        _find_column(column_names, config.question_key, _QUESTION_NAMES + _PASSAGE_NAMES),
        choice_columns,
        _find_column(column_names, config.answer_key, _ANSWER_NAMES),
    )


def _find_column(column_names: Sequence[str], explicit_name: str | None, candidates: Sequence[str]) -> str | None:
    if explicit_name:
        return normalize_name(explicit_name) if normalize_name(explicit_name) in column_names else None
    columns = {re.sub("[ _-]", "", name): name for name in column_names}
    return next((columns[candidate] for candidate in candidates if candidate in columns), None)


def _clean_text(text: str) -> str:
    """Return `text` stripped, with spaces for the no-break spaces of pasted text, which are tokenized differently."""
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


def _clean_choices(location: str, choices: Choices) -> Choices:
    """Return `choices` without surrounding white space, and without the letters of `A. red`, `B. blue`."""
    texts = list(map(_clean_text, choices.texts))
    if "" in texts:
        raise UserError(f"{location}: choice {texts.index('') + 1} of {len(texts)} is empty")
    # `A. Smith` and `B. Jones` may be names, but consecutive initials in every choice are far less likely than letters.
    matches = [
        re.fullmatch(rf"\(?{letter}[).:]\s+(.+)", text, re.IGNORECASE | re.DOTALL)
        for letter, text in zip(LETTERS, texts, strict=False)
    ]
    unlettered_texts = [match[1] for match in matches if match]
    return Choices(tuple(unlettered_texts if len(unlettered_texts) == len(texts) else texts), choices.labels)


def _validate_template(template: str, path: Path, column_names: Sequence[str]) -> None:
    names = list(map(normalize_name, _PLACEHOLDER.findall(template)))
    if not names:
        raise UserError("template has no placeholder, so all prompts would be equal; put {question} in it")
    if unknown_names := set(names) - {"question", "options", *column_names}:
        raise UserError(f"template has {{{min(unknown_names)}}}, but the columns of {path} are {column_names}")


def _fill_template(location: str, template: str, row: Row, question_column: str, choices: Choices) -> str:
    def get_value(match: re.Match[str]) -> str:
        name = normalize_name(match[1])
        if name == "question":
            return _clean_text(get_text(location, row, question_column))
        if name == "options":
            return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, choices.texts, strict=False))
        return _clean_text(format_cell(location, row.get(name)))

    return _PLACEHOLDER.sub(get_value, template)
