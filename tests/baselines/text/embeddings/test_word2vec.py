"""`baseline word2vec` and `baseline fasttext`, end to end on text and on imported vectors."""

import itertools

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from lexkiln import api
from lexkiln.errors import UserError
from support.toys import write_text_file

ANIMALS = ["子猫", "子犬", "小鳥", "金魚"]
VEHICLES = ["電車", "汽車", "飛行機", "自転車"]
UNSEEN_VEHICLE = "電気自動車"
VECTORS = {"king": [1, 1, 0], "queen": [1, -1, 0], "man": [0, 1, 1], "woman": [0, -1, 1], "Tōkyō": [0.5, 0.25, -3]}


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory):
    """The directories of a word2vec run and a fastText run, on a text in which each line has one topic."""
    directory = tmp_path_factory.mktemp("vectors")
    rng = np.random.default_rng(0)
    lines = ["、".join(rng.choice(topic, 6)) + "\n" for topic in [ANIMALS, VEHICLES] * 300]
    data = write_text_file(directory / "text.txt", "".join(lines))
    for name, objective in [("word2vec", "cbow"), ("fasttext", "skipgram")]:
        overrides = [f"model.kind={objective}", "model.hidden=8", "model.subsample=0", "train.threads=1"]
        api.baseline(name, data=data, out=directory / name, set=overrides)
    return {name: directory / name for name in ("word2vec", "fasttext")}


def find_neighbors(run_directory, word):
    return api.predict(run_directory, word, set=["top_k=3"])["predictions"][0]["candidates"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["word2vec", "fasttext"])
def test_trained_vectors_group_words_by_topic(name, trained_runs):
    assert {neighbor["token"] for neighbor in find_neighbors(trained_runs[name], ANIMALS[0])} == set(ANIMALS[1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["word2vec", "fasttext"])
def test_exported_vector_file_gives_same_cosines(name, trained_runs, tmp_path):
    api.baseline("word2vec", data=trained_runs[name] / "vectors.vec", out=tmp_path / "imported")
    expected = [neighbor["score"] for neighbor in find_neighbors(trained_runs[name], ANIMALS[0])]
    actual = [neighbor["score"] for neighbor in find_neighbors(tmp_path / "imported", ANIMALS[0])]
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_fasttext_embeds_unseen_word(trained_runs):
    assert find_neighbors(trained_runs["fasttext"], UNSEEN_VEHICLE)[0]["token"] in VEHICLES


@pytest.mark.slow
def test_word2vec_rejects_unseen_word(trained_runs):
    with pytest.raises(UserError, match="has no vector"):
        api.predict(trained_runs["word2vec"], UNSEEN_VEHICLE)


@pytest.fixture(params=["text", "glove", "binary"])
def vector_file(request, tmp_path):
    if request.param == "binary":
        entries = (word.encode() + b" " + np.float32(vector).tobytes() + b"\n" for word, vector in VECTORS.items())
        path = tmp_path / "vectors.bin"
        path.write_bytes(b"5 3\n" + b"".join(entries))
        return path
    lines = "".join(f"{word} {' '.join(map(str, vector))} \r\n" for word, vector in VECTORS.items())
    if request.param == "glove":
        return write_text_file(tmp_path / "vectors.txt", lines)
    return write_text_file(tmp_path / "vectors.vec", "5 3\r\n" + lines)


def test_imported_vectors_are_scored_on_benchmarks(vector_file, tmp_path):
    analogies = ": family\nMan King Woman Queen\nking man queen Tōkyō\nman boy woman girl\n"
    write_text_file(tmp_path / "tests" / "kin.txt", analogies)
    pairs = list(itertools.combinations(VECTORS, 2))[3:9]
    rated_lines = [f"{first}\t{second}\t{rating}\n" for rating, (first, second) in enumerate(pairs)]
    write_text_file(tmp_path / "tests" / "alike.tsv", "".join(rated_lines) + "a\tb\t1")
    result = api.baseline("word2vec", data=vector_file, out=tmp_path / "run", set=[f"tests={tmp_path / 'tests'}"])
    cosines = [
        torch.cosine_similarity(*torch.tensor([VECTORS[first], VECTORS[second]]).float(), dim=0).item()
        for first, second in pairs
    ]
    assert result["metrics"] == {"kin_accuracy": 0.5, "alike_spearman": pytest.approx(spearmanr(cosines, range(6))[0])}
    assert result["tests"] == {"alike": {"examples": 6, "unknown": 1}, "kin": {"examples": 2, "unknown": 1}}


def test_predict_answers_analogy_and_similarity_queries(vector_file, tmp_path):
    api.baseline("word2vec", data=vector_file, out=tmp_path / "run")
    plot_path = tmp_path / "map.svg"
    result = api.predict(tmp_path / "run", "King - man + woman", "king man", set=[f"plot={plot_path}"])
    analogy, similarity = result["predictions"]
    assert analogy["candidates"][0]["token"] == "queen"
    assert similarity["cosine"] == pytest.approx(0.5)
    assert "queen" in plot_path.read_text()


@pytest.mark.parametrize(("text", "message"), [("3 2\na 1 2\n", "header declares 3"), ("a 1 2\nb 1\n", "line 2")])
def test_word2vec_rejects_truncated_vector_file(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        api.baseline("word2vec", data=write_text_file(tmp_path / "truncated.vec", text), out=tmp_path / "run")
