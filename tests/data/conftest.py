"""Fixtures for the tests of the data library."""

from collections import Counter

import pytest

from lexkiln.config import build_config
from lexkiln.data.io.files import FileRange
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents


@pytest.fixture
def read_corpus(tmp_path):
    """Return a function that writes `content` to the file `name`, and returns its documents as strings."""

    def read_corpus(name, content, *overrides, drop_counts=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        config = build_config(CorpusReadConfig, overrides)
        documents = read_documents(FileRange(path), config, Counter() if drop_counts is None else drop_counts)
        return [document.decode() for document in documents]

    return read_corpus
