"""Two small datasets, and a function that trains a tiny run."""

import pytest

from lexkiln import api
from support.runs import make_pretrain_kwargs, write_text_jsonl


@pytest.fixture(scope="session")
def halves(home, paragraphs, tokenizers):
    """Two prepared datasets, from disjoint paragraphs."""
    directories = [home / "first-half", home / "second-half"]
    for offset, directory in enumerate(directories):
        corpus = write_text_jsonl(directory.with_suffix(".jsonl"), paragraphs[offset:120:2])
        api.prepare(corpus, out=directory, tokenizer=tokenizers["bpe"], set=["val_fraction=0.1"])
    return directories


@pytest.fixture
def train(data_for, tmp_path):
    """A function that trains a tiny run in the subdirectory `name`, and returns that directory."""

    def train_run(name, *overrides, recipe="gpt-tiny", **options):
        data = options.pop("data", () if "fork" in options else data_for(recipe))
        api.pretrain(**make_pretrain_kwargs(recipe, data, tmp_path / name, *overrides, **options))
        return tmp_path / name

    return train_run
