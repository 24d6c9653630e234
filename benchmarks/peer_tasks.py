"""Preprocessing and metrics for GLUE and SQuAD, as transformers' users write them. Only the readers are lexkiln's."""

from typing import Any

import numpy as np
import transformers
from torchmetrics.functional.text import squad

from lexkiln.data.labeled.glue import GLUE_TASKS

Columns = dict[str, list[Any]]


class GlueTask:
    """A GLUE classification task. `padding` is passed to `tokenizer`."""

    max_length = 128
    batch_size = 32
    model_class = transformers.AutoModelForSequenceClassification

    def __init__(self, name: str, tokenizer: Any, padding: str | bool) -> None:
        self._labels = GLUE_TASKS[name].labels
        self._tokenizer = tokenizer
        self._padding = padding
        self.model_options = {"num_labels": len(self._labels)}

    def encode_examples(self, examples: list[Any]) -> Columns:
        text_columns = map(list, zip(*(example.texts for example in examples), strict=True))
        encoding = self._tokenizer(*text_columns, truncation=True, max_length=self.max_length, padding=self._padding)
        return {**encoding, "labels": [self._labels.index(example.label) for example in examples]}

    def compute_metrics(self, examples: list[Any], output: Any) -> dict[str, float]:
        """Return the accuracy of `output`, the result of `Trainer.predict`."""
        return {"accuracy": float((output.predictions.argmax(1) == output.label_ids).mean())}


class SquadTask:
    """Extractive question answering over overlapping context windows. `padding` is passed to `tokenizer`."""

    max_length = 384
    batch_size = 12
    stride = 128
    max_answer_length = 30
    model_class = transformers.AutoModelForQuestionAnswering

    def __init__(self, tokenizer: Any, padding: str | bool) -> None:
        self._tokenizer = tokenizer
        self._padding = padding
        self.model_options: dict[str, Any] = {}

    def encode_examples(self, examples: list[Any]) -> Columns:
        """Return one row per window. The target of a window that does not contain the answer is position 0."""
        windows = self._tokenize_windows(examples)
        answer_positions = []
        for row, example_index in enumerate(windows.pop("overflow_to_sample_mapping")):
            span = examples[example_index].answer_spans[0]
            positions = [windows.char_to_token(row, offset, 1) for offset in (span.start, span.stop - 1)]
            answer_positions.append([0, 0] if None in positions else positions)
        start_positions, end_positions = np.array(answer_positions).T.tolist()
        return {**windows, "start_positions": start_positions, "end_positions": end_positions}

    def compute_metrics(self, examples: list[Any], output: Any) -> dict[str, float]:
        """Return the exact match and F1 of each example's best span in `output`, the result of `Trainer.predict`."""
        windows = self._tokenize_windows(examples)
        best_answers: dict[int, tuple[float, str]] = {}  # (score, text), by example index
        for row, example_index in enumerate(windows["overflow_to_sample_mapping"]):
            score, characters = self._find_best_span(windows, row, output)
            answer = (score, examples[example_index].context[characters])
            best_answers[example_index] = max(answer, best_answers.get(example_index, answer))
        predictions = [{"id": str(index), "prediction_text": text} for index, (_, text) in best_answers.items()]
        targets = [
            {"id": str(index), "answers": {"text": example.answer_texts}} for index, example in enumerate(examples)
        ]
        return {name: value.item() for name, value in squad(predictions, targets).items()}

    def _tokenize_windows(self, examples: list[Any]) -> Any:
        return self._tokenizer(
            [example.question.lstrip() for example in examples],
            [example.context for example in examples],
            max_length=self.max_length,
            padding=self._padding,
            truncation="only_second",
            stride=self.stride,
            return_overflowing_tokens=True,
        )

    def _find_best_span(self, windows: Any, row: int, output: Any) -> tuple[float, slice]:
        """Return the score of the best span in the window `row`, and its characters in the context."""
        positions = np.flatnonzero(np.array(windows.sequence_ids(row)) == 1)  # of the context's tokens
        start_logits, end_logits = (logits[row, positions] for logits in output.predictions)
        distances = positions - positions[:, None]  # [start, end]
        is_valid = (distances >= 0) & (distances < self.max_answer_length)
        scores = np.where(is_valid, start_logits[:, None] + end_logits, -np.inf)
        start_index, end_index = divmod(scores.argmax(), len(positions))
        offsets = windows.encodings[row].offsets
        return scores.max(), slice(offsets[positions[start_index]][0], offsets[positions[end_index]][1])
