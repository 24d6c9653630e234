"""`baseline rnn-lm`, end to end: long-range dependencies, and the recurrent state across a resume."""

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support import toys
from support.ranks import run_baseline_jobs, run_on_ranks
from support.runs import assert_same_training

pytestmark = pytest.mark.slow


def test_rnn_lm_learns_dependency_beyond_5_gram_context(tmp_path):
    # This language has only eight sentences, so both models are scored on their training file.
    lines = [f"{word} a b c d e {word}\n" for word in toys.NUMBER_TRANSLATIONS]
    path = toys.write_text_file(tmp_path / "data" / "all.txt", "".join(lines * 50))
    file_overrides = [f"train_file={path}", f"dev_file={path}"]
    overrides = ["train.seq_len=12", "train.steps=250", "optimizer.lr=0.02", "model.dropout=0", *file_overrides]
    rnn_result = toys.train_small_baseline("rnn-lm", path.parent, tmp_path / "run", *overrides)
    ngram_result = api.baseline("ngram", data=path.parent, out=tmp_path / "ngram", set=file_overrides)
    assert rnn_result["vocabulary"] == ngram_result["vocabulary"]
    assert rnn_result["words"] == ngram_result["words"]
    # Of the eight predictions in a line, one is a uniform choice among eight words. For the 5-gram model, two are.
    assert 8 ** (1 / 8) <= rnn_result["metrics"]["perplexity"] < 1.5
    assert ngram_result["metrics"]["perplexity"] >= 8 ** (2 / 8) > 1.5
    assert api.predict(tmp_path / "run", "Six a b c d e")["predictions"][0]["candidates"][0]["token"] == "six"


@pytest.fixture
def job(tmp_path):
    """The arguments of `api.baseline` for a short run whose windows are shorter than a line."""
    return {
        "name": "rnn-lm",
        "data": toys.write_long_range_corpus(tmp_path / "text.txt"),
        "out": tmp_path / "run",
        "set": [*toys.LAYOUT_COMPARISON_OVERRIDES, "train.seq_len=3", "model.layers=2"],
    }


def test_unfinished_run_supports_report_but_not_predict(job, tmp_path):
    assert api.baseline(**job, stop_at=1)["steps"] == 1
    with pytest.raises(UserError, match="unfinished"):
        api.predict(job["out"], "one")
    api.report(job["out"], out=tmp_path / "page.html")
    assert (tmp_path / "page.html").exists()


def test_rnn_lm_resumes_recurrent_state_on_different_world_size(job, tmp_path):
    api.baseline(**job | {"out": tmp_path / "uninterrupted"})
    api.baseline(**job, stop_at=1)
    run_on_ranks(2, run_baseline_jobs, [job | {"stop_at": 4}])
    api.baseline(**job)
    assert_same_training(job["out"], tmp_path / "uninterrupted")
    assert api.status(job["out"])["state"] == "finished"
