"""`baseline rnn-classify`, end to end on datasets with known rules."""

import pytest

from lexkiln import api
from support.runs import run_cli_json
from support.toys import NUMBER_TRANSLATIONS, SMALL_BASELINE_OVERRIDES, train_small_baseline, write_jsonl_rows

pytestmark = pytest.mark.slow


def test_rnn_classifier_learns_japanese_word_order_through_cli(tmp_path):
    animals = ["猫", "犬", "馬", "鳥", "魚", "牛", "羊", "熊", "狐"]
    rows = [
        {"text": f"{first}が{second}を見た。", "label": "猫" if first == "猫" else "他"}
        for first in animals
        for second in animals
    ]
    data = write_jsonl_rows(tmp_path / "data.jsonl", rows)
    overrides = ["train.steps=120", "optimizer.lr=0.02", "model.cell=rnn", "model.word_dropout=0"]
    arguments = ["--data", data, "--out", tmp_path / "run", "--set", *SMALL_BASELINE_OVERRIDES, *overrides]
    assert run_cli_json("baseline", "RNN_classify", *arguments)["metrics"]["accuracy"] == 1
    predictions = api.predict(tmp_path / "run", "猫が犬を見た。", "犬が猫を見た。")["predictions"]
    assert [row["label"] for row in predictions] == ["猫", "他"]


def test_rnn_classifier_learns_pair_regression_in_bf16(tmp_path):
    rows = [
        {"text1": first, "text2": second, "score": 150.5 if first == second else 100.5}
        for first in NUMBER_TRANSLATIONS
        for second in [*NUMBER_TRANSLATIONS, first, first]
    ]
    write_jsonl_rows(tmp_path / "data" / "all.jsonl", rows)
    overrides = [
        "train_file=all.jsonl",
        "dev_file=all.jsonl",
        "train.steps=60",
        "optimizer.lr=0.01",
        "model.dropout=0",
        "model.word_dropout=0",
        "train.precision=bf16",
    ]
    result = train_small_baseline("rnn-classify", tmp_path / "data", tmp_path / "run", *overrides)
    assert result["metrics"]["rmse"] < 3
