"""`logs` and `cancel`, as far as they need no cluster."""

import json

import pytest

from lexkiln import api
from lexkiln.cli.display import render_result
from lexkiln.errors import RunError, UserError
from lexkiln.launch.slurm import client


@pytest.fixture(autouse=True)
def pipeline(tmp_path, monkeypatch):
    """A pipeline in the working directory, whose first two stages have been submitted as the jobs 1 and 2."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stages.yaml").write_text("one: recipes\ntwo: recipes\nthree: recipes\n")
    for job_id, name in (("1", "one"), ("2", "two")):
        (tmp_path / f"{name}.job").mkdir()
        (tmp_path / f"{name}.job/job.sh").write_text(client.JOB_START_LOG_PREFIX)
        (tmp_path / f"{name}.job/job.json").write_text(json.dumps({"id": job_id, "command": ["recipes"]}))


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("line_count", [0, 1, 700, 1999, 2000, 5000])
def test_logs_returns_last_lines(line_count, ending, tmp_path):
    lines = [f"{index} 実験\r{'x' * 200}" for index in range(2000)]
    (tmp_path / "one.job/job.log").write_text("\n".join(lines) + ending, "utf-8")
    assert api.logs("one/", lines=line_count)["jobs"]["one"]["text"] == "\n".join(lines[-line_count:]) + ending


def test_logs_shows_each_submitted_stage(tmp_path):
    (tmp_path / "one.job/job.log").write_bytes(b"started\n\xff\n")
    assert render_result(api.logs("stages.yaml"), "logs").splitlines() == [
        f"--- one: job 1, {tmp_path}/one.job/job.log ---",
        "started",
        "\ufffd",
        "",
        f"--- two: job 2, {tmp_path}/two.job/job.log ---",
        "(no output yet)",
    ]


def test_logs_rejects_negative_line_count():
    with pytest.raises(UserError, match="--lines should be positive"):
        api.logs("one", lines=-1)


@pytest.mark.parametrize("command", [api.logs, api.cancel])
def test_command_rejects_output_without_job(command):
    with pytest.raises(UserError, match="three is not the --out of a submitted command"):
        command("three")


def test_cancel_starts_with_last_stage_and_continues_after_failure(monkeypatch):
    canceled_ids = []

    def run_slurm_command(*command):
        if command[0] == "scontrol":
            raise UserError("Access/permission denied")
        canceled_ids.append(command[-1])
        if command[-1] == "2":
            raise RunError("scancel timed out")

    monkeypatch.setattr(client, "run_slurm_command", run_slurm_command)
    monkeypatch.setattr(client.JobDirectory, "is_queued", lambda _: True)
    with pytest.raises(RunError, match=r"could not cancel job 2 \(two\): scancel timed out$"):
        api.cancel("stages.yaml")
    assert canceled_ids == ["2", "1"]
