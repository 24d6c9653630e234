"""Fixtures for the tests of `prepare`."""

import pytest

from lexkiln import api
from lexkiln.data_prep import work_units
from support.runs import write_text_jsonl


@pytest.fixture
def prepare(tmp_path, tokenizers):
    """A function that prepares a list of texts, or an input path, into `tmp_path / out`."""

    def run_prepare(source, *overrides, tokenizer=tokenizers["bpe"], out="out", **options):
        corpus = write_text_jsonl(tmp_path / "in.jsonl", source) if isinstance(source, list) else source
        return api.prepare(corpus, out=tmp_path / out, tokenizer=tokenizer, set=overrides, **options)

    return run_prepare


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr(work_units, "WORK_UNIT_BYTES", 20_000)
