"""The result of `pretrain`, and its validation of `--init`."""

import json

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.runs import make_pretrain_kwargs

pytestmark = pytest.mark.slow
TOKENS_PER_STEP = 5 * 31


@pytest.mark.parametrize(
    ("tokenizer_type", "recipe", "overrides", "message"),
    [
        ("unigram", "gpt-tiny", [], "does not match that of the data; prepare .* again with --tokenizer"),
        ("bpe", "bert-tiny", [], "needs a BERT"),
        ("bpe", "gpt-tiny", ["model.layers=9"], "model.layers=9 contradicts --init"),
    ],
)
def test_pretrain_rejects_incompatible_init(tokenizer_type, recipe, overrides, message, trained, prepared, tmp_path):
    with pytest.raises(UserError, match=message):
        api.pretrain(recipe, data=prepared[tokenizer_type], out=tmp_path, init=trained("gpt-tiny"), set=overrides)


@pytest.fixture(scope="module")
def result_and_rows(data_for, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    result = api.pretrain(**make_pretrain_kwargs("gpt-tiny", data_for("gpt"), run_directory, "train.val_every=4"))
    return result, [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def test_pretrain_writes_one_metrics_row_per_step(result_and_rows):
    _, rows = result_and_rows
    expected = [(step, step * TOKENS_PER_STEP, step in (4, 6)) for step in range(1, 7)]
    assert [(row["step"], row["tokens"], "val_loss" in row) for row in rows] == expected
    assert list(rows[0]) == ["step", "tokens", "loss", "grad_norm", "lr", "tokens_per_s"]


def test_pretrain_result_summarizes_metrics_rows(result_and_rows):
    result, rows = result_and_rows
    assert result.keys() >= api.PretrainResult.__required_keys__
    assert (result["steps"], result["tokens"], result["val_loss"]) == (6, 6 * TOKENS_PER_STEP, rows[-1]["val_loss"])
    assert result["tokens_per_s"] == pytest.approx(5 / sum(1 / row["tokens_per_s"] for row in rows[1:]))
