"""`baseline ngram`, end to end."""

import json
import math

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.runs import run_cli


@pytest.fixture
def ngram_result(corpus, tmp_path):
    return api.baseline("ngram", data=corpus, out=tmp_path / "run")


def test_ngram_perplexity_is_lower_than_unigram(ngram_result, corpus, tmp_path):
    metrics = ngram_result["metrics"]
    unigram_result = api.baseline("ngram", data=corpus, out=tmp_path / "unigram", set=["order=1"])
    assert metrics["perplexity"] < unigram_result["metrics"]["perplexity"] / 3
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_ngram_predict_reproduces_dev_perplexity(ngram_result, tmp_path):
    row = json.loads((tmp_path / "run" / "predictions" / "dev.jsonl").read_text().splitlines()[0])
    (prediction,) = api.predict(ngram_result["out"], row["input"])["predictions"]
    assert prediction["perplexity"] == pytest.approx(row["perplexity"])


@pytest.mark.slow
def test_ngram_cli_predicts_next_word(ngram_result):
    assert "example" in run_cli("predict", ngram_result["out"], "For").stdout


def test_ngram_rerun_returns_stored_result(ngram_result, corpus):
    assert api.baseline("ngram", data=corpus, out=ngram_result["out"]) == ngram_result
    assert api.status(ngram_result["out"])["state"] == "finished"


def test_ngram_rerun_rejects_changed_order(ngram_result, corpus):
    with pytest.raises(UserError, match="order changed from 5 to 4"):
        api.baseline("ngram", data=corpus, out=ngram_result["out"], set=["order=4"])


def test_export_rejects_ngram_run(ngram_result, tmp_path):
    with pytest.raises(UserError, match="is the baseline ngram"):
        api.export(ngram_result["out"], out=tmp_path / "model")


def test_ngram_ignores_bom_crlf_and_blank_lines(paragraphs, tmp_path):
    (tmp_path / "unix.txt").write_text("\n".join(paragraphs[:200]), "utf-8")
    (tmp_path / "windows.txt").write_text("\r\n\r\n".join(paragraphs[:200]) + " \r\n", "utf-8-sig")
    expected = api.baseline("ngram", data=tmp_path / "unix.txt", out=tmp_path / "unix")
    actual = api.baseline("ngram", data=tmp_path / "windows.txt", out=tmp_path / "windows")
    assert actual["metrics"] == expected["metrics"]
