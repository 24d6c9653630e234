"""Repeating `prepare` on a directory that an earlier release wrote, now at another path."""

import json
import tarfile
from pathlib import Path

import pytest

from lexkiln import api
from lexkiln.data.prepared.dataset import PreparedDataset
from support.corpora import read_directory_contents

FIXTURES = Path(__file__).parent
DATASETS = json.loads((FIXTURES / "v1.json").read_text("utf-8"))["datasets"]


@pytest.fixture(autouse=True)
def stored_datasets(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "v1.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if "runs" not in Path(member.name).parts])
    monkeypatch.chdir(tmp_path)


def repeat_prepare(directory, **overrides):
    return api.prepare(DATASETS[directory]["source"], **DATASETS[directory]["arguments"] | overrides)


@pytest.mark.parametrize("directory", DATASETS)
def test_prepare_leaves_finished_directory_unchanged(directory):
    expected = read_directory_contents(Path(directory))
    repeat_prepare(directory)
    assert read_directory_contents(Path(directory)) == expected


@pytest.mark.parametrize("directory", DATASETS)
def test_prepare_repairs_damaged_shard_to_same_fingerprint(directory):
    expected = PreparedDataset(directory).fingerprint
    (shard_path,) = Path(directory).glob("shards/train-*.bin")
    original = shard_path.read_bytes()
    shard_path.write_bytes(bytes(len(original)))
    repeat_prepare(directory)
    assert PreparedDataset(directory).fingerprint == expected
    assert [path.read_bytes() for path in Path(directory).glob("shards/train-*.bin")] == [original]


@pytest.mark.parametrize("directory", [name for name, case in DATASETS.items() if "documents" in case])
def test_prepare_completes_unfinished_directory_under_current_rule(directory):
    Path(directory, "manifest.json").unlink()
    repeat_prepare(directory)
    repeat_prepare(directory, out="fresh")
    assert read_directory_contents(Path(directory, "shards")) == read_directory_contents(Path("fresh/shards"))
