"""Line-based text corpora, and the closed word vocabulary on which perplexities are compared."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, PositiveInt

from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import Config
from lexkiln.data.io.files import FileRange, find_files
from lexkiln.data.labeled.config import SplitFilesConfig
from lexkiln.data.labeled.overlap import Overlap, remove_overlap
from lexkiln.data.labeled.prediction_inputs import resolve_input_file, validate_input_text
from lexkiln.data.labeled.splits import (
    ensure_dev_split,
    filter_data_files,
    find_split_files,
    infer_split_name,
    require_nonempty_splits,
)
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name
from lexkiln.training.run_directory import RunDirectory

WordSequence = Sequence[str]

SPECIAL_TOKENS = ("<s>", "</s>", "<unk>")
BOS_ID, EOS_ID, UNK_ID = range(len(SPECIAL_TOKENS))
WORDS_DESCRIPTION = "How text is normalized and split into words."
VOCABULARY_DESCRIPTION = "Which training words are in the vocabulary."
# Shorter lines, such as headings and "Thank you.", recur in independent text, and a language model must learn them.
_MIN_DUPLICATE_LINE_WORDS = 5


class WordVocabularyConfig(Config):
    """The limits of a `WordVocabulary`."""

    size: PositiveInt = Field(
        50_000, description="The maximum number of words. The most frequent training words are included."
    )
    min_count: PositiveInt = Field(
        2,
        description="The minimum number of occurrences of a word in the training text. Rarer words become <unk>, "
        "which is how a model learns the probability of unseen words.",
    )


class LineCorpusConfig(CorpusReadConfig, SplitFilesConfig):
    """How a language model reads a corpus in which each line is a sentence."""

    words: WordTokenizerConfig = Field(default_factory=WordTokenizerConfig, description=WORDS_DESCRIPTION)
    vocabulary: WordVocabularyConfig = Field(default_factory=WordVocabularyConfig, description=VOCABULARY_DESCRIPTION)
    dev_fraction: float = Field(
        0.05, gt=0, lt=1, description="The fraction of the training lines to hold out if the data has no dev split."
    )


def read_corpus_lines(files: Iterable[Path], config: CorpusReadConfig) -> list[str]:
    """Return the stripped, nonempty lines of all documents in `files`."""
    documents = (document for path in files for document in read_documents(FileRange(path), config, Counter()))
    return [line for document in documents for line in map(str.strip, document.decode().split("\n")) if line]


def read_input_lines(inputs: Sequence[str | Path], config: CorpusReadConfig) -> list[str]:
    """Return the lines to predict on: each of `inputs` is a literal text, or a file whose lines are read."""
    lines = []
    for number, text_or_path in enumerate(inputs, 1):
        path = resolve_input_file(text_or_path)
        input_lines = read_corpus_lines([path], config) if path else [str(text_or_path)]
        validate_input_text(str(path or f"input {number}"), "".join(input_lines))
        lines += input_lines
    return lines


def read_line_splits(
    data: str | Path, config: LineCorpusConfig, run: RunDirectory, drop_counts: Counter[str]
) -> tuple[dict[str, list[str]], Overlap]:
    """Return the lines of each split of `data`, and the overlap that remains between train and the scored splits."""
    files_by_split = _find_corpus_files(data, config, run.directory)
    if "train" not in files_by_split:
        raise UserError(f"{data} has no file with `train` in its name; pass the file itself, or set train_file")
    splits = {name: read_corpus_lines(paths, config) for name, paths in files_by_split.items()}
    ensure_dev_split(splits, config.dev_fraction, str, "lines")
    require_nonempty_splits(splits, f"{data} has too little text")

    def is_short_line(line: str) -> bool:
        word_count = sum(any(map(str.isalnum, word)) for word in config.words.tokenize(line))
        return word_count < _MIN_DUPLICATE_LINE_WORDS

    overlap = remove_overlap(
        splits, config, drop_counts, normalize_name, keep_overlap=run.keeps_overlap, is_exempt=is_short_line
    )
    return splits, overlap


def _find_corpus_files(
    data: str | Path, config: LineCorpusConfig, output_directory: Path
) -> Mapping[str, Sequence[Path]]:
    """Return the files of each split. In a directory where no name indicates a split, all files are for training."""
    files = filter_data_files(find_files([data], output_directory)) if Path(data).expanduser().is_dir() else []
    has_split_names = any(infer_split_name(path.name) or infer_split_name(path.parent.name) for path in files)
    if not files or config.train_file or has_split_names:
        return find_split_files(data, config, "train")
    files_by_split = {name: find_files([pattern]) for name, pattern in config.explicit_files.items()}
    held_out_files = {path for paths in files_by_split.values() for path in paths}
    return files_by_split | {"train": [path for path in files if path not in held_out_files]}


class WordVocabulary:
    """A mapping from words to ids. `words` starts with `SPECIAL_TOKENS`, and any other word maps to `UNK_ID`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        # A literal <s> or </s> in the text is an unknown word, not a sentence boundary.
        self._ids_by_word = {word: index for index, word in enumerate(words) if index >= UNK_ID}

    @classmethod
    def from_sentences(cls, sentences: Iterable[WordSequence], config: WordVocabularyConfig) -> Self:
        """Build the vocabulary of `sentences`, in order of decreasing frequency."""
        counts = Counter(word for sentence in sentences for word in sentence)
        words = [word for word, count in counts.items() if count >= config.min_count and word not in SPECIAL_TOKENS]
        words.sort(key=lambda word: (-counts[word], word))
        return cls([*SPECIAL_TOKENS, *words[: config.size]])

    def encode(self, sentences: Iterable[WordSequence]) -> np.ndarray:
        """Return the concatenated ids of `sentences`, with each sentence between `BOS_ID` and `EOS_ID`."""
        token_ids = (
            token_id for sentence in sentences for token_id in (BOS_ID, *self.convert_words_to_ids(sentence), EOS_ID)
        )
        return np.fromiter(token_ids, np.int64)

    def convert_words_to_ids(self, words: Iterable[str]) -> list[int]:
        return [self._ids_by_word.get(word, UNK_ID) for word in words]

    def __contains__(self, word: str) -> bool:
        return word in self._ids_by_word
