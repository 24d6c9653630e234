"""`baseline tfidf`: a linear model on sparse n-gram vectors for `classify` and GLUE, and cosine similarity search."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from lexkiln.baselines.artifacts import (
    NamedArrays,
    PredictionRows,
    fit_or_load_result,
    load_baseline_model,
    require_extra,
    save_baseline_model,
)
from lexkiln.baselines.text.classification.dataset import read_labeled_corpus
from lexkiln.baselines.text.classification.vectorizer import (
    SparseMatrix,
    TextVectorizer,
    TextVectorizerConfig,
    build_pair_features,
)
from lexkiln.baselines.text.config import TfidfConfig
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import build_config
from lexkiln.data.labeled.config import COLUMN_KEYS, ExampleReadConfig
from lexkiln.data.labeled.prediction_inputs import read_classification_inputs
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.errors import UserError
from lexkiln.evaluation.classification import ClassificationEvaluator
from lexkiln.evaluation.task_dataset import evaluate_dataset
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

_QUERY_BATCH_SIZE = 64
# The curvature of the squared error is four times the maximum curvature of the log loss, so its penalty is scaled too.
_RIDGE_PENALTY_SCALE = 4


class _PredictConfig(ExampleReadConfig):
    search: NonNegativeInt = Field(
        0, description="The number of training texts with the highest cosine similarity to return for each input."
    )


class _TfidfModel:
    """A fitted vectorizer and linear model, restored from the `metadata` and `arrays` that `train` stores."""

    def __init__(self, metadata: Mapping[str, Any], arrays: NamedArrays) -> None:
        self._labels = metadata["labels"]
        self._training_examples = metadata["training"]
        self._weights = arrays["weights"]
        self._bias = arrays["bias"]
        self._vectorizer = TextVectorizer(
            TextVectorizerConfig(**metadata["features"]), WordTokenizerConfig(**metadata["words"])
        )
        self._vectorizer.terms = metadata["terms"]
        self._vectorizer.idf = {analyzer: arrays[f"idf.{analyzer}"] for analyzer in metadata["terms"]}

    def predict(self, examples: Sequence[LabeledText]) -> PredictionRows:
        """Return each example's most probable label and its probability, or its value for a regression."""
        from scipy.special import softmax

        outputs = _build_features(examples, self._vectorizer.transform) @ self._weights + self._bias
        if len(self._labels) == 1:
            return [{"value": value} for value in outputs[:, 0].tolist()]
        return [{"label": self._labels[probs.argmax()], "score": float(probs.max())} for probs in softmax(outputs, 1)]

    def find_nearest_texts(self, examples: Sequence[LabeledText], top_k: int) -> list[PredictionRows]:
        """Return for each example the `top_k` training texts with the highest nonzero cosine similarity."""
        documents = [{"text": " | ".join(texts), "label": label} for texts, label in self._training_examples]
        document_matrix = self._vectorizer.transform([document["text"] for document in documents]).T.tocsr()
        queries = self._vectorizer.transform([" | ".join(example.texts) for example in examples])
        results = []
        for start in range(0, len(examples), _QUERY_BATCH_SIZE):
            for cosines in (queries[start : start + _QUERY_BATCH_SIZE] @ document_matrix).toarray():
                top_indices = np.argsort(-cosines, stable=True)[:top_k]
                results.append(
                    [documents[index] | {"cosine": float(cosines[index])} for index in top_indices if cosines[index]]
                )
        return results


def _build_features(examples: Sequence[LabeledText], transform_fn: Callable[[list[str]], SparseMatrix]) -> SparseMatrix:
    """Return one feature row per example. `transform_fn` receives all first texts, followed by any second texts."""
    text_columns = zip(*(example.texts for example in examples), strict=True)
    vectors = transform_fn([text for column in text_columns for text in column])
    example_count = len(examples)
    if vectors.shape[0] == example_count:
        return vectors
    return build_pair_features(vectors[:example_count], vectors[example_count:])


