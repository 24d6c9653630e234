"""Generates the GPU benchmark's inputs, so that it needs no files or network.

A step's time depends on the lengths of the documents and not on their meaning, so the text is random words with the
length distribution of the real data.
"""

import json
import string
from pathlib import Path

import numpy as np
from harness import prepare_text
from steps import prepare_noise_images

_DOCUMENT_COUNT = 4000
_WORD_COUNT = 3000  # The tokenizers are large enough to give each word one token.
_LOG_NORMAL_SIGMA = {"web": 1.0, "sst2": 0.7}
_MEAN_WORD_COUNT = {"web": 700, "sst2": 11}  # FineWeb's documents, and SST-2's training rows
_MAX_SST2_WORD_COUNT = 64
_SST2_ROW_COUNTS = {"train": 16_000, "dev": 64}


def draw_word_counts(kind: str, text_count: int) -> np.ndarray:
    sigma = _LOG_NORMAL_SIGMA[kind]
    word_counts = np.random.default_rng(0).lognormal(np.log(_MEAN_WORD_COUNT[kind]) - sigma**2 / 2, sigma, text_count)
    return word_counts.round().clip(1, _MAX_SST2_WORD_COUNT if kind == "sst2" else None).astype(int)


def _generate_texts(kind: str, text_count: int) -> list[str]:
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list(string.ascii_lowercase), (_WORD_COUNT, 4))])
    return [" ".join(rng.choice(words, word_count)) for word_count in draw_word_counts(kind, text_count)]


def prepare_input(name: str, directory: Path) -> Path:
    """Write the input `name` (bpe, wordpiece, images or sst2) into the new `directory`, and return its path."""
    directory.mkdir()
    if name == "images":
        return prepare_noise_images(directory)
    if name == "sst2":
        for split, row_count in _SST2_ROW_COUNTS.items():
            rows = (f"{text}\t{index % 2}\n" for index, text in enumerate(_generate_texts("sst2", row_count)))
            (directory / f"{split}.tsv").write_text("sentence\tlabel\n" + "".join(rows))
        return directory
    corpus = directory / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in _generate_texts("web", _DOCUMENT_COUNT)))
    return prepare_text(str(corpus), directory, None, [f"kind={name}"])
