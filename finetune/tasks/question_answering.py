"""Extractive question answering (SQuAD 1.1 and 2.0), with sliding windows over long passages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.tokenization.input_template import compute_sliding_windows
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.squad import compute_answer_metrics, find_best_null_threshold
from lexkiln.finetune.config import TaskTrainingOptions
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask, Prediction
from lexkiln.models.config import TextModelConfig
from lexkiln.models.task_heads import TaskHeadModel
from lexkiln.text_utils import compute_unspaced_fraction, is_combining_mark

# Answers are scored by character if a larger fraction of the passage is Japanese.
_MAX_UNSPACED_FRACTION_FOR_WORD_SCORES = 0.2


class _PassageLayout(NamedTuple):
    """Maps between the characters of a passage and the token positions in its sequences."""

    offsets: np.ndarray  # [passage_token_count, 2]: the start and stop character of each token
    windows: list[range]  # the passage tokens in each sequence
    passage_start: int  # the position of the first passage token in every sequence


class QuestionAnsweringTask(FinetuningTask):
    """Predicts the start and end token of an answer. The first token of a sequence represents "no answer"."""

    @staticmethod
    def infer_head_config(
        task_name: str, splits: Mapping[str, list[Any]], model_config: TextModelConfig, options: TaskTrainingOptions
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    @property
    def _allows_no_answer(self) -> bool:
        return self.metadata.name == "squad2"

    @property
    def _no_answer_threshold(self) -> float:
        return self.metadata.no_answer_threshold or 0.0

    def validate_labels(self, examples: Sequence[SquadExample]) -> bool:
        if self._allows_no_answer:
            return all(example.answer_spans is not None for example in examples)
        return all(example.answer_spans for example in examples)

    def _iter_encoded_examples(self, examples: Sequence[SquadExample]) -> Iterator[EncodedExample]:
        contexts = list(dict.fromkeys(example.context for example in examples))  # Most have several questions.
        encoded_contexts = {
            context: (np.array(encoding.ids), np.array(encoding.offsets))
            for context, encoding in zip(contexts, self.tokenizer.encode_with_offsets(contexts), strict=True)
        }
        encoded_questions = self.tokenize_texts([example.question for example in examples])
        template = self.input_templates[2]
        max_length = self.get_max_text_length(2)
        for example, full_question_ids in zip(examples, encoded_questions, strict=True):
            context_ids, offsets = encoded_contexts[example.context]
            if not len(context_ids):
                raise UserError(f"{example.source_location}: the context is empty")
            question_ids = full_question_ids[: max_length // 2]
            windows = compute_sliding_windows(len(context_ids), max_length - len(question_ids), self.metadata.overlap)
            sequences = [template(question_ids, context_ids[window.start : window.stop]) for window in windows]
            layout = _PassageLayout(offsets, windows, template.get_text_offset(1, question_ids, context_ids))
            token_count = sum(len(input_ids) for input_ids, _ in sequences)
            spans = example.answer_spans
            yield EncodedExample(
                sequences,
                token_indices=np.arange(token_count),
                output_size=token_count,
                targets={} if spans is None else {"labels": _compute_answer_positions(spans, layout)},
                is_truncated=len(question_ids) < len(full_question_ids),
                decoding_context=layout,
            )

    def _decode_predictions(
        self, model: TaskHeadModel, hidden_states: Tensor, batch: Sequence[EncodedExample], examples: Sequence[Any]
    ) -> list[Prediction]:
        lengths = [len(input_ids) for encoded in batch for input_ids, _ in encoded.sequences]
        logits = model.compute_logits(hidden_states, lengths).cpu().numpy()
        window_logits = iter(np.split(logits, np.cumsum(lengths)[:-1]))
        return [
            self._find_best_span(
                [next(window_logits) for _ in encoded.sequences], encoded.decoding_context, example.context
            )
            for encoded, example in zip(batch, examples, strict=True)
        ]

    def _find_best_span(self, window_logits: Sequence[np.ndarray], layout: _PassageLayout, context: str) -> Prediction:
        """Return the span with the highest sum of start and end logits in any window.

        Each of `window_logits` has shape [sequence_length, 2]. In the result, `score` is the span's probability within
        its window, and `doubt` is the lowest no-answer score of any window minus the span's score.
        """
        max_length = min(self.metadata.max_answer_tokens, self.metadata.seq_len)
        best_score = -np.inf
        start_token = 0
        end_token = 0
        probability = 0.0
        for window, logits in zip(layout.windows, window_logits, strict=True):
            start_logits, end_logits = logits[layout.passage_start :][: len(window)].T
            padded_end_logits = np.append(end_logits, [-np.inf] * (max_length - 1))
            # span_scores[start, end_offset] is the score of the span from `start` to `start + end_offset`.
            span_scores = start_logits[:, None] + sliding_window_view(padded_end_logits, max_length)
            start, end_offset = divmod(int(span_scores.argmax()), max_length)
            if span_scores[start, end_offset] > best_score:
                best_score = span_scores[start, end_offset]
                start_token = window.start + start
                end_token = start_token + end_offset
                probability = np.exp(best_score - np.logaddexp.reduce(logits).sum())
        span = _align_span(context, int(layout.offsets[start_token, 0]), int(layout.offsets[end_token, 1]))
        null_score = min(logits[0].sum() for logits in window_logits)
        return {
            "answer": context[span.start : span.stop],
            "start": span.start,
            "end": span.stop,
            "score": float(probability),
            "doubt": float(null_score - best_score),
        }

    def get_answer_text(self, prediction: Prediction) -> str:
        """Return the predicted answer, or for `squad2` an empty string if the no-answer threshold is exceeded."""
        is_unanswerable = self._allows_no_answer and prediction["doubt"] > self._no_answer_threshold
        return "" if is_unanswerable else prediction["answer"]

    def _score_answers(self, examples: Sequence[SquadExample], answers: Sequence[str]) -> np.ndarray:
        """Return the exact match and the F1 of each of `answers`, as an array of shape [example_count, 2]."""
        scores = []
        for example, answer in zip(examples, answers, strict=True):
            by_character = compute_unspaced_fraction(example.context) > _MAX_UNSPACED_FRACTION_FOR_WORD_SCORES
            scores.append(compute_answer_metrics(answer, example.answer_texts, by_character, self._allows_no_answer))
        return np.array(scores)

    def find_no_answer_threshold(self, examples: Sequence[SquadExample], predictions: Sequence[Prediction]) -> float:
        """Return the value of task.no_answer_threshold that maximizes the F1 of `predictions` on `examples`."""
        f1_with_answer = self._score_answers(examples, [prediction["answer"] for prediction in predictions])[:, 1]
        f1_without_answer = self._score_answers(examples, [""] * len(examples))[:, 1]
        null_score_diffs = np.array([prediction["doubt"] for prediction in predictions])
        return find_best_null_threshold(null_score_diffs, f1_with_answer - f1_without_answer)

    def score_predictions(self, examples: Sequence[SquadExample], predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Return exact match and F1 in percent; for `squad2`, also of the answerable and unanswerable questions."""
        scores = 100 * self._score_answers(examples, list(map(self.get_answer_text, predictions)))
        scores_by_prefix = {"": scores}
        details = {}
        if self._allows_no_answer:
            has_answer = np.array([bool(example.answer_spans) for example in examples])
            scores_by_prefix |= {"has_answer_": scores[has_answer], "no_answer_": scores[~has_answer]}
            details["no_answer_threshold"] = self._no_answer_threshold
        metrics = {
            prefix + name: float(mean)
            for prefix, subset in scores_by_prefix.items()
            if len(subset)
            for name, mean in zip(("exact_match", "f1"), subset.mean(0), strict=True)
        }
        return {"metrics": metrics} | details

    def format_predictions(
        self, split: str, examples: Sequence[SquadExample], predictions: Sequence[Prediction]
    ) -> tuple[Path, str]:
        """Return a JSON file that maps question ids to answers, as the official evaluation scripts expect."""
        answers = {
            example.id: self.get_answer_text(prediction)
            for example, prediction in zip(examples, predictions, strict=True)
        }
        return Path(f"{split}.json"), json.dumps(answers, ensure_ascii=False, indent=1) + "\n"


