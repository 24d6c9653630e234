"""Generates synthetic documents, and reads back the output of `prepare`."""

import numpy as np

from lexkiln import api

_WORDS = [
    f"{onset}{vowel}{coda}" for onset in "bdfgklmnprst" for vowel in ("a", "ou", "ei", "i") for coda in "bdgklmnprstx"
]
_WORDS_PER_LINE = 20


def generate_prose(seed, words=200):
    """Return a document of about `words` random words that passes every filter except the language filter.

    Documents with different seeds are not near-duplicates.
    """
    sampled_words = np.random.default_rng(seed).choice(_WORDS, words).tolist()
    lines = (sampled_words[start : start + _WORDS_PER_LINE] for start in range(0, words, _WORDS_PER_LINE))
    return "\n".join(f"Then the {' '.join(line)} and {line[0]}." for line in lines)


def read_prepared_documents(directory):
    return api.inspect(directory, documents="all")["documents"]


def read_prepared_texts(directory):
    """Return the sorted texts of all documents in the prepared data `directory`."""
    return sorted(document["text"] for document in read_prepared_documents(directory))


def read_directory_contents(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
