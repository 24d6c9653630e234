"""`predict` for a fine-tuned model: reads texts or files, runs the model and formats the results."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lexkiln.data.io.files import FileRange
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.conllu import ConlluSentence, ConlluWord
from lexkiln.data.labeled.multiple_choice import MultipleChoiceExample, read_multiple_choice_examples
from lexkiln.data.labeled.prediction_inputs import (
    LocatedText,
    read_classification_inputs,
    read_lines_unless_conll,
    read_prediction_inputs,
)
from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import UserError
from lexkiln.evaluation.tagging_inputs import format_tagging_results, read_tagging_inputs
from lexkiln.evaluation.task_dataset import read_task_examples
from lexkiln.finetune.config import TaskInferenceConfig
from lexkiln.finetune.evaluation import load_finetuning_task, warn_if_truncated
from lexkiln.finetune.tasks.base import FinetuningTask, Prediction
from lexkiln.finetune.tasks.question_answering import QuestionAnsweringTask
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

# A sentence ends at a Japanese full stop that is not inside corner brackets.
_SENTENCE_PATTERN = re.compile(r"(?:「[^「」]*」|[^。])+。*|。+")


def predict_with_task_head(
    source: PretrainedModelSource, inputs: Sequence[str | Path], config: TaskInferenceConfig
) -> dict[str, Any]:
    """Apply the model in `source` to `inputs`, which are texts or files, and return the result of `predict`."""
    task = load_finetuning_task(source, None, config)
    head_type = task.config.task_head
    metadata = task.metadata
    drop_counts = Counter[str]()
    examples: list[Any]
    if head_type == "sequence":
        examples = read_classification_inputs(inputs, config, bool(metadata.pairs), drop_counts)
    elif head_type == "tokens":
        examples, texts = read_tagging_inputs(
            inputs, config, metadata.name, task.config.labels, metadata.longest_unspaced_word, drop_counts
        )
    elif head_type == "choice":
        examples = _read_choice_questions(inputs, config, drop_counts)
    elif head_type == "span":
        examples = _read_questions(task, inputs, config, drop_counts)
    else:
        examples = _read_sentences(task, inputs, config, drop_counts)
    task.validate_labels(examples)
    model, device = config.load_model(source)
    predictions, truncated_count = task.predict(model, examples, Mesh(device=device))
    warn_if_truncated(truncated_count, len(examples), "input", task)
    if head_type == "tokens":
        rows = format_tagging_results(metadata.name, examples, texts, predictions)
    else:
        rows = [_format_result_row(task, *pair) for pair in zip(examples, predictions, strict=True)]
    result: dict[str, Any] = {"predictions": rows, "truncated": truncated_count}
    if drop_counts:
        result["dropped"] = dict(drop_counts)
    if head_type == "parse":
        _, conllu_text = task.format_predictions("", examples, predictions)
        result["text"] = conllu_text.removesuffix("\n")
    return result


def _read_questions(
    task: FinetuningTask, inputs: Sequence[str | Path], config: TaskInferenceConfig, drop_counts: Counter[str]
) -> list[SquadExample]:
    """Return questions without answers, from SQuAD files or from alternating questions and passages."""

    def read_passage(path: Path) -> list[LocatedText]:
        return [(str(path), "".join(LineReader(FileRange(path), config, Counter()).read_validated_lines()))]

    examples, texts = read_prediction_inputs(
        inputs, read_passage, lambda path: read_task_examples(task.metadata.name, path, config, drop_counts, "ignored")
    )
    if examples:
        return [replace(example, answer_spans=None) for example in examples]
    if len(texts) % 2:
        raise UserError(f"got {len(texts)} input(s); pass each question followed by its passage, or a SQuAD file")
    return [
        SquadExample(location, str(number), question, passage)
        for number, ((location, question), (_, passage)) in enumerate(zip(texts[::2], texts[1::2], strict=True), 1)
    ]


def _read_choice_questions(
    inputs: Sequence[str | Path], config: TaskInferenceConfig, drop_counts: Counter[str]
) -> list[MultipleChoiceExample]:
    """Return the questions in tables, or the one that consists of the first text and the choices that follow it."""
    examples, texts = read_prediction_inputs(
        inputs, lambda _: None, lambda path: read_multiple_choice_examples(path, config, drop_counts, "ignored")
    )
    if examples:
        return examples
    (location, question), *choices = texts
    if len(choices) < 2:
        raise UserError(f"got {len(texts)} input(s); pass a question followed by two or more choices, or a table")
    return [MultipleChoiceExample(location, question.strip(), tuple(text.strip() for _, text in choices))]


def _read_sentences(
    task: FinetuningTask, inputs: Sequence[str | Path], config: TaskInferenceConfig, drop_counts: Counter[str]
) -> list[ConlluSentence]:
    """Return the sentences to parse, from CoNLL-U files or from raw text that is split into sentences."""
    examples, texts = read_prediction_inputs(
        inputs,
        lambda path: read_lines_unless_conll(path, config, set(task.config.labels)),
        lambda path: read_task_examples(task.metadata.name, path, config, drop_counts, "ignored"),
    )
    return examples or [
        ConlluSentence(location, sentence.strip())
        for location, text in texts
        for line in text.split("\n")
        for sentence in _SENTENCE_PATTERN.findall(line)
        if sentence.strip()
    ]


def _format_result_row(task: FinetuningTask, example: Any, prediction: Prediction) -> dict[str, Any]:
    if isinstance(task, QuestionAnsweringTask):
        row = {"id": example.id, "question": example.question} | prediction
        return row if task.get_answer_text(prediction) else row | {"answer": "", "start": None, "end": None}
    if isinstance(example, MultipleChoiceExample):
        return {"input": example.question} | prediction
    if isinstance(example, LabeledText):
        return example.input_fields | prediction
    return {"input": example.text, "words": [ConlluWord(*word)._asdict() for word in prediction["words"]]}
