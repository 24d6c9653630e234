"""Everything that a release stored still opens, resumes and exports. See generate_fixtures.py for the fixtures."""

import json
import tarfile
from pathlib import Path

import pytest

from lexkiln import api
from support.fixture_outputs import compute_exported_logits, read_loss_curve, summarize_prepared_documents

FIXTURES = Path(__file__).parent
CASES = json.loads((FIXTURES / "v1.json").read_text("utf-8"))
DATASETS = CASES["datasets"]
RUNS = CASES["runs"]


@pytest.fixture(autouse=True)
def stored_project(tmp_path, monkeypatch):
    """Extract the stored project at a new path, and make that the working directory."""
    with tarfile.open(FIXTURES / "v1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def select_runs(key):
    return [directory for directory, case in RUNS.items() if case.get(key)]


def assert_close(actual, expected):
    """Compare nested JSON values, with a tolerance for the rounding differences between CPUs."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
    elif isinstance(expected, str) and "/inputs/" in expected:  # An absolute path, from where it was recorded.
        assert actual.partition("/inputs/")[2] == expected.partition("/inputs/")[2]
    else:
        assert actual == expected


@pytest.mark.parametrize("directory", [name for name, case in DATASETS.items() if "documents" in case])
def test_prepared_text_decodes_to_stored_documents(directory):
    assert summarize_prepared_documents(directory) == DATASETS[directory]["documents"]


def test_prepared_text_lists_dropped_documents():
    (row,) = api.inspect("data/bpe", dropped="duplicate_exact")["documents"]
    assert "corpus.jsonl, line 107" in json.dumps(row)


@pytest.mark.slow
@pytest.mark.parametrize("directory", RUNS)
def test_repeated_command_gives_stored_losses_and_metrics(directory):
    case = RUNS[directory]
    metrics_path = Path(directory) / "metrics.jsonl"
    stored_rows = metrics_path.read_bytes() if case["loss_curve"] else b""
    result = getattr(api, case["command"])(**case["arguments"], out=directory)
    assert_close(read_loss_curve(directory), case["loss_curve"])
    assert_close(result.get("metrics"), case["metrics"])
    if case["loss_curve"]:  # The rows include timings, so a run that restarted from step 1 would differ.
        assert metrics_path.read_bytes().startswith(stored_rows)


@pytest.mark.parametrize("directory", select_runs("exported_logits"))
def test_export_gives_stored_logits(directory):
    assert_close(compute_exported_logits(directory, "exported"), RUNS[directory]["exported_logits"])


@pytest.mark.parametrize("directory", select_runs("predict"))
def test_predict_gives_stored_predictions(directory):
    case = RUNS[directory]
    assert_close(api.predict(directory, *case["predict"])["predictions"], case["predictions"])


@pytest.mark.slow
def test_report_and_status_open_every_run():
    api.report("runs", out="report.html")
    page = Path("report.html").read_text("utf-8")
    for directory, case in RUNS.items():
        assert Path(directory).name in page
        assert (api.status(directory)["state"] == "finished") == (case["stopped_at"] is None)
