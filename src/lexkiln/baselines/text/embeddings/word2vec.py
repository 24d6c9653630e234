"""`baseline word2vec` and `baseline fasttext`: word vectors that are trained on text or imported from a file."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from lexkiln import storage
from lexkiln.baselines import plots
from lexkiln.baselines.artifacts import (
    NamedArrays,
    fit_or_load_result,
    load_baseline_model,
    require_extra,
    save_baseline_model,
)
from lexkiln.baselines.text.config import FasttextConfig, Word2vecConfig
from lexkiln.baselines.text.corpus import SPECIAL_TOKENS, WordVocabulary, read_corpus_lines, read_input_lines
from lexkiln.baselines.text.embeddings.evaluation import WordVectorBenchmark, read_word_vector_benchmark
from lexkiln.baselines.text.embeddings.vector_files import is_word_vector_file, read_word_vectors, write_word_vectors
from lexkiln.baselines.text.embeddings.vectors import SubwordHasher, WordVectors, WordVectorsMetadata, normalize_vectors
from lexkiln.config import build_config
from lexkiln.data.io.files import find_files
from lexkiln.data.labeled.splits import filter_data_files
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.errors import RunError, UserError
from lexkiln.text_utils import is_unspaced
from lexkiln.training.run_directory import RunDirectory

# The plot of a run shows the last _PLOTTED_WORD_COUNT of the _MAX_PLOTTED_RANK most frequent words.
_PLOTTED_WORD_COUNT = 150
_MAX_PLOTTED_RANK = 250
# The default minimum and maximum lengths of character n-grams, for scripts with and without spaces between words.
_SPACED_NGRAM_LENGTHS = (3, 6)
_UNSPACED_NGRAM_LENGTHS = (1, 4)
_SCRIPT_SAMPLE_WORDS = 1000
_OPERATOR_SIGNS = {"+": 1, "＋": 1, "-": -1, "−": -1, "－": -1}


class _PredictConfig(CorpusReadConfig):
    top_k: PositiveInt = Field(10, description="The number of nearest neighbors to return for each word or sum.")
    plot: str | None = Field(
        None, description="A new .png, .svg or .pdf file for a PCA plot of the input words and their neighbors."
    )


def train(data: str | Path, run: RunDirectory, config: Word2vecConfig) -> dict[str, Any]:
    """Train vectors on the text in `data`, or import them if it is a vector file, and score them on `config.tests`."""
    require_extra(config.baseline, *plots.REQUIRED_MODULES)
    benchmarks = _read_benchmarks(config)
    files = filter_data_files(find_files([data], run.directory))
    is_imported = any(is_word_vector_file(path, config) for path in files)
    if is_imported:
        if len(files) > 1:
            raise UserError(f"{data} contains word vectors and other files; pass either one vector file or only text")
        words, imported_vectors = read_word_vectors(files[0], config)
        metadata = WordVectorsMetadata(vocabulary=words, words=config.words)
    else:
        # Interning stores each distinct word once.
        sentences = [list(map(sys.intern, config.words.tokenize(line))) for line in read_corpus_lines(files, config)]
        metadata = _build_metadata(data, sentences, config)

    def fit_and_score() -> dict[str, Any]:
        arrays = {"vectors": imported_vectors} if is_imported else _train_arrays(sentences, metadata, config)
        save_baseline_model(run, metadata.model_dump(), arrays)
        word_vectors = WordVectors(metadata, **arrays)
        if not is_imported:
            write_word_vectors(run.directory / "vectors.vec", metadata.vocabulary, word_vectors.vectors)
        _plot_frequent_words(run.directory / "words.png", word_vectors)
        return _score_benchmarks(word_vectors, benchmarks)

    checksums = [storage.compute_file_checksum(path) for path in files]
    fingerprint = storage.compute_fingerprint([checksums, [vars(benchmark) for benchmark in benchmarks]])
    splits = {"train": metadata.vocabulary if is_imported else sentences}
    return fit_or_load_result(config, run, fingerprint, splits, fit_and_score)


def _read_benchmarks(config: Word2vecConfig) -> list[WordVectorBenchmark]:
    paths = filter_data_files(find_files([config.tests])) if config.tests else []
    benchmarks = [read_word_vector_benchmark(path, config) for path in paths]
    for name, count in Counter(benchmark.name for benchmark in benchmarks).items():
        if count > 1:
            raise UserError(f"{count} files in tests={config.tests} have the benchmark name {name}; rename all but one")
    return benchmarks


def _score_benchmarks(word_vectors: WordVectors, benchmarks: Sequence[WordVectorBenchmark]) -> dict[str, Any]:
    metrics = {}
    item_counts = {}
    for benchmark in benchmarks:
        metrics[benchmark.metric_name], scored_count = benchmark.score(word_vectors)
        item_counts[benchmark.name] = {"examples": scored_count, "unknown": len(benchmark.words) - scored_count}
    return {
        "vocabulary": len(word_vectors.metadata.vocabulary),
        "examples": sum(counts["examples"] for counts in item_counts.values()),
        "metrics": metrics,
        "tests": item_counts,
    }


def _plot_frequent_words(path: Path, word_vectors: WordVectors) -> None:
    words = word_vectors.metadata.vocabulary[:_MAX_PLOTTED_RANK][-_PLOTTED_WORD_COUNT:]
    vectors = word_vectors.vectors[:_MAX_PLOTTED_RANK][-_PLOTTED_WORD_COUNT:]
    plots.plot_word_vectors(path, normalize_vectors(vectors), words)


def _build_metadata(data: str | Path, sentences: list[list[str]], config: Word2vecConfig) -> WordVectorsMetadata:
    """Build the vocabulary of `sentences`. Punctuation is excluded, so that it does not occupy the context window."""
    vocabulary = WordVocabulary.from_sentences(sentences, config.vocabulary)
    words = [word for word in vocabulary.words[len(SPECIAL_TOKENS) :] if re.search(r"\w", word)]
    if len(words) < 2:
        raise UserError(
            f"{data} has too little text: {len(words)} word(s) occur at least "
            f"vocabulary.min_count={config.vocabulary.min_count} times; add text or reduce that setting"
        )
    subwords = _build_subword_hasher(words, config) if isinstance(config, FasttextConfig) else None
    return WordVectorsMetadata(vocabulary=words, words=config.words, subwords=subwords)


def _build_subword_hasher(words: Sequence[str], config: FasttextConfig) -> SubwordHasher:
    has_unspaced_script = is_unspaced("".join(words[:_SCRIPT_SAMPLE_WORDS]))
    default_min_length, default_max_length = _UNSPACED_NGRAM_LENGTHS if has_unspaced_script else _SPACED_NGRAM_LENGTHS
    min_length = config.model.shortest_ngram or default_min_length
    max_length = config.model.longest_ngram or default_max_length
    if min_length > max_length:
        raise UserError(f"model.shortest_ngram={min_length} must not exceed model.longest_ngram={max_length}")
    return SubwordHasher(shortest=min_length, longest=max_length, buckets=config.model.buckets)


def _train_arrays(sentences: list[list[str]], metadata: WordVectorsMetadata, config: Word2vecConfig) -> NamedArrays:
    """Train on `sentences`, and return the arrays of `WordVectors`."""
    from lexkiln.baselines.text.embeddings.negative_sampling import train_word_vectors

    ids_by_word = {word: word_id for word_id, word in enumerate(metadata.vocabulary)}
    vocab_size = len(ids_by_word)
    token_ids = np.fromiter((ids_by_word.get(word, -1) for sentence in sentences for word in sentence), np.int32)
    line_ids = np.repeat(np.arange(len(sentences), dtype=np.int32), [len(sentence) for sentence in sentences])
    is_in_vocabulary = token_ids >= 0
    # The embedding table has a row for each word, followed by a row for each n-gram bucket.
    hasher = metadata.subwords
    bags = []
    for word, word_id in ids_by_word.items():
        bucket_ids = hasher.compute_bucket_ids(word) if hasher else []
        bags.append([word_id, *(vocab_size + bucket_id for bucket_id in bucket_ids)])
    embeddings = train_word_vectors(
        token_ids[is_in_vocabulary],
        line_ids[is_in_vocabulary],
        bag_rows=np.fromiter(itertools.chain.from_iterable(bags), np.int32),
        bag_offsets=np.cumsum([0, *map(len, bags)]),
        row_count=vocab_size + (hasher.buckets if hasher else 0),
        config=config,
    )
    if not np.isfinite(embeddings).all():
        raise RunError(f"training diverged: the vectors are not finite; reduce optimizer.lr={config.optimizer.lr}")
    if not hasher:
        return {"vectors": embeddings}
    return {"vectors": np.stack([embeddings[bag].mean(0) for bag in bags]), "ngrams": embeddings[vocab_size:]}


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the nearest neighbors of each word or sum (`king - man + woman`), and the cosine of each word pair."""
    config = build_config(_PredictConfig, overrides)
    metadata, arrays = load_baseline_model(run)
    word_vectors = WordVectors(WordVectorsMetadata(**metadata), **arrays)
    plotted_vectors: dict[str, np.ndarray] = {}

    def get_unit_vector(word: str) -> np.ndarray:
        """Return the normalized vector of `word`, and record it for the plot."""
        vector = word_vectors.get_vector(word)
        if vector is None:
            raise UserError(f"{word[:40]!r} has no vector; `baseline fasttext` computes vectors for unknown words")
        return plotted_vectors.setdefault(word, normalize_vectors(vector))

    rows: list[dict[str, Any]] = []
    for text in read_input_lines(inputs, config):
        terms = text.split()
        if len(terms) == 2:
            rows.append({"input": text, "cosine": float(get_unit_vector(terms[0]) @ get_unit_vector(terms[1]))})
            continue
        words, signs = _parse_word_sum(text)
        query = signs @ np.stack([get_unit_vector(word) for word in words])
        neighbors = word_vectors.find_nearest_neighbors(query, words, config.top_k)
        plotted_vectors |= {word: get_unit_vector(word) for word, _ in neighbors}
        rows.append({"input": text, "candidates": [{"token": word, "score": cosine} for word, cosine in neighbors]})
    if config.plot:
        plot_path = plots.require_new_plot_path(config.plot)
        plots.plot_word_vectors(plot_path, np.stack(list(plotted_vectors.values())), list(plotted_vectors))
    return {"predictions": rows}


def _parse_word_sum(text: str) -> tuple[list[str], np.ndarray]:
    """Return the words of `text`, a single word or a sum such as `king - man + woman`, and the sign of each."""
    terms = text.split()
    operators = ["+", *terms[1::2]]
    if len(terms) % 2 == 0 or any(operator not in _OPERATOR_SIGNS for operator in operators):
        raise UserError(f"the input {text[:40]!r} must be a word, two words, or a sum such as `king - man + woman`")
    return terms[::2], np.array([_OPERATOR_SIGNS[operator] for operator in operators], np.float32)
