"""Multiple choice: the question is paired with each choice, and a softmax runs over the pairs' logits."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lexkiln.data.labeled.multiple_choice import MultipleChoiceExample
from lexkiln.errors import UserError
from lexkiln.finetune.config import TaskTrainingOptions
from lexkiln.finetune.tasks.base import EncodedExample, FinetuningTask, Prediction
from lexkiln.finetune.tasks.sequence_classification import get_pooled_indices, truncate_longest_first
from lexkiln.models.config import TextModelConfig
from lexkiln.models.task_heads import TaskHeadModel
from lexkiln.training.task import Batch


class MultipleChoiceTask(FinetuningTask):
    """Selects one of each question's choices. An example has one sequence for each of them."""

    supports_cuda_graphs = False

    @staticmethod
    def infer_head_config(
        task_name: str, splits: Mapping[str, list[Any]], model_config: TextModelConfig, options: TaskTrainingOptions
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if model_config.architecture.model_class == "gpt":  # transformers has no such head for decoders.
            raise UserError(
                f"fine-tuning for {task_name} needs a BERT; score a GPT with `lexkiln evaluate {task_name}` instead"
            )
        return {}, {}

    def _iter_encoded_examples(self, examples: Sequence[MultipleChoiceExample]) -> Iterator[EncodedExample]:
        all_texts = [text for example in examples for text in (example.question, *example.choices)]
        tokenized_texts = iter(self.tokenize_texts(all_texts))
        max_length = self.get_max_text_length(2)
        for example in examples:
            question = next(tokenized_texts)
            choices = [next(tokenized_texts) for _ in example.choices]
            pairs = (truncate_longest_first([question, choice], max_length) for choice in choices)
            sequences = [self.input_templates[2](*pair) for pair in pairs]
            lengths = [len(input_ids) for input_ids, _ in sequences]
            starts = np.cumsum([0, *lengths[:-1]])
            pooled_indices = [
                start + get_pooled_indices(self.config, length) for start, length in zip(starts, lengths, strict=True)
            ]
            yield EncodedExample(
                sequences,
                np.concatenate(pooled_indices),
                len(choices),
                {} if example.answer_index is None else {"labels": np.array([example.answer_index])},
                is_truncated=len(question) + max(map(len, choices)) > max_length,
                decoding_context=list(map(len, pooled_indices)),
            )

    def build_batch(self, examples: Sequence[EncodedExample], tp_size: int) -> Batch:
        batch = super().build_batch(examples, tp_size)
        choice_counts = batch.inputs["output_counts"][:, None]
        choice_numbers = torch.arange(int(choice_counts.max()))
        choice_indices = choice_counts.cumsum(0) - choice_counts + choice_numbers
        inputs = batch.inputs | {
            "output_counts": torch.tensor(_list_pooled_counts(examples)),
            "choice_indices": choice_indices.masked_fill(choice_numbers >= choice_counts, -1),
        }
        return Batch(inputs, batch.counts)

    def _decode_predictions(
        self, model: TaskHeadModel, hidden_states: Tensor, batch: Sequence[EncodedExample], examples: Sequence[Any]
    ) -> list[Prediction]:
        logits = model.compute_logits(hidden_states, _list_pooled_counts(batch))[:, 0].cpu()
        predictions = []
        for example, choice_logits in zip(
            examples, logits.split([encoded.output_size for encoded in batch]), strict=True
        ):
            probability, index = (value.item() for value in choice_logits.softmax(0).max(0))
            predictions.append({"label": index, "answer": example.choices[index], "score": probability})
        return predictions

    def validate_labels(self, examples: Sequence[MultipleChoiceExample]) -> bool:
        return all(example.answer_index is not None for example in examples)

    def score_predictions(
        self, examples: Sequence[MultipleChoiceExample], predictions: Sequence[Prediction]
    ) -> dict[str, Any]:
        pairs = zip(examples, predictions, strict=True)
        correct_count = sum(example.answer_index == prediction["label"] for example, prediction in pairs)
        return {"metrics": {"accuracy": correct_count / len(examples)}}

    def format_predictions(
        self, split: str, examples: Sequence[MultipleChoiceExample], predictions: Sequence[Prediction]
    ) -> tuple[Path, str]:
        rows = (
            {"question": example.question, "choices": example.choices, "true": example.answer_index} | prediction
            for example, prediction in zip(examples, predictions, strict=True)
        )
        return Path(f"{split}.jsonl"), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _list_pooled_counts(examples: Sequence[EncodedExample]) -> list[int]:
    """Return the number of pooled tokens in each sequence of `examples`."""
    return [count for example in examples for count in example.decoding_context]
