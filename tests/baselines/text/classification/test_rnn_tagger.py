"""`baseline rnn-tag`, end to end on datasets with known rules."""

import shutil

import pytest
import safetensors.numpy

from lexkiln import api
from lexkiln.errors import UserError
from support import toys
from support.toys import train_small_baseline

pytestmark = pytest.mark.slow

OVERRIDES = ("train.steps=60", "optimizer.lr=0.02", "model.dropout=0")


@pytest.fixture
def tagged_corpus(tmp_path):
    return toys.write_tagged_corpus(tmp_path / "tags.jsonl")


def train_elmo(tmp_path, step_count):
    corpus = toys.write_long_range_corpus(tmp_path / "text.txt")
    train_small_baseline("elmo", corpus, tmp_path / "elmo", f"train.steps={step_count}")
    return tmp_path / "elmo"


def test_unidirectional_tagger_cannot_use_next_word(tagged_corpus, tmp_path):
    overrides = [*OVERRIDES, "model.bidirectional=false", "model.cell=gru"]
    assert train_small_baseline("rnn-tag", tagged_corpus, tmp_path / "run", *overrides)["metrics"]["accuracy"] < 1


def test_tagger_trains_elmo_mix_and_stores_elmo_weights(tagged_corpus, tmp_path):
    elmo_directory = train_elmo(tmp_path, step_count=5)
    run_directory = tmp_path / "run"
    result = train_small_baseline("rnn-tag", tagged_corpus, run_directory, *OVERRIDES, f"model.elmo={elmo_directory}")
    assert result["metrics"]["accuracy"] == 1
    assert safetensors.numpy.load_file(run_directory / "model.safetensors")["encoder.mix"].std() > 0
    shutil.rmtree(elmo_directory)
    assert api.predict(run_directory, "six two one")["predictions"][0]["tags"] == ["BEFORE", "X", "X"]


def test_tagger_rejects_resume_with_different_elmo_weights(tagged_corpus, tmp_path):
    elmo_directory = train_elmo(tmp_path, step_count=2)
    overrides = ["train.steps=1", f"model.elmo={elmo_directory}"]
    train_small_baseline("rnn-tag", tagged_corpus, tmp_path / "run", *overrides)
    shutil.rmtree(elmo_directory)
    train_elmo(tmp_path, step_count=1)
    with pytest.raises(UserError, match="cannot resume from"):
        train_small_baseline("rnn-tag", tagged_corpus, tmp_path / "run", *overrides)


def test_tagger_infers_ner_task_from_tag_prefixes(tmp_path):
    text = "".join(
        "".join(f"{word}\t{'B-num' if word == 'two' else 'O'}\n" for word in words) + "\n"
        for words in toys.sample_number_sentences(99)
    )
    data = toys.write_text_file(tmp_path / "data.conll", text)
    result = train_small_baseline("rnn-tag", data, tmp_path / "run", "train.steps=60", "optimizer.lr=0.02")
    assert result["task"] == "ner"
    assert result["metrics"]["f1"] == 1
    assert api.predict(tmp_path / "run", "six two")["predictions"][0]["entities"][0]["start"] == 4