def _fit_linear_model(features: SparseMatrix, targets: np.ndarray, output_size: int, penalty: float) -> NamedArrays:
    """Return the weights and bias of a logistic regression, or of a ridge regression if `output_size` is 1."""
    from sklearn.linear_model import LogisticRegression, Ridge

    if output_size == 1:
        fitted_outputs = np.array([0])
        estimator = Ridge(_RIDGE_PENALTY_SCALE * penalty)
    else:
        fitted_outputs = np.unique(targets)
        if len(fitted_outputs) == 1:
            raise UserError("every training example has the same label; at least two classes are required")
        estimator = LogisticRegression(alpha=penalty, solver="newton-cg", tol=1e-5)
    estimator.fit(features, targets)
    weights = np.zeros((features.shape[1], output_size), np.float32)
    bias = np.full(output_size, -np.inf)  # A class without training examples has probability 0.
    bias[fitted_outputs] = 0
    # For two classes, scikit-learn has coefficients only for the second.
    coefficients = np.atleast_2d(estimator.coef_)
    weighted_outputs = fitted_outputs[-len(coefficients) :]
    weights[:, weighted_outputs] = coefficients.T
    bias[weighted_outputs] = estimator.intercept_
    return {"weights": weights, "bias": bias}


def train(data: str | Path, run: RunDirectory, config: TfidfConfig) -> dict[str, Any]:
    """Fit the vectorizer and the linear model to the labeled texts in `data`, and return the scores."""
    require_extra("tfidf", "sklearn")
    task_name, dataset, labels, evaluator = read_labeled_corpus(data, config, run)
    train_examples = dataset.splits["train"]

    def fit_and_score() -> dict[str, Any]:
        vectorizer = TextVectorizer(config.features, config.words)
        targets = evaluator.encode_labels(train_examples)
        assert targets is not None
        features = _build_features(train_examples, vectorizer.fit_transform)
        log.info(f"{task_name}: fitting a linear model to {features.shape[1]:,} features")
        arrays = _fit_linear_model(features, targets, len(labels), config.penalty)
        arrays |= {f"idf.{analyzer}": idf for analyzer, idf in vectorizer.idf.items()}
        metadata = config.model_dump(include={"words", "features"}) | {
            "labels": labels,
            "terms": vectorizer.terms,
            "columns": config.model_dump(include=COLUMN_KEYS, exclude_none=True),
            "training": [[example.texts, example.label] for example in train_examples],
        }
        save_baseline_model(run, metadata, arrays)
        model = _TfidfModel(metadata, arrays)
        return evaluate_dataset(
            task_name, evaluator, lambda _, examples: model.predict(examples), dataset, run.predictions_directory
        )

    fingerprint = f"{task_name} {dataset.fingerprint}"
    return fit_or_load_result(config, run, fingerprint, dataset.splits, fit_and_score, dataset.overlap)


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Classify the texts and files in `inputs`, and add the nearest training texts if `search` is set."""
    metadata, arrays = load_baseline_model(run)
    config = build_config(_PredictConfig, overrides, metadata["columns"])
    model = _TfidfModel(metadata, arrays)
    first_training_texts, _ = metadata["training"][0]
    has_text_pairs = len(first_training_texts) == 2
    drop_counts = Counter[str]()
    examples = read_classification_inputs(inputs, config, has_text_pairs, drop_counts)
    ClassificationEvaluator("classify", metadata["labels"], has_text_pairs).validate_labels(examples)
    predictions = model.predict(examples)
    rows = [example.input_fields | prediction for example, prediction in zip(examples, predictions, strict=True)]
    result: dict[str, Any] = {"predictions": rows} | ({"dropped": dict(drop_counts)} if drop_counts else {})
    if not config.search:
        return result | {"truncated": 0}
    for row, nearest_texts in zip(rows, model.find_nearest_texts(examples, config.search), strict=True):
        row["nearest"] = nearest_texts
    return result
