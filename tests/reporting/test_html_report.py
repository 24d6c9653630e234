"""The HTML page that `report` writes."""

import shutil
from html.parser import HTMLParser

import pytest

from lexkiln import api
from lexkiln.errors import UserError
from support.runs import make_pretrain_kwargs
from support.tasks import write_task_datasets

pytestmark = pytest.mark.slow
NAME_WITH_MARKUP = "<script>a|b&"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def report(trained, tmp_path_factory):
    """The page for two pre-trained GPTs and a classifier, and the classifier's accuracy."""
    directory = tmp_path_factory.mktemp("report")
    first_run = shutil.copytree(trained("gpt-tiny"), directory / NAME_WITH_MARKUP)
    second_run = shutil.copytree(trained("gpt-tiny", "optimizer.lr=0.0123"), directory / "second")
    data = write_task_datasets(directory / "tasks") / "classify"
    scores = api.finetune("classify", model=first_run, data=data, out=directory / "classifier", set=["train.steps=2"])
    result = api.report(first_run, second_run, directory / "classifier", out=directory / "report.html")
    assert result["runs"] == [NAME_WITH_MARKUP, "second", "classifier"]
    return ParsedPage(directory / "report.html"), scores["metrics"]["accuracy"]


def test_report_shows_scores_data_and_differing_settings(report):
    page, accuracy = report
    assert {NAME_WITH_MARKUP, "0.0123", "bpe-data", "dev.accuracy", f"{accuracy:.4g}"} <= set(page.texts)
    assert "model.layers" not in page.texts


def test_report_shows_samples_of_every_run(report):
    page, _ = report
    assert sum(tag == "pre" for tag, _ in page.elements) == 3 + 3 + 1


def test_report_has_no_script_or_external_resource(report):
    page, _ = report
    assert not [tag for tag, attributes in page.elements if tag == "script" or {"src", "href"} & attributes.keys()]


def test_report_draws_fork_from_branch_point_of_its_parent(trained, tmp_path):
    parent = trained("gpt-tiny", "checkpoint.every=1", "checkpoint.keep=100")
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", (), tmp_path / "fork", "optimizer.lr=0.02", fork=f"{parent}@3"))
    api.report(tmp_path / "fork", trained("gpt-tiny", "optimizer.lr=0.0123"), parent, out=tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    fork_line, _, parent_line = [
        attributes["points"].split() for tag, attributes in page.elements if tag == "polyline"
    ][:3]
    assert (len(fork_line), fork_line[0]) == (4, parent_line[2])
    assert f"(forked from {parent.name} at step 3)" in page.texts

    api.report(tmp_path / "fork", out=tmp_path / "report.html")
    classes = {attributes.get("class") for _, attributes in ParsedPage(tmp_path / "report.html").elements}
    assert {"branch", "branch-line"} & classes == {"branch-line"}


def test_report_replaces_earlier_report(trained, tmp_path):
    for name in ("first", "second"):
        run_directory = shutil.copytree(trained("gpt-tiny"), tmp_path / name)
        api.report(run_directory, out=tmp_path / "report.html")
    assert {"first", "second"} & set(ParsedPage(tmp_path / "report.html").texts) == {"second"}


def test_report_does_not_replace_other_file(trained, tmp_path):
    (tmp_path / "notes.html").write_text("written by the user")
    with pytest.raises(UserError, match="is not a report"):
        api.report(trained("gpt-tiny"), out=tmp_path / "notes.html")


def test_report_rejects_directory_without_runs(tmp_path):
    with pytest.raises(UserError, match="is not a run directory"):
        api.report(tmp_path, out=tmp_path / "report.html")
