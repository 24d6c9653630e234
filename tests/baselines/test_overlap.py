"""No baseline trains on an example whose input is in a scored split."""

import random
from collections import Counter

import pytest

from lexkiln import api
from lexkiln.data.labeled.config import SplitFilesConfig
from lexkiln.data.labeled.overlap import remove_overlap
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from support.toys import write_jsonl_rows, write_text_file

ONE_STEP_OVERRIDES = ["train.steps=1", "train.device=cpu", "model.hidden=8"]
LINES = [f"the line with number {index} ends here" for index in range(12)]
# Dev and test each have one training line, which differs only in case, spacing or character width.
SPLITS = {"train": LINES[:10], "dev": [f" {LINES[0].upper()}", LINES[10]], "test": ["ｔhe" + LINES[1][3:], LINES[11]]}


def write_table(directory, split, lines):
    rows = [{"text": line, "label": index % 2} for index, line in enumerate(lines)]
    write_jsonl_rows(directory / f"{split}.jsonl", rows)


def write_tags(directory, split, lines):
    rows = [{"tokens": line.split(), "upos": ["DET", *["X"] * 6]} for line in lines]
    write_jsonl_rows(directory / f"{split}.jsonl", rows)


def write_lines(directory, split, lines):
    write_text_file(directory / f"{split}.txt", "\n".join(lines))


def write_pairs(directory, split, lines):
    write_jsonl_rows(directory / f"{split}.jsonl", [{"source": line, "target": f"{split} text"} for line in lines])


def get_train_example_count(run_directory):
    splits = RunDirectory(run_directory).read_provenance()["data"]
    return next(split["examples"] for split in splits if split["name"] == "train")


@pytest.mark.parametrize(
    ("name", "write_split", "overrides"),
    [
        ("tfidf", write_table, []),
        ("rnn-classify", write_table, ONE_STEP_OVERRIDES),
        ("rnn-tag", write_tags, ONE_STEP_OVERRIDES),
        ("ngram", write_lines, []),
        ("rnn-lm", write_lines, ONE_STEP_OVERRIDES),
        ("elmo", write_lines, ONE_STEP_OVERRIDES),
        ("seq2seq", write_pairs, [*ONE_STEP_OVERRIDES, "model.attention=none"]),
    ],
)
def test_baseline_drops_and_counts_scored_inputs(name, write_split, overrides, tmp_path):
    for split, lines in SPLITS.items():
        write_split(tmp_path / "data", split, lines)
    result = api.baseline(name, data=tmp_path / "data", out=tmp_path / "run", set=overrides)
    assert result["dropped"] == {"in_scored_split": 2}
    assert "overlap" not in result
    assert get_train_example_count(tmp_path / "run") == 8
    assert api.baseline(name, data=tmp_path / "data", out=tmp_path / "run", set=overrides) == result


def test_baseline_rejects_training_split_without_distinct_examples(tmp_path):
    for split in ("train", "dev"):
        write_table(tmp_path / "data", split, LINES)
    with pytest.raises(
        UserError, match=r"no training examples remain.* all 12 have an input that is also in the dev split"
    ):
        api.baseline("tfidf", data=tmp_path / "data", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["task.name=sst2"], {"dev": 1, "test": 1}),
        (["train_file=train.jsonl", "dev_file=train.jsonl"], {"dev": 10, "test": 1}),
    ],
)
def test_baseline_keeps_and_reports_benchmark_or_requested_overlap(overrides, expected, tmp_path):
    for split, lines in SPLITS.items():
        write_table(tmp_path / "data", split, lines)
    result = api.baseline("tfidf", data=tmp_path / "data", out=tmp_path / "run", set=overrides)
    assert (result["dropped"], result["overlap"]) == ({}, expected)
    assert get_train_example_count(tmp_path / "run") == 10


def test_language_model_keeps_and_reports_short_lines(tmp_path):
    short_lines = ["Thank you very much .", "= = History = =", "はい、そうです。"]
    duplicate_line = "先生は毎朝、駅の近くで新聞を買います。"
    write_lines(tmp_path / "data", "train", [*LINES, *short_lines, duplicate_line])
    write_lines(tmp_path / "data", "dev", [*short_lines, duplicate_line])
    result = api.baseline("ngram", data=tmp_path / "data", out=tmp_path / "run")
    assert (result["dropped"], result["overlap"]) == ({"in_scored_split": 1}, {"dev": 3})


@pytest.mark.parametrize("seed", range(5))
def test_remove_overlap_matches_brute_force(seed):
    rng = random.Random(seed)
    train, dev, test = (rng.choices(range(40), k=count) for count in (60, 15, 10))
    splits = {"train": train, "dev": dev, "test": test}
    drop_counts = Counter()
    overlap = remove_overlap(splits, SplitFilesConfig(), drop_counts, str, is_exempt=lambda value: value < 10)
    expected = [value for value in train if value < 10 or value not in dev + test]
    assert splits == {"train": expected, "dev": dev, "test": test}
    assert drop_counts.total() == len(train) - len(expected)
    assert Counter(overlap) == Counter(name for name in ("dev", "test") for value in splits[name] if value in expected)
