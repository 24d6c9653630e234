"""`baseline ngram`: a word-level Kneser-Ney language model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.baselines.artifacts import fit_or_load_result, load_baseline_model, save_baseline_model
from lexkiln.baselines.text.config import NgramConfig
from lexkiln.baselines.text.corpus import WordVocabulary, read_line_splits
from lexkiln.baselines.text.language_modeling.kneser_ney import KneserNeyModel
from lexkiln.baselines.text.language_modeling.perplexity import NextWordPredictConfig, WordPerplexityEvaluator
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import build_config
from lexkiln.training.run_directory import RunDirectory


def train(data: str | Path, run: RunDirectory, config: NgramConfig) -> dict[str, Any]:
    """Fit the model to the training lines of `data`, and return its perplexity on the held-out lines."""
    drop_counts = Counter[str]()
    splits, overlap = read_line_splits(data, config, run, drop_counts)

    def fit_and_score() -> dict[str, Any]:
        sentences = [config.words.tokenize(line) for line in splits["train"]]
        vocabulary = WordVocabulary.from_sentences(sentences, config.vocabulary)
        model = KneserNeyModel.fit(vocabulary.encode(sentences), len(vocabulary.words), config.order)
        metadata = {"vocabulary": vocabulary.words, "words": config.words.model_dump()}
        save_baseline_model(run, metadata, model.to_arrays())
        evaluator = WordPerplexityEvaluator(model, vocabulary, config.words)
        return evaluator.score(splits, run) | {"dropped": dict(drop_counts)}

    return fit_or_load_result(config, run, storage.compute_fingerprint(splits), splits, fit_and_score, overlap)


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the perplexity of each line of `inputs`, and the most probable next words of each literal text."""
    config = build_config(NextWordPredictConfig, overrides)
    metadata, arrays = load_baseline_model(run)
    vocabulary = WordVocabulary(metadata["vocabulary"])
    model = KneserNeyModel.from_arrays(arrays, len(vocabulary.words))
    evaluator = WordPerplexityEvaluator(model, vocabulary, WordTokenizerConfig(**metadata["words"]))
    return evaluator.predict(inputs, config)
