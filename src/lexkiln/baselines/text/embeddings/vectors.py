"""Word vectors: lookup, vectors for out-of-vocabulary words, nearest neighbors and analogies."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import xxhash

from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import FrozenModel

_QUERY_BATCH_SIZE = 512
_MAX_HASHED_WORD_LENGTH = 100


class SubwordHasher(FrozenModel):
    """Hashes fastText's character n-grams into `buckets` shared embedding rows (Bojanowski et al., 2017)."""

    shortest: int
    longest: int
    buckets: int

    def compute_bucket_ids(self, word: str) -> list[int]:
        """Return the bucket of each n-gram of `<word>` that has `shortest` to `longest` characters."""
        marked_word = f"<{word[:_MAX_HASHED_WORD_LENGTH]}>"
        ngrams = (
            marked_word[start : start + length]
            for length in range(self.shortest, self.longest + 1)
            for start in range(len(marked_word) - length + 1)
        )
        return [xxhash.xxh32_intdigest(ngram.encode()) % self.buckets for ngram in ngrams if ngram not in "<>"]


class WordVectorsMetadata(FrozenModel):
    """What is stored with the arrays of `WordVectors`."""

    vocabulary: list[str]
    words: WordTokenizerConfig
    subwords: SubwordHasher | None = None


class WordVectors:
    """The `vectors` [vocab_size, hidden_size] of a vocabulary and, for fastText, of `ngrams` [buckets, hidden_size]."""

    def __init__(self, metadata: WordVectorsMetadata, vectors: np.ndarray, ngrams: np.ndarray | None = None) -> None:
        self.metadata = metadata
        self.vectors = vectors
        self._ngram_vectors = ngrams
        # An imported file can list a word twice. The first occurrence takes precedence.
        self._ids_by_word = {word: index for index, word in reversed(list(enumerate(metadata.vocabulary)))}

    @cached_property
    def normalized_vectors(self) -> np.ndarray:
        return normalize_vectors(self.vectors)

    def get_word_id(self, word: str) -> int | None:
        """Return the id of `word`, or else of its normalized form, or None if neither is in the vocabulary."""
        return self._ids_by_word.get(word, self._ids_by_word.get(self.metadata.words.normalize(word)))

    def get_vector(self, word: str) -> np.ndarray | None:
        """Return the vector of `word`. For an unknown word, that is the mean of its n-gram vectors, or else None."""
        word_id = self.get_word_id(word)
        if word_id is not None:
            return self.vectors[word_id]
        if self.metadata.subwords is None or self._ngram_vectors is None:
            return None
        bucket_ids = self.metadata.subwords.compute_bucket_ids(self.metadata.words.normalize(word))
        return self._ngram_vectors[bucket_ids].mean(0) if bucket_ids else None

    def find_nearest_neighbors(
        self, query: np.ndarray, excluded_words: Sequence[str], top_k: int
    ) -> list[tuple[str, float]]:
        """Return the `top_k` words most similar to the vector `query`, with their cosines, except `excluded_words`."""
        cosines = self.normalized_vectors @ normalize_vectors(query)
        excluded_ids = set(map(self.get_word_id, excluded_words))
        candidate_ids = np.argsort(-cosines, stable=True)[: top_k + len(excluded_words)]
        word_ids = [word_id for word_id in candidate_ids if word_id not in excluded_ids][:top_k]
        return [(self.metadata.vocabulary[word_id], float(cosines[word_id])) for word_id in word_ids]

    def predict_analogies(self, questions: np.ndarray) -> np.ndarray:
        """Return for each row of word ids (a, b, c) in `questions` the id of the other word nearest to b - a + c."""
        answers = []
        for batch in np.split(questions, range(_QUERY_BATCH_SIZE, len(questions), _QUERY_BATCH_SIZE)):
            first, second, third = self.normalized_vectors[batch.T]
            similarities = (second - first + third) @ self.normalized_vectors.T
            np.put_along_axis(similarities, batch, -np.inf, 1)
            answers.append(similarities.argmax(1))
        return np.concatenate(answers)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit L2 norm along the last dimension. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)
