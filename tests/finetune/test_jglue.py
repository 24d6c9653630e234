"""`finetune jglue` on files with JGLUE's names and columns, and the multiple-choice task's inputs."""

import json
import random
import shutil
import statistics

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.tasks import FP32_CPU_OVERRIDES, SHORT_RUN_OVERRIDES, sample_sentiment_example

pytestmark = pytest.mark.slow

LABELS_BY_TASK = {"jnli": ["entailment", "contradiction", "neutral"], "jsts": [0.2, 2.4, 5.0]}


@pytest.fixture
def jglue_data(task_data, tmp_path):
    rng = random.Random(0)
    for split, source_split in (("train", "train"), ("valid", "dev")):
        for task, source_task in {"jsquad": "squad", "jcommonsenseqa": "jcommonsenseqa", **LABELS_BY_TASK}.items():
            path = tmp_path / "jglue" / f"{task}-v1.3" / f"{split}-v1.3.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            if task not in LABELS_BY_TASK:
                shutil.copy(task_data / source_task / f"{source_split}.json", path)
                continue
            rows = [
                {"sentence1": sample_sentiment_example(rng)[0], "sentence2": "a class", "label": label}
                for label in LABELS_BY_TASK[task] * 4
            ]
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "jglue"


def test_jglue_suite_reports_official_metrics_as_fractions(jglue_data, trained, tmp_path):
    overrides = [*FP32_CPU_OVERRIDES, *SHORT_RUN_OVERRIDES]
    result = api.finetune("jglue", model=trained("bert-tiny"), data=jglue_data, out=tmp_path / "run", set=overrides)
    assert {task: list(scores["metrics"]) for task, scores in result["tasks"].items()} == {
        "jsts": ["pearson", "spearman"],
        "jnli": ["accuracy"],
        "jsquad": ["exact_match", "f1"],
        "jcommonsenseqa": ["accuracy"],
    }
    percentages = api.evaluate("jsquad", model=tmp_path / "run/jsquad", data=jglue_data / "jsquad-v1.3")["metrics"]
    assert percentages["f1"] > 0
    assert result["metrics"]["jsquad"] == pytest.approx(statistics.fmean(percentages.values()) / 100)
    assert result["metrics"]["average"] == statistics.fmean(scores["score"] for scores in result["tasks"].values())


def test_jglue_rejects_gpt_before_training_any_task(jglue_data, trained, tmp_path):
    with pytest.raises(UserError, match="jcommonsenseqa needs a BERT"):
        api.finetune("jglue", model=trained("gpt-tiny"), data=jglue_data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_predict_selects_choice_from_texts_or_table(finetuned, tmp_path):
    run = finetuned("jcommonsenseqa")["out"]
    (prediction,) = api.predict(run, "the name", "error", "true", "class")["predictions"]
    assert (prediction["label"], prediction["answer"]) == (1, "true")
    (tmp_path / "questions.csv").write_text("Question;choice0;choice1;choice2\nthe name;error;true;class\n")
    assert api.predict(run, tmp_path / "questions.csv")["predictions"] == [prediction]


def test_choice_label_must_be_index_of_choice(trained, tmp_path):
    (tmp_path / "questions.csv").write_text("question,choice0,choice1,label\na,b,c,1.0\nd,e,f,2\n")
    with pytest.raises(UserError, match="line 3: the label is '2', expected an index from 0 to 1"):
        api.finetune(
            "jcommonsenseqa", model=trained("bert-tiny"), data=tmp_path / "questions.csv", out=tmp_path / "run"
        )