def _compute_answer_positions(answer_spans: Sequence[range], layout: _PassageLayout) -> np.ndarray:
    """Return the start and end position of the first answer in each sequence, with shape [window_count, 2].

    Both positions are 0 in a window that does not contain the entire answer.
    """
    positions = np.zeros((len(layout.windows), 2), np.int64)
    if answer_spans:
        span = answer_spans[0]
        start_token = min(int(np.searchsorted(layout.offsets[:, 1], span.start, "right")), len(layout.offsets) - 1)
        end_token = max(int(np.searchsorted(layout.offsets[:, 0], span.stop, "left")) - 1, start_token)
        for index, window in enumerate(layout.windows):
            if start_token in window and end_token in window:
                positions[index] = np.array([start_token, end_token]) - window.start + layout.passage_start
    return positions


def _align_span(text: str, start: int, stop: int) -> range:
    """Return `start:stop` without surrounding whitespace, extended so that no character loses its combining marks.

    Token offsets can include a leading space, and a token boundary can fall between a kana and its voicing mark.
    """
    start += len(text[start:stop]) - len(text[start:stop].lstrip())
    stop = start + len(text[start:stop].rstrip())
    while 0 < start < stop and is_combining_mark(text[start]):
        start -= 1
    while start < stop < len(text) and is_combining_mark(text[stop]):
        stop += 1
    return range(start, stop)
