"""End-to-end tests of `finetune` for every task, from data files to scores and exports."""

import json
import shutil

import pytest
import transformers

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from support.ranks import run_on_ranks
from support.runs import assert_same_training, assert_same_weights, read_checkpoint_tensors, run_cli
from support.tasks import (
    DEV_EXAMPLE_COUNT,
    FP32_CPU_OVERRIDES,
    MIN_SCORE_BY_TASK,
    SHORT_RUN_OVERRIDES,
    run_finetune_jobs,
)

pytestmark = pytest.mark.slow

SHORT_CPU_RUN_OVERRIDES = (*FP32_CPU_OVERRIDES, *SHORT_RUN_OVERRIDES)
TASKS_AND_RECIPES = [
    *((task, "bert-tiny") for task in MIN_SCORE_BY_TASK),
    ("classify", "gpt-tiny"),
    ("pos", "gpt-tiny"),
]


def compare_shared_tensors(first_run, second_run):
    """Return whether each tensor that is in both checkpoints is equal in them, by name."""
    first = read_checkpoint_tensors(first_run)
    second = read_checkpoint_tensors(second_run)
    return {name: first[name].equal(second[name]) for name in first.keys() & second.keys()}


@pytest.mark.parametrize(("task", "recipe"), TASKS_AND_RECIPES)
def test_finetune_reaches_min_score(task, recipe, finetuned):
    result = finetuned(task, recipe)
    metric, min_score = MIN_SCORE_BY_TASK.get(task, ("accuracy", 0.95))
    assert result["examples"] == DEV_EXAMPLE_COUNT
    assert result["metrics"][metric] >= min_score


@pytest.mark.parametrize(("task", "recipe"), TASKS_AND_RECIPES)
def test_export_reproduces_finetuning_metrics(task, recipe, finetuned, task_data, tmp_path):
    expected = finetuned(task, recipe)
    api.export(expected["out"], out=tmp_path / "model")
    actual = api.evaluate(task, model=tmp_path / "model", data=task_data / task, out=tmp_path / "predictions")
    assert actual["metrics"] == pytest.approx(expected["metrics"])
    assert [path.stem for path in (tmp_path / "predictions").glob("*?.*")] == ["dev"]


def test_parallel_layouts_match_single_process(finetuned, pretrained_for, task_data, tmp_path, subtests):
    tasks_and_recipes = [
        ("classify", "gpt-tiny"),
        ("stsb", "modernbert-tiny"),
        *((task, "bert-tiny") for task in ("squad2", "ner", "parse")),
    ]
    cases = [
        (task, recipe, (), tp_size, zero_stage)
        for task, recipe in tasks_and_recipes
        for tp_size, zero_stage in ((2, 1), (2, 3), (1, 2))
    ]
    cases += [("classify", "bert-tiny", ("model.probe=true",), 2, zero_stage) for zero_stage in range(4)]
    jobs = [
        {
            "task": task,
            "model": pretrained_for(task, recipe),
            "data": task_data / task,
            "out": tmp_path / str(index),
            "set": [*SHORT_CPU_RUN_OVERRIDES, *overrides, f"parallel.tensor={tp_size}", f"parallel.zero={zero_stage}"],
        }
        for index, (task, recipe, overrides, tp_size, zero_stage) in enumerate(cases)
    ]
    results = run_on_ranks(4, run_finetune_jobs, jobs)[0]
    for (task, recipe, overrides, tp_size, zero_stage), result in zip(cases, results, strict=True):
        with subtests.test(f"{task} {recipe} {overrides} tensor={tp_size} zero={zero_stage}"):
            expected = finetuned(task, recipe, *SHORT_RUN_OVERRIDES, *overrides)
            assert_same_training(result["out"], expected["out"])
            assert result["examples"] == DEV_EXAMPLE_COUNT
            assert result["metrics"] == pytest.approx(expected["metrics"], abs=2e-3)


def test_resume_matches_uninterrupted_run(finetuned, trained, task_data, tmp_path):
    overrides = (*SHORT_RUN_OVERRIDES, "model.dropout=0.1")
    expected = finetuned("ner", "bert-tiny", *overrides)
    kwargs = {
        "model": trained("bert-tiny"),
        "data": task_data / "ner",
        "out": tmp_path,
        "set": [*FP32_CPU_OVERRIDES, *overrides],
    }
    assert "metrics" not in api.finetune("ner", **kwargs, stop_at=2)
    assert api.finetune("ner", **kwargs)["metrics"] == expected["metrics"]
    assert_same_weights(tmp_path, expected["out"])


def test_resume_rejects_changed_data(trained, task_data, tmp_path):
    data = shutil.copytree(task_data / "ner", tmp_path / "data")
    kwargs = {"model": trained("bert-tiny"), "data": data, "out": tmp_path / "run", "set": SHORT_CPU_RUN_OVERRIDES}
    api.finetune("ner", **kwargs)
    (data / "dev.conll").write_text("zebulon B-PER\n")
    with pytest.raises(UserError, match="--data fingerprint differs"):
        api.finetune("ner", **kwargs)


