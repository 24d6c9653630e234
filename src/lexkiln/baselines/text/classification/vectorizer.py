"""Sparse vectors of texts: binary, count or TF-IDF weights of word and character n-grams."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import Config
from lexkiln.errors import UserError

SparseMatrix = Any  # SciPy's sparse matrices have no type annotations.


class TextVectorizerConfig(Config):
    """The features of a `TextVectorizer`."""

    weighting: Literal["tfidf", "count", "binary"] = Field(
        "tfidf",
        description="The weight of a term in a text: its TF-IDF, its count (a bag of words), or 1 if it occurs "
        "(the union of one-hot vectors).",
    )
    word_ngrams: int = Field(
        2, ge=0, le=5, description="The maximum length of a word n-gram. 1 uses single words, and 0 uses no words."
    )
    char_ngrams: int = Field(
        4,
        ge=0,
        le=8,
        description="The maximum length of a character n-gram, within a word and the spaces around it. "
        "0 uses no character n-grams.",
    )
    min_documents: PositiveInt = Field(
        1, description="The minimum number of training texts in which a term must occur to become a feature."
    )

    @model_validator(mode="after")
    def _require_features(self) -> Self:
        if self.word_ngrams == 0 and self.char_ngrams == 0:
            raise ValueError("features.word_ngrams and features.char_ngrams cannot both be 0")
        return self


class TextVectorizer:
    """Converts texts to L2-normalized sparse vectors.

    Each analyzer, "word" or "char", contributes a block of columns, and is a key of `terms` and `idf`. The blocks are
    normalized separately first, so that neither dominates.
    """

    def __init__(self, config: TextVectorizerConfig, tokenizer_config: WordTokenizerConfig) -> None:
        self._config = config
        self._tokenizer_config = tokenizer_config
        self._max_ngram_lengths = {"word": config.word_ngrams, "char": config.char_ngrams}
        self.terms: dict[str, list[str]] = {}
        self.idf: dict[str, np.ndarray] = {}

    def fit_transform(self, texts: Sequence[str]) -> SparseMatrix:
        """Learn `terms` and `idf` from `texts`, and return their vectors, of shape [len(texts), feature_count].

        Pass only training texts: held-out texts would leak their terms and document frequencies into the model.
        """
        tokenized_texts = self._tokenize_texts(texts)
        min_documents = self._config.min_documents
        counts_by_analyzer = {}
        for analyzer, max_length in self._max_ngram_lengths.items():
            if max_length == 0:
                continue
            count_vectorizer = self._create_count_vectorizer(analyzer, min_df=min_documents)
            try:
                counts = count_vectorizer.fit_transform(tokenized_texts)
            except ValueError:
                raise UserError(
                    f"no term occurs in at least features.min_documents={min_documents} training texts; reduce it"
                ) from None
            counts_by_analyzer[analyzer] = counts
            document_frequencies = np.bincount(counts.indices)
            self.terms[analyzer] = count_vectorizer.get_feature_names_out().tolist()
            self.idf[analyzer] = np.log((1 + len(texts)) / (1 + document_frequencies)) + 1
        return self._apply_weighting(counts_by_analyzer)

    def transform(self, texts: Sequence[str]) -> SparseMatrix:
        """Return the vectors of `texts`, of shape [len(texts), feature_count]. Unknown terms are ignored."""
        tokenized_texts = self._tokenize_texts(texts)
        counts_by_analyzer = {
            analyzer: self._create_count_vectorizer(analyzer, vocabulary=terms).transform(tokenized_texts)
            for analyzer, terms in self.terms.items()
        }
        return self._apply_weighting(counts_by_analyzer)

    def _tokenize_texts(self, texts: Sequence[str]) -> list[str]:
        """Return each text with single spaces between its words."""
        return [" ".join(self._tokenizer_config.tokenize(text)) for text in texts]

    def _create_count_vectorizer(self, analyzer: str, **options: Any) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer

        options |= {"tokenizer": str.split} if analyzer == "word" else {"analyzer": "char_wb"}
        ngram_range = (1, self._max_ngram_lengths[analyzer])
        return CountVectorizer(ngram_range=ngram_range, lowercase=False, token_pattern=None, dtype=float, **options)

    def _apply_weighting(self, counts_by_analyzer: dict[str, SparseMatrix]) -> SparseMatrix:
        """Reweight each block of counts in place, and return their normalized concatenation."""
        from scipy import sparse
        from sklearn.preprocessing import normalize

        for analyzer, block in counts_by_analyzer.items():
            if self._config.weighting == "tfidf":
                block.data = (1 + np.log(block.data)) * self.idf[analyzer][block.indices]
            elif self._config.weighting == "binary":
                block.data[:] = 1
        return normalize(sparse.hstack([normalize(block) for block in counts_by_analyzer.values()], "csr"))


def build_pair_features(first: SparseMatrix, second: SparseMatrix) -> SparseMatrix:
    """Concatenate `second` with the absolute difference, the elementwise product and the cosine of the two vectors.

    A linear model needs these interaction features because it cannot compare two texts by itself.
    """
    from scipy import sparse

    product = first.multiply(second)
    cosines = sparse.csr_array(product.sum(1).reshape(-1, 1))
    return sparse.hstack([second, abs(first - second), product, cosines], "csr")
