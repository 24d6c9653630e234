"""One evaluation for all word-level language models, so that their perplexities are comparable."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import Field, PositiveInt

from lexkiln.baselines.artifacts import PredictionRows, score_baseline_splits
from lexkiln.baselines.text.corpus import BOS_ID, UNK_ID, WordVocabulary, read_input_lines
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.training.run_directory import RunDirectory


class WordLanguageModel(Protocol):
    """The interface that `WordPerplexityEvaluator` requires of a model."""

    def compute_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the probability of each token of concatenated sentences, given the preceding ones in its sentence."""

    def compute_next_token_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the distribution [vocab_size] of the token that follows the sentence prefix `token_ids`."""


class NextWordPredictConfig(CorpusReadConfig):
    """The config of `predict` for a word-level language model."""

    top_k: PositiveInt = Field(5, description="The number of most probable next words to return for a literal text.")


@dataclass(frozen=True)
class WordPerplexityEvaluator:
    """Scores each line independently. The predicted tokens are its words and the end of the line."""

    model: WordLanguageModel
    vocabulary: WordVocabulary
    tokenizer_config: WordTokenizerConfig

    def score(self, splits: Mapping[str, Sequence[str]], run: RunDirectory) -> dict[str, Any]:
        """Return the perplexity of the held-out `splits`, and write that of each line to the predictions of `run`."""
        predictable_word_count = len(self.vocabulary.words) - 1  # BOS is never predicted.
        return {"vocabulary": predictable_word_count, **score_baseline_splits(run, splits, self._score_lines)}

    def _score_lines(self, lines: Sequence[str]) -> tuple[dict[str, Any], PredictionRows]:
        """Return the metrics of all `lines` together, and a row with the perplexity of each."""
        token_ids = self.vocabulary.encode(map(self.tokenizer_config.tokenize, lines))
        losses = -np.log(self.model.compute_token_probs(token_ids)) * (token_ids != BOS_ID)
        line_starts = np.flatnonzero(token_ids == BOS_ID)
        line_token_counts = np.diff(line_starts, append=len(token_ids)) - 1
        perplexities = np.exp(np.add.reduceat(losses, line_starts) / line_token_counts).tolist()
        token_count = len(token_ids) - len(lines)
        mean_loss = float(losses.sum() / token_count)
        metrics = {
            "perplexity": math.exp(mean_loss),
            "loss": mean_loss,
            "unknown_words": float((token_ids == UNK_ID).sum() / token_count),
        }
        rows = [{"input": line, "perplexity": value} for line, value in zip(lines, perplexities, strict=True)]
        return {"examples": len(lines), "words": token_count, "metrics": metrics}, rows

    def predict(self, inputs: Sequence[str | Path], config: NextWordPredictConfig) -> dict[str, Any]:
        """Return the perplexity of each line of `inputs`, and the most probable next words of each literal text."""
        _, rows = self._score_lines(read_input_lines(inputs, config))
        literal_texts = set(map(str, inputs))
        for row in rows:
            if row["input"] in literal_texts:
                row["candidates"] = self._predict_next_words(row["input"], config.top_k)
        return {"predictions": rows}

    def _predict_next_words(self, text: str, top_k: int) -> PredictionRows:
        prefix_ids = self.vocabulary.encode([self.tokenizer_config.tokenize(text)])[:-1]
        probs = self.model.compute_next_token_probs(prefix_ids)
        top_ids = np.argsort(-probs, stable=True)[:top_k]
        return [{"token": self.vocabulary.words[word_id], "score": float(probs[word_id])} for word_id in top_ids]
