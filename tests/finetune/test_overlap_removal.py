"""Fine-tuning drops the training examples whose input is in a scored split, or else reports the overlap."""

import json
import tarfile
from pathlib import Path

import pytest

from lexkiln import api
from lexkiln.commands.submit_preflight import run_preflight_checks
from lexkiln.errors import UserError
from lexkiln.finetune.job import build_finetuning_request, select_training_examples
from lexkiln.training.run_directory import RunDirectory
from support.tasks import FP32_CPU_OVERRIDES, SHORT_RUN_OVERRIDES
from support.toys import write_jsonl_rows, write_text_file

COMPATIBILITY_DIRECTORY = Path(__file__).parents[1] / "compatibility"


def load_dataset_for_new_run(task, directory):
    request = build_finetuning_request(task, directory, [])
    return select_training_examples(request, RunDirectory(directory / "run")).dataset


def write_questions(path, questions):
    answers = {"text": ["Kyoto"], "answer_start": [0]}
    write_jsonl_rows(path, [{"question": text, "context": "Kyoto is old.", "answers": answers} for text in questions])


def export_model_card(run_directory, output_directory):
    api.export(run_directory, out=output_directory)
    return (output_directory / "README.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(("task", "is_benchmark"), [("classify", False), ("sst2", True)])
def test_finetune_drops_or_reports_overlap(task, is_benchmark, trained, tmp_path, caplog):
    rows = [f"the value is {index}\t{index % 2}\n" for index in range(12)]
    write_text_file(tmp_path / "data/train.tsv", "sentence\tlabel\n" + "".join(rows))
    write_text_file(tmp_path / "data/dev.tsv", "sentence\tlabel\n" + "".join(rows[:3]).upper() + "the class\t0\n")
    run = RunDirectory(tmp_path / "run")
    result = api.finetune(
        task,
        model=trained("bert-tiny"),
        data=tmp_path / "data",
        out=run.directory,
        set=FP32_CPU_OVERRIDES + SHORT_RUN_OVERRIDES,
    )
    model_card = export_model_card(run.directory, tmp_path / "model")
    assert result["dropped"] == ({} if is_benchmark else {"in_scored_split": 3})
    assert result.get("overlap") == ({"dev": 3} if is_benchmark else None)
    assert {"name": "train", "examples": 12 if is_benchmark else 9} in run.read_provenance()["data"]
    assert ("held out of this run" in model_card) != is_benchmark
    assert ("3 of 4 in `dev`" in model_card) == is_benchmark
    assert ("3 of 4 dev examples" in caplog.text) == is_benchmark


@pytest.mark.parametrize(("suffix", "expected"), [("", (["Where?"], {})), ("-v1.1", (["Where?", "What?"], {"dev": 1}))])
def test_questions_overlap_only_with_same_passage_and_question(suffix, expected, tmp_path):
    write_questions(tmp_path / f"train{suffix}.jsonl", ["Where?", "What?"])
    write_questions(tmp_path / f"dev{suffix}.jsonl", ["Which city?", "what?"])
    dataset = load_dataset_for_new_run("squad", tmp_path)
    assert ([example.question for example in dataset.splits["train"]], dataset.overlap) == expected


def test_pairs_overlap_only_if_both_texts_match(tmp_path):
    write_text_file(tmp_path / "train.csv", "sentence1,sentence2,label\na,b,0\na,c,1\nb,a,0\n")
    write_text_file(tmp_path / "dev.csv", "sentence1,sentence2,label\nA,B,1\n")
    dataset = load_dataset_for_new_run("classify", tmp_path)
    assert [example.texts for example in dataset.splits["train"]] == [("a", "c"), ("b", "a")]


def test_unlabeled_test_split_drops_nothing(tmp_path):
    write_text_file(tmp_path / "train.csv", "text,label\na,x\nb,y\n")
    write_text_file(tmp_path / "dev.csv", "text,label\nc,x\n")
    write_text_file(tmp_path / "test.csv", "text\na\nb\n")
    dataset = load_dataset_for_new_run("classify", tmp_path)
    assert (len(dataset.splits["train"]), dataset.drop_counts, dataset.overlap) == (2, {}, {})


@pytest.mark.slow
def test_label_of_dropped_example_stays_valid_in_dev(trained, tmp_path):
    write_text_file(tmp_path / "data/train.csv", "text,label\nthe value,x\nthe class,y\nthe name,z\n")
    write_text_file(tmp_path / "data/dev.csv", "text,label\nthe name,z\n")
    run_directory = tmp_path / "run"
    result = api.finetune(
        "classify",
        model=trained("bert-tiny"),
        data=tmp_path / "data",
        out=run_directory,
        set=FP32_CPU_OVERRIDES + SHORT_RUN_OVERRIDES,
    )
    assert result["dropped"] == {"in_scored_split": 1}
    assert list(RunDirectory(run_directory).read_model_config().labels) == ["x", "y", "z"]


@pytest.mark.parametrize("has_dev_file", [False, True])
def test_label_splits_contain_exactly_the_training_file(has_dev_file, tmp_path):
    write_text_file(tmp_path / "train.csv", "text,label\na,w\nb,x\nc,y\nd,z\n")
    if has_dev_file:
        write_text_file(tmp_path / "dev.csv", "text,label\nd,z\ne,other\n")
    dataset = load_dataset_for_new_run("classify", tmp_path)
    assert len(dataset.splits["train"]) == 3
    assert sorted(example.label for split in dataset.label_splits.values() for example in split) == list("wxyz")


def test_submit_preflight_rejects_training_split_without_distinct_examples(tmp_path):
    for split in ("train", "dev"):
        write_text_file(tmp_path / f"{split}.csv", "text,label\na,x\nb,y\n")
    arguments = {"task": "classify", "data": tmp_path, "out": tmp_path / "run", "seeds": None, "set": []}
    with pytest.raises(UserError, match="no training examples remain"):
        run_preflight_checks("finetune", arguments, 1, [])


@pytest.mark.slow
def test_stored_run_reports_its_overlap(tmp_path, monkeypatch, subtests):
    with tarfile.open(COMPATIBILITY_DIRECTORY / "v1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "did not check" in export_model_card("runs/classify", tmp_path / "unchecked")
    runs = json.loads((COMPATIBILITY_DIRECTORY / "v1.json").read_text("utf-8"))["runs"]
    for directory in ("runs/classify-stopped", "runs/rnn-classify-stopped"):
        with subtests.test(directory):
            result = getattr(api, runs[directory]["command"])(**runs[directory]["arguments"], out=directory)
            assert (result["dropped"], result["overlap"]) == ({}, {"dev": 20})
    assert "20 of 20 in `dev`" in export_model_card("runs/classify-stopped", tmp_path / "checked")
