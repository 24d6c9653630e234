"""Exact and near-duplicate removal."""

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data_prep import dedup, exchange
from lexkiln.data_prep.minhash import compute_minhash_signatures
from support.corpora import generate_prose, read_directory_contents, read_prepared_documents, read_prepared_texts


def replace_words(text, interval):
    return " ".join("changed" if number % interval == 0 else word for number, word in enumerate(text.split(" "), 1))


@pytest.mark.parametrize("shared_words", [0, 300, 600, 900])
def test_minhash_agreement_estimates_jaccard_similarity(shared_words):
    first = [f"a{number}" for number in range(1000)]
    second = first[:shared_words] + [f"b{number}" for number in range(1000 - shared_words)]
    first_ngrams, second_ngrams = (
        {tuple(words[start : start + 5]) for start in range(996)} for words in (first, second)
    )
    _, signatures = compute_minhash_signatures([" ".join(first), " ".join(second)], 5, 4000)
    assert np.mean(signatures[:, 0] == signatures[:, 1]) == pytest.approx(
        len(first_ngrams & second_ngrams) / len(first_ngrams | second_ngrams), abs=0.025
    )


@pytest.mark.slow
def test_dedup_keeps_first_copy_across_work_units(prepare, small_units, tmp_path, monkeypatch):
    originals = [generate_prose(seed) for seed in range(100)] + ["短い", "Hi there"]
    near_duplicates = [replace_words(text, 100).upper() for text in originals[:40]]
    texts = originals + near_duplicates + originals[60:]
    assert prepare(texts, "dedup.near=true")["dropped"] == {"duplicate_near": 40, "duplicate_exact": 42}
    assert read_prepared_texts(tmp_path / "out") == sorted(originals)
    rows = api.inspect(tmp_path / "out", dropped="duplicate_near", documents="all")["documents"]
    assert [(row["place"], row["detail"]) for row in rows] == [
        (f"{tmp_path}/in.jsonl, line {line + 102}", f"of {tmp_path}/in.jsonl, line {line}") for line in range(1, 41)
    ]
    assert prepare(texts, "dedup.exact=true", out="exact")["dropped"] == {"duplicate_exact": 42}
    monkeypatch.setattr(dedup, "MAX_KEYS_PER_RUN", 100)
    prepare(texts, "dedup.near=true", "workers=3", out="small-runs")
    assert read_directory_contents(tmp_path / "small-runs") == read_directory_contents(tmp_path / "out")
    monkeypatch.setattr(exchange, "MAX_FAN_IN", 4)
    prepare(texts, "dedup.near=true", out="merged-runs")
    assert read_directory_contents(tmp_path / "merged-runs") == read_directory_contents(tmp_path / "out")


def test_dedup_keeps_unrelated_long_documents(prepare):
    assert prepare([generate_prose(seed, 100_000) for seed in range(6)], "dedup.near=true")["dropped"] == {}


def test_dedup_finds_japanese_near_duplicates(prepare):
    first, second = ("".join(map(chr, np.random.default_rng(seed).integers(0x4E00, 0x5E00, 500))) for seed in (0, 1))
    assert prepare([first, second, first[:250] + "の" + first[250:]], "dedup.near=true")["dropped"] == {
        "duplicate_near": 1
    }


def test_dedup_keeps_validation_near_duplicates_out_of_train(prepare, tmp_path):
    originals = [generate_prose(seed) for seed in range(60)]
    prepare(originals + [text + " The end." for text in originals], "dedup.near=true", "val_fraction=0.5")
    train, validation = (
        {row["text"][:200] for row in read_prepared_documents(tmp_path / "out") if row["split"] == name}
        for name in ("train", "validation")
    )
    assert len(validation) > 15
    assert not train & validation