def test_dev_split_affects_neither_weights_nor_no_answer_threshold(finetuned, trained, task_data, tmp_path):
    data = shutil.copytree(task_data / "squad2", tmp_path / "data")
    shutil.copy(task_data / "squad/dev.json", data)
    result = api.finetune(
        "squad2", model=trained("bert-tiny"), data=data, out=tmp_path / "run", set=SHORT_CPU_RUN_OVERRIDES
    )
    reference = finetuned("squad2", "bert-tiny", *SHORT_RUN_OVERRIDES)
    assert result["metrics"] != reference["metrics"]
    assert result["no_answer_threshold"] == reference["no_answer_threshold"] != 0
    assert_same_weights(result["out"], reference["out"])


def test_probe_updates_only_head(finetuned, trained):
    result = finetuned("classify", "bert-tiny", *SHORT_RUN_OVERRIDES, "model.probe=true")
    is_equal = compare_shared_tensors(trained("bert-tiny"), result["out"])
    assert {name for name in is_equal if not is_equal[name]} == {"pooler.weight", "pooler.bias"}


@pytest.mark.parametrize("fresh_weights", [False, True])
def test_fresh_weights_reinitializes_every_tensor(fresh_weights, finetuned, trained):
    overrides = (*SHORT_RUN_OVERRIDES, "optimizer.lr=0", f"task.fresh_weights={fresh_weights}")
    run_directory = finetuned("classify", "bert-tiny", *overrides)["out"]
    pretrained_names = read_checkpoint_tensors(run_directory).keys() - {"classifier.weight", "classifier.bias"}
    is_equal = compare_shared_tensors(trained("bert-tiny"), run_directory)
    assert is_equal == dict.fromkeys(pretrained_names, not fresh_weights)


@pytest.fixture(scope="module")
def single_file_result(trained, tmp_path_factory):
    """The result of fine-tuning on one file of 30 examples, of which 7 exceed the sequence length."""
    directory = tmp_path_factory.mktemp("single-file")
    rows = [f"{'word ' * (40 if index < 7 else 1)}{index},{index % 2}" for index in range(30)]
    data = directory / "all.csv"
    data.write_text("\n".join(["text,label", *rows]))
    return api.finetune(
        "classify", model=trained("bert-tiny"), data=data, out=directory / "run", set=SHORT_RUN_OVERRIDES
    )


def test_finetune_counts_truncated_examples(single_file_result):
    assert sum(single_file_result["truncated"].values()) == 7


def test_finetune_holds_out_dev_split_from_single_file(single_file_result):
    assert single_file_result["examples"] == 3
    assert sum(sum(row.values()) for row in single_file_result["confusion"].values()) == 3


def test_split_discovery_ignores_predictions_in_data_directory(trained, task_data, tmp_path):
    shutil.copy(task_data / "ner/train.conll", tmp_path)
    kwargs = {"model": trained("bert-tiny"), "data": tmp_path, "out": tmp_path / "run", "set": SHORT_RUN_OVERRIDES}
    assert api.finetune("ner", **kwargs) == api.finetune("ner", **kwargs)
    api.evaluate("ner", model=tmp_path / "run", data=task_data / "ner", out=tmp_path / "output")
    with pytest.raises(UserError, match="no file with `dev` in its name"):
        api.evaluate("ner", model=tmp_path / "run", data=tmp_path)


@pytest.mark.parametrize("recipe", ["bert-tiny", "gpt-tiny"])
def test_regression_export_preserves_units_and_column_keys(recipe, trained, tmp_path):
    prices = {"true": 9000.5, "false": 2000.5}
    rows = [f"the,{index} {word},{price}" for index in range(40) for word, price in prices.items()]
    data = tmp_path / "a.csv"
    data.write_text("\n".join(["text,body,label", *rows]))
    overrides = ["text_key=body", "train.steps=80", "optimizer.lr=0.01"]
    result = api.finetune("classify", model=trained(recipe), data=data, out=tmp_path / "run", set=overrides)
    assert result["metrics"]["rmse"] < 500
    api.export(tmp_path / "run", out=tmp_path / "model")
    assert api.evaluate("classify", model=tmp_path / "model", data=data)["metrics"]["rmse"] < 500
    hf_pipeline = transformers.pipeline(
        "text-classification", str(tmp_path / "model"), function_to_apply="none", device="cpu"
    )
    assert hf_pipeline("7 true")[0]["score"] == pytest.approx(9000, abs=500)


