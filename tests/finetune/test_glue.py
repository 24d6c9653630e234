"""The GLUE tasks: official metrics, submission files, several seeds and label order."""

import json
import random
import statistics

import pytest

from lexkiln import api
from lexkiln.cli.display import render_result
from lexkiln.data.labeled.glue import GLUE_TASKS
from lexkiln.errors import UserError
from support.tasks import FP32_CPU_OVERRIDES, SHORT_RUN_OVERRIDES, sample_sentiment_example

pytestmark = pytest.mark.slow

EXAMPLE_COUNT = 7
NEUTRAL_FRACTION = 2 / EXAMPLE_COUNT  # the MNLI accuracy if `entailment` and `contradiction` are swapped


def generate_glue_tsv(rng, task, has_labels):
    labels = task.labels
    if not task.submits_label_names:
        labels = ["0", "1"] if task.labels else ["0.4", "3.8"]
    text_columns = ["sentence1", "sentence2"] if task.has_pairs else ["sentence"]
    rows = [[*text_columns, "label"]]
    for index in range(EXAMPLE_COUNT):
        rows.append([*(sample_sentiment_example(rng)[0] for _ in text_columns), labels[index % len(labels)]])
    return "\n".join("\t".join(row if has_labels else row[:-1]) for row in rows)


@pytest.fixture(scope="module")
def glue_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("glue")
    rng = random.Random(0)
    for task_name, task in GLUE_TASKS.items():
        (root / task.name).mkdir()
        suffixes = ["_matched", "_mismatched"] if task_name == "mnli" else [""]
        for split in ["train", *(prefix + suffix for prefix in ("dev", "test") for suffix in suffixes)]:
            content = generate_glue_tsv(rng, task, has_labels=not split.startswith("test"))
            (root / task.name / f"{split}.tsv").write_text(content)
    return root


@pytest.fixture(scope="module")
def suite_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("glue-run")


@pytest.fixture(scope="module")
def suite_result(glue_data, trained, suite_directory):
    overrides = [*FP32_CPU_OVERRIDES, *SHORT_RUN_OVERRIDES]
    return api.finetune("glue", model=trained("bert-tiny"), data=glue_data, out=suite_directory, set=overrides)


def test_glue_suite_reports_official_metrics_and_average(suite_result):
    metrics_by_task = {task: result["metrics"] for task, result in suite_result["tasks"].items()}
    assert {task: list(metrics) for task, metrics in metrics_by_task.items()} == {
        **{task: ["accuracy"] for task in ("sst2", "qnli", "rte", "wnli")},
        **{task: ["f1", "accuracy"] for task in ("mrpc", "qqp")},
        "cola": ["matthews_correlation"],
        "stsb": ["pearson", "spearman"],
        "mnli": ["accuracy", "accuracy_mismatched"],
    }
    task_means = [statistics.mean(metrics.values()) for metrics in metrics_by_task.values()]
    assert suite_result["metrics"]["average"] == pytest.approx(statistics.mean(task_means))
    assert len(render_result(suite_result, "finetune").splitlines()) == 11


@pytest.mark.usefixtures("suite_result")
def test_glue_suite_writes_submission_files(suite_directory):
    tables = {
        path.stem: [line.split("\t") for line in path.read_text().splitlines()]
        for path in (suite_directory / "submission").glob("*.tsv")
    }
    assert set(tables) == {"CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "WNLI"}
    assert all([row[0] for row in rows] == ["index", *"0123456"] for rows in tables.values())
    assert tables["MRPC"][1][1] in ("0", "1")
    assert tables["RTE"][1][1].endswith("entailment")
    assert 0 <= float(tables["STS-B"][1][1]) <= 5


def test_seeds_report_mean_and_standard_deviation(glue_data, trained, tmp_path):
    result = api.finetune(
        "STS-B", model=trained("bert-tiny"), data=glue_data / "STS-B", out=tmp_path, seeds=2, set=SHORT_RUN_OVERRIDES
    )
    scores = [json.loads((tmp_path / f"seed-{seed}/result.json").read_text())["metrics"]["pearson"] for seed in (0, 1)]
    assert result["metrics"]["pearson"] == pytest.approx(statistics.mean(scores))
    assert 0 < result["spread"]["pearson"] == pytest.approx(statistics.stdev(scores))


@pytest.fixture(scope="module")
def mnli_run(glue_data, trained, tmp_path_factory):
    """A run that has memorized the MNLI training file."""
    run_directory = tmp_path_factory.mktemp("mnli-run")
    overrides = [*FP32_CPU_OVERRIDES, "train.steps=100", "optimizer.lr=0.005"]
    api.finetune("mnli", model=trained("bert-tiny"), data=glue_data / "MNLI", out=run_directory, set=overrides)
    return run_directory


def export_with_labels(run_directory, output_directory, labels):
    """Export a run as another library would have saved it: with the class names `labels` and no task metadata."""
    api.export(run_directory, out=output_directory)
    (output_directory / "lexkiln_task.json").unlink()
    config_path = output_directory / "config.json"
    config = json.loads(config_path.read_text()) | {"id2label": dict(enumerate(labels)), "label2id": None}
    config_path.write_text(json.dumps(config))
    return output_directory


def compute_mnli_train_accuracy(model, glue_data, *overrides):
    return api.evaluate("mnli", model=model, data=glue_data / "MNLI/train.tsv", set=overrides)["metrics"]["accuracy"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["ENTAILMENT", "NEUTRAL", "CONTRADICTION"], 1), (["contradiction", "neutral", "entailment"], NEUTRAL_FRACTION)],
)
def test_evaluate_uses_label_order_of_model(labels, expected, mnli_run, glue_data, tmp_path):
    assert compute_mnli_train_accuracy(export_with_labels(mnli_run, tmp_path, labels), glue_data) == expected


def test_evaluate_requires_model_labels_for_unnamed_mnli_classes(mnli_run, glue_data, tmp_path):
    model = export_with_labels(mnli_run, tmp_path, ["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(UserError, match=r"task\.model_labels=entailment,neutral,contradiction"):
        compute_mnli_train_accuracy(model, glue_data)
    assert compute_mnli_train_accuracy(model, glue_data, "task.model_labels=entailment,neutral,contradiction") == 1


def test_finetune_preserves_label_order_of_model(mnli_run, glue_data, tmp_path):
    model = export_with_labels(mnli_run, tmp_path / "model", ["contradiction", "neutral", "entailment"])
    overrides = [*SHORT_RUN_OVERRIDES, "optimizer.lr=0"]
    result = api.finetune("mnli", model=model, data=glue_data / "MNLI", out=tmp_path / "run", set=overrides)
    assert compute_mnli_train_accuracy(result["out"], glue_data) == NEUTRAL_FRACTION


def test_evaluate_reproduces_published_sst2_accuracy(shared):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = api.evaluate("sst2", model=model, data=shared / "glue/SST-2", set=FP32_CPU_OVERRIDES)
    assert (result["examples"], result["metrics"]["accuracy"]) == (872, 794 / 872)
