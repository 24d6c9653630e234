"""Atomic output: interrupted writes, existing files, mount points and full disks."""

import signal
import subprocess
import sys

import pytest

from lexkiln import api, storage
from lexkiln.errors import UserError
from support.corpora import read_directory_contents
from support.runs import run_cli

KILLED_WRITER_SCRIPT = """
import os, pathlib, signal, sys
from lexkiln import storage

def rename_then_kill(path, target):
    os.rename(path, target)
    os.kill(os.getpid(), signal.SIGKILL)

with storage.create_directory_atomically(pathlib.Path(sys.argv[1])) as directory:
    for name in ("config.json", "weights-1", "weights-2"):
        (directory / name).write_text("old")
    if sys.argv[2] == "writing":
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.rename = rename_then_kill
"""


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["writing", "moving"])
def test_export_removes_files_of_killed_attempt(phase, trained, tmp_path):
    writer = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "model", phase], check=False)
    assert writer.returncode == -signal.SIGKILL
    assert not (tmp_path / "model/config.json").exists()
    files = api.export(trained("gpt-tiny"), out=tmp_path / "model")["files"]
    assert b"old" not in read_directory_contents(tmp_path).values()
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted([*files, "model"])


def test_create_directory_atomically_removes_output_after_error(tmp_path):
    with pytest.raises(ZeroDivisionError), storage.create_directory_atomically(tmp_path / "model") as directory:
        (directory / "weights").write_text(str(1 / 0))
    assert not any(tmp_path.iterdir())


def test_write_text_preserves_file_with_temporary_suffix(tmp_path):
    (tmp_path / "report.html.partial").write_text("draft")
    storage.write_text(tmp_path / "report.html", "page")
    assert read_directory_contents(tmp_path) == {"report.html.partial": b"draft", "report.html": b"page"}


@pytest.mark.parametrize("name", ["docstrings.jsonl", "python-docs.jsonl"])
def test_quickstart_preserves_user_file_with_its_corpus_name(name, tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path / "library")
    (tmp_path / "library").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("user data")
    with pytest.raises(UserError, match="is not empty"):
        api.quickstart(out=tmp_path / "out")
    assert read_directory_contents(tmp_path / "out") == {name: b"user data"}


def run_on_mount_point(directory, size, *arguments):
    """Run lexkiln with a tmpfs of `size` on `directory`, in a private mount namespace, and then list the directory."""
    directory.mkdir()
    namespace = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*namespace, "mount", "-t", "tmpfs", "tmpfs", directory], check=False).returncode:
        pytest.skip("requires a mount namespace")
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && "$@" >&2; status=$?; ls -A "$0"; exit $status'
    launcher = (*namespace, "sh", "-c", script, directory, sys.executable, "-m")
    return run_cli(*arguments, "--out", directory, launcher=launcher)


@pytest.mark.slow
def test_tokenizer_writes_to_empty_mount_point(corpus, tmp_path):
    process = run_on_mount_point(tmp_path / "volume", "10m", "tokenizer", corpus, "--set", "vocab_size=300")
    assert (process.returncode, process.stdout.split()) == (0, ["tokenizer.json", "tokenizer_config.json"])


@pytest.mark.slow
def test_export_reports_full_disk_and_cleans_up(trained, tmp_path):
    process = run_on_mount_point(tmp_path / "volume", "160k", "export", trained("gpt-tiny"))
    assert (process.returncode, process.stdout) == (1, "")
    assert "No space left on device" in process.stderr
    assert "Traceback" not in process.stderr