def test_model_labels_renames_classes_of_existing_head(finetuned, task_data, tmp_path):
    data = tmp_path / "a.csv"
    data.write_text((task_data / "classify/train.csv").read_text().replace(",good", ",fine").replace(",bad", ",poor"))
    overrides = [*SHORT_RUN_OVERRIDES, "optimizer.lr=0", "task.model_labels=poor,fine"]
    result = api.finetune(
        "classify", model=finetuned("classify")["out"], data=data, out=tmp_path / "run", set=overrides
    )
    assert result["metrics"]["accuracy"] == 1
    assert RunDirectory(tmp_path / "run").read_model_config().labels == ("poor", "fine")


def test_parser_export_loads_as_backbone_in_transformers(finetuned, tmp_path):
    api.export(finetuned("parse")["out"], out=tmp_path)
    _, loading_info = transformers.AutoModel.from_pretrained(
        tmp_path, add_pooling_layer=False, output_loading_info=True
    )
    assert not loading_info["missing_keys"]


@pytest.mark.parametrize(
    ("task", "file_name", "content", "message"),
    [
        ("classify", "dev.csv", "text,label\na,good\nb,so-so\n", r"dev\.csv, line 3: unknown label 'so-so'"),
        ("classify", "dev.csv", "text,label\n", r"dev\.csv contains no examples"),
        ("classify", "train.csv", "text,label\na,good\nb,good\n", r"train\.csv.* has 1 different label"),
        ("classify", "dev.csv", "text,label\n" + "猫が好きです,good\n" * 200, "the tokenizer does not cover the data"),
        (
            "classify",
            "train.csv",
            "label,text\n" + "".join(f"a{index},b\n" for index in range(20)),
            "most labels .* occur once",
        ),
        ("stsb", "dev.tsv", "sentence1\tsentence2\tscore\na\tb\t12\n", "not between 0 and 5"),
        ("ner", "dev.conll", "a O\n\nb B-LOC\n", r"dev\.conll, line 3: unknown label 'LOC'"),
        ("stsb", "dev.tsv", "sentence1\tsentence2\tscore\na\tb\thigh\n", r"line 2: the label 'high' is not a number"),
    ],
    ids=[
        "unknown-class",
        "empty-split",
        "one-class",
        "uncovered-text",
        "singleton-classes",
        "score-out-of-range",
        "unknown-entity-type",
        "non-numeric-score",
    ],
)
def test_finetune_rejects_invalid_data_before_run(task, file_name, content, message, trained, task_data, tmp_path):
    data = shutil.copytree(task_data / task, tmp_path / "data")
    (data / file_name).write_text(content)
    with pytest.raises(UserError, match=message):
        api.finetune(task, model=trained("bert-tiny"), data=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_evaluate_rejects_model_without_task_head(trained, task_data):
    with pytest.raises(UserError, match="has no question answering head"):
        api.evaluate("squad", model=trained("bert-tiny"), data=task_data / "squad")


def test_generate_rejects_model_with_task_head(finetuned):
    with pytest.raises(UserError, match="fine-tuned for another task"):
        api.generate(finetuned("classify", "gpt-tiny")["out"])


def test_pretrain_from_finetuned_model_drops_task_head(finetuned, data_for, tmp_path):
    overrides = ["train.steps=1", "train.seq_len=31", "train.val_examples=2"]
    api.pretrain("bert-tiny", data=data_for("bert"), out=tmp_path, init=finetuned("classify")["out"], set=overrides)
    assert not RunDirectory(tmp_path).read_model_config().has_task_head


def test_cli_with_two_ranks_matches_single_process(finetuned, trained, task_data, tmp_path):
    path_arguments = ["--model", trained("bert-tiny"), "--data", task_data / "classify", "--out", tmp_path]
    process = run_cli(
        "finetune", "classify", *path_arguments, "--ranks", 2, "--json", "--set", *SHORT_CPU_RUN_OVERRIDES
    )
    expected = finetuned("classify", "bert-tiny", *SHORT_RUN_OVERRIDES)
    assert json.loads(process.stdout)["confusion"] == expected["confusion"], process.stderr
    assert len((tmp_path / "predictions/dev.jsonl").read_text().splitlines()) == DEV_EXAMPLE_COUNT


@pytest.mark.parametrize("probe", [False, True])
def test_finetune_images_learns_from_raw_directories(probe, trained, image_directory, tmp_path):
    overrides = [*FP32_CPU_OVERRIDES, "val_fraction=0.2", f"train.epochs={60 if probe else 15}", f"model.probe={probe}"]
    result = api.finetune("images", model=trained("mae-tiny"), data=image_directory, out=tmp_path, set=overrides)
    assert result["metrics"]["accuracy"] == 1
    assert api.evaluate("images", model=tmp_path, data=tmp_path / "prepared")["examples"] == result["examples"]
    assert api.evaluate("images", model=tmp_path, data=image_directory)["confusion"]["red"] == {"red": 30}
    assert all(compare_shared_tensors(trained("mae-tiny"), tmp_path).values()) == probe
