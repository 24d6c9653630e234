"""`submit` treats a stage as finished only while its inputs have the content that its job read."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from lexkiln import api, storage
from lexkiln.commands.submit_inputs import list_inputs
from lexkiln.errors import UserError
from lexkiln.launch.slurm.client import JobDirectory
from support.corpora import generate_prose
from support.runs import write_text_jsonl

pytestmark = pytest.mark.slow
COMMAND = ["prepare", "corpus", "--out", "data", "--tokenizer", "tok", "--recipe", "recipe.yaml"]
COMMAND += ["--set", "decontaminate=first.txt,second.txt"]


def get_dry_run_job():
    return api.submit(*COMMAND, dry_run=True)["jobs"]["prepare"]


@pytest.fixture(scope="module")
def finished_project(tokenizers, tmp_path_factory):
    """A project in which COMMAND's job script has run, with a shell function in place of srun."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("project"))
        shutil.copytree(tokenizers["bpe"], "tok")
        for first_seed, name in enumerate(["older-corpus", "corpus"]):
            Path(name).mkdir()
            write_text_jsonl(Path(name, "part.jsonl"), map(generate_prose, range(first_seed, first_seed + 9)))
        Path("recipe.yaml").write_text("clean:\n  filter: rules.py:keep_document\n")
        Path("rules.py").write_text("def keep_document(text):\n    return True\n")
        for seed, name in enumerate(["first.txt", "second.txt"], 100):
            Path(name).write_text(generate_prose(seed))
        script = get_dry_run_job()["script"]
        job_directory = JobDirectory.from_output_path(Path("data"))
        job_directory.path.mkdir()
        (job_directory.path / "job.sh").write_text(script)
        storage.write_json(job_directory.path / "job.json", {"id": "1", "command": COMMAND})
        subprocess.run(["bash", "-c", 'srun() { "${@:4}"; }; squeue() { :; }; ' + script], check=True)
        return Path.cwd()


@pytest.fixture(autouse=True)
def copied_project(finished_project, tmp_path, monkeypatch):
    """A copy of the finished project, in which every file has another path and a new modification time."""
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "copy", copy_function=shutil.copy))


def test_stage_stays_finished_after_inputs_are_copied():
    Path("corpus/part.jsonl").touch()
    assert get_dry_run_job()["state"] == "finished"


@pytest.mark.parametrize("name", ["rules.py", "second.txt", "recipe.yaml", "tok/tokenizer.json", "corpus/part.jsonl"])
def test_stage_is_outdated_after_input_changes(name):
    Path(name).write_text(Path(name).read_text() + "\n")
    os.utime(name, (0, 0))
    assert get_dry_run_job()["state"] == "not submitted"


def test_stage_is_outdated_after_older_corpus_is_moved_in():
    Path("corpus").rename("newer-corpus")
    Path("older-corpus").rename("corpus")
    assert get_dry_run_job()["state"] == "not submitted"


def test_submit_rejects_job_directory_with_user_files():
    Path("data.job/job.sh").write_text("echo written by the user")
    with pytest.raises(UserError, match="holds files that `submit` did not write"):
        get_dry_run_job()


def test_list_inputs_includes_files_of_custom_keys():
    Path("custom.yaml").write_text(
        "custom:\n  model: model.py:Model\n  callbacks: [first.py:First, second.py:Second]\n"
    )
    overrides = ["custom.task=task.py:Task", "custom.optimizer=torch.optim:SGD"]
    inputs = list_inputs({"recipe": "custom.yaml", "set": overrides})
    assert inputs == ["custom.yaml", "model.py", "task.py", "first.py", "second.py"]
    overrides = ["custom.optimizer=optimizer.py:Lion", "custom.callbacks=first.py:First, second.py:Second"]
    assert list_inputs({"set": overrides}) == ["optimizer.py", "first.py", "second.py"]
