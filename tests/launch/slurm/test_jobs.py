"""`submit`, `status`, `logs`, `cancel` and `doctor` against a real two-node Slurm cluster."""

import errno
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from lexkiln import api
from lexkiln.training.run_directory import RunDirectory
from support.corpora import read_directory_contents
from support.dashboards import build_offline_wandb_environment, extract_wandb_history, read_wandb_records
from support.file_systems import build_no_flock_environment
from support.runs import (
    TINY_OVERRIDES,
    assert_same_training,
    make_pretrain_argv,
    make_pretrain_kwargs,
    read_metric_column,
)
from support.slurm import start_slurm_cluster
from support.tasks import write_task_datasets
from support.waiting import wait_until

# This name has shell metacharacters, a Slurm filename pattern and non-ASCII characters.
SPECIAL_NAME = "my runs; $(touch pwned) 100%j 'x' 実験"
FAKE_API_KEY = "5ec2e7" * 6 + "abcd"
# --clusters needs Slurm's accounting database, so this wrapper presents the test cluster as the cluster `remote`.
REMOTE_CLUSTER_WRAPPER = """#!/bin/bash
set -o pipefail
PATH=${PATH#*:}
for argument; do [[ $argument == --clusters=* ]] && clusters=${argument#*=} || arguments+=("$argument"); done
if [[ ${0##*/} == sbatch ]]; then
    [[ $* == *--dependency* && $clusters != remote ]] && { echo "Job dependency problem" >&2; exit 1; }
    sed -i '/^#SBATCH --clusters/d' job.sh
    sbatch "${arguments[@]}" | sed 's/$/;remote/'
elif [[ $clusters == remote && -e moved ]]; then
    squeue "${arguments[@]}" | sed 's/^PENDING/REVOKED/'
elif [[ $clusters == remote || $clusters == all ]]; then
    echo "CLUSTER: remote"
    "${0##*/}" "${arguments[@]}"
fi
"""
# On the first node, the first attempt raises an exception, and every later one is killed.
FAULTY_HOST_MODULE = """
import os, signal
from lexkiln.extend import Callback

class FaultyHost(Callback):
    def on_step_begin(self, context):
        if os.environ["SLURMD_NODENAME"] == "127.0.0.1" and context.step == 3:
            if "SLURM_RESTART_COUNT" not in os.environ:
                raise RuntimeError("uncorrectable ECC error")
            signal.raise_signal(signal.SIGKILL)
"""
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slurm(shared):
    control_script = shared.parent / "tools" / "slurm-cluster"
    has_slurmd = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")
    if os.geteuid() != 0 or not control_script.exists() or not has_slurmd:
        skip_or_fail = pytest.fail if os.environ.get("CI") else pytest.skip
        skip_or_fail(f"requires root, Slurm's daemons and {control_script}")
    with start_slurm_cluster(control_script) as cluster:
        yield cluster


def write_python_stub(directory, script):
    """Write a bash `script` that replaces Python, so that jobs exit at once, and return the override that uses it."""
    path = directory / "python"
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    return f"cluster.python={path}"


def test_pipeline_resumes_after_time_limits(slurm, corpus, tmp_path, subtests):
    directory = tmp_path / SPECIAL_NAME
    directory.mkdir()
    task_data = write_task_datasets(tmp_path / "tasks") / "classify"
    run_name = f"-{SPECIAL_NAME}"
    run_directory = directory / run_name
    overrides = [*TINY_OVERRIDES, "train.steps=3"]
    # The margin is nearly the whole time limit, so each allocation trains only the minimum of one step.
    (directory / "pipeline.yaml").write_text(
        f"""\
tokenizer: tokenizer {corpus} --out tok --set vocab_size=400
prepare: prepare {corpus} --out data --tokenizer tok
pretrain:
  run: >-
    pretrain gpt-tiny --data data --out={shlex.quote(run_name)} --set {" ".join(overrides)}
  margin_seconds: 599
tune:
  run: >-
    finetune classify --model={shlex.quote(run_name)} --data {task_data} --out tuned --set train.steps=2
  nodes: 1
""",
        "utf-8",
    )
    (directory / "cluster.yaml").write_text("partition: test\nnodes: 2\ncpus: 1\ntime: 10:00\n")
    submit_argv = ["submit", "pipeline.yaml", "--cluster", "cluster.yaml", "--set", "wandb.project=tests"]
    variables = build_offline_wandb_environment(tmp_path) | {"WANDB_API_KEY": FAKE_API_KEY}
    jobs = slurm.run_cli_json(*submit_argv, cwd=directory, **variables)["jobs"]
    with subtests.test("a queued pipeline is not submitted again"):
        assert "is already queued" in slurm.run_cli(*submit_argv, cwd=directory).stderr
    with subtests.test("status reports why a stage is pending"):
        slurm.wait_until(lambda: slurm.run_cli_json("status", "tuned", cwd=directory)["job"]["reason"] == "Dependency")

    final_states = [slurm.wait_for_job(job["id"]) for job in jobs.values()]
    logs = {name: Path(job["log"]).read_text() for name, job in jobs.items() if Path(job["log"]).exists()}
    assert final_states == [("COMPLETED", 0), ("COMPLETED", 0), ("COMPLETED", 2), ("COMPLETED", 0)], logs

    with subtests.test("prepare and pretrain use both nodes"):
        assert "Ray has 2 cores on 2 of 2 nodes" in logs["prepare"]
        assert "tensor 1 x data 2" in logs["pretrain"]
    with subtests.test("training matches an uninterrupted run"):
        api.prepare(corpus, out=tmp_path / "data", tokenizer=directory / "tok")
        api.pretrain("gpt-tiny", data=tmp_path / "data", out=tmp_path / "uninterrupted", set=overrides)
        assert_same_training(run_directory, tmp_path / "uninterrupted")
    with subtests.test("W&B has one run per stage, in one group"):
        records = read_wandb_records(run_directory)
        logged_losses = [row["loss"] for row in extract_wandb_history(records) if "loss" in row]
        assert logged_losses == read_metric_column(run_directory, "loss")
        records += read_wandb_records(directory / "tuned")
        sessions = [record["run"] for record in records if record["type"] == "run"]
        assert len({session["run_id"] for session in sessions}) == 2
        assert {session["run_group"] for session in sessions} == {"pipeline"}
    contents = read_directory_contents(directory)
    with subtests.test("no file contains the API key"):
        assert not [name for name, content in contents.items() if FAKE_API_KEY.encode() in content]
    with subtests.test("no shell evaluated the directory name"):
        assert not [name for name in contents if "/pwned" in f"/{name}"]
    with subtests.test("finished stages are reported and not submitted again"):
        stages = slurm.run_cli_json("status", "pipeline.yaml", cwd=directory)["stages"]
        assert [stage["state"] for stage in stages.values()] == ["finished"] * 4
        assert slurm.run_cli_json(*submit_argv, cwd=directory)["jobs"] == {name: {"state": "finished"} for name in jobs}


@pytest.mark.parametrize(("exit_code", "requeue_count"), [(1, 1), (2, 0)], ids=["crash", "user_error"])
def test_failed_stage_is_requeued_only_after_crash_and_cancels_dependents(exit_code, requeue_count, slurm, tmp_path):
    python_override = write_python_stub(tmp_path, f'echo "error: ${{@: -1}} is broken" >&2; exit {exit_code}')
    (tmp_path / "stages.yaml").write_text(
        "first: inspect first\nnext: inspect x\nindependent: {run: inspect independent, after: []}\nlast: inspect x\n"
    )
    overrides = [python_override, "cluster.crashes=1", "cluster.cpus=1"]
    jobs = slurm.run_cli_json("submit", "stages.yaml", "--set", *overrides, cwd=tmp_path)["jobs"]
    final_states = [slurm.wait_for_job(job["id"]) for job in jobs.values()]
    assert final_states == [("FAILED", requeue_count), ("CANCELLED", 0)] * 2
    stages = slurm.run_cli_json("status", "stages.yaml", cwd=tmp_path)["stages"]
    assert [stage["state"] for stage in stages.values()] == ["failed", "stopped"] * 2
    assert stages["independent"]["fault"]["error"] == "independent is broken"


def test_job_without_flock_is_requeued_without_host_on_which_it_crashed_twice(slurm, data_for, trained, tmp_path):
    variables = build_no_flock_environment(tmp_path, errno.ENOLCK) | {"TMPDIR": str(tmp_path)}
    (tmp_path / "callbacks.py").write_text(FAULTY_HOST_MODULE)
    overrides = ("cluster.cpus=1", "custom.callbacks=callbacks.py:FaultyHost")
    kwargs = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run", *overrides)
    (job,) = slurm.run_cli_json("submit", *make_pretrain_argv(kwargs), cwd=tmp_path, **variables)["jobs"].values()
    assert slurm.wait_for_job(job["id"]) == ("COMPLETED", 2), Path(job["log"]).read_text()
    hosts = re.findall(r"starting job \d+ on (\S+)", Path(job["log"]).read_text())
    assert hosts == ["127.0.0.1", "127.0.0.1", "127.0.0.2"]
    assert slurm.run_cli_json("status", "run", cwd=tmp_path, **variables)["state"] == "finished"
    assert_same_training(tmp_path / "run", trained("gpt-tiny"))


def test_job_keeps_faulty_host_that_it_cannot_do_without(slurm, data_for, tmp_path):
    python_override = write_python_stub(tmp_path, 'touch "$4/suspect-127.0.0.2"; ((SLURM_RESTART_COUNT == 2))')
    overrides = (python_override, "cluster.cpus=1", "cluster.nodes=2")
    kwargs = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run", *overrides)
    (job,) = slurm.run_cli_json("submit", *make_pretrain_argv(kwargs), cwd=tmp_path)["jobs"].values()
    assert slurm.wait_for_job(job["id"]) == ("COMPLETED", 2)
    assert Path(job["log"]).read_text().count("127.0.0.2 has failed repeatedly, but Slurm cannot run the job") == 1


def test_job_saves_checkpoint_on_preemption_and_on_scancel(slurm, data_for, tmp_path):
    run = RunDirectory(tmp_path / "run")
    kwargs = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), run.directory, "train.steps=100000", "cluster.cpus=1")
    (job,) = slurm.run_cli_json("submit", *make_pretrain_argv(kwargs), cwd=tmp_path)["jobs"].values()
    log_path = tmp_path / "run.job" / "job.log"
    wait_until(lambda: run.metrics.summarize()["steps"] > 1)
    assert slurm.run_cli_json("status", "run", cwd=tmp_path)["state"] == "running"

    # Slurm starts a preemption grace period by sending SIGTERM to the job's steps. The job requeues itself.
    slurm.run("scancel", "--signal=TERM", job["id"])
    slurm.wait_until(lambda: "Resuming from step" in log_path.read_text())
    resumed_step = int(re.search(r"Resuming from step (\d+)", log_path.read_text())[1])
    assert f"Saved step {resumed_step} and stopped" in log_path.read_text()
    wait_until(lambda: run.metrics.summarize()["steps"] > resumed_step + 1)

    # A canceled job also saves a checkpoint, but is not requeued again.
    assert slurm.run_cli_json("cancel", "run", cwd=tmp_path)["jobs"] == {"run": {"id": job["id"], "state": "canceled"}}
    assert slurm.wait_for_job(job["id"]) == ("CANCELLED", 1)
    with pytest.raises(subprocess.CalledProcessError):  # The job's script would have run this in a race with `cancel`.
        slurm.run("scontrol", "requeue", job["id"])
    assert "Resuming from step" in api.logs(run.directory)["jobs"]["run"]["text"]
    status = slurm.run_cli_json("status", "run", cwd=tmp_path)
    assert (status["state"], status["saved_step"]) == ("stopped", status["step"]), log_path.read_text()


def test_job_passes_its_variables_to_nodes_under_sbatch_export_none(slurm, corpus, tokenizers, tmp_path):
    python_override = write_python_stub(tmp_path, "env >variables-$SLURM_NODEID")
    argv = ["submit", "prepare", corpus, "--out", "data", "--tokenizer", tokenizers["bpe"], "--set", python_override]
    submit_variables = {"SBATCH_EXPORT": "NONE", "LOGIN_VARIABLE": "1"}
    jobs = slurm.run_cli_json(*argv, "cluster.nodes=2", "cluster.cpus=1", cwd=tmp_path, **submit_variables)["jobs"]
    assert [slurm.wait_for_job(job["id"]) for job in jobs.values()] == [("COMPLETED", 0)]
    for node_rank in range(2):
        names = {line.partition("=")[0] for line in (tmp_path / f"variables-{node_rank}").read_text().splitlines()}
        assert {"LEXKILN_DEADLINE", "LEXKILN_JOB_DIRECTORY", "RAY_AUTH_TOKEN"} <= names
        assert "LOGIN_VARIABLE" not in names


def test_job_on_another_cluster_is_queried_and_canceled_there(slurm, tmp_path):
    (tmp_path / "bin").mkdir()
    for command in ("sbatch", "squeue", "scancel", "scontrol"):
        (tmp_path / "bin" / command).write_text(REMOTE_CLUSTER_WRAPPER)
        (tmp_path / "bin" / command).chmod(0o755)
    options = {"cwd": tmp_path, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    argv = ["submit", "stages.yaml", "--set", "cluster.sbatch=--hold --clusters=local,remote"]
    (tmp_path / "stages.yaml").write_text("one: recipes\ntwo: {run: recipes, partition: none}\n")
    assert "invalid partition" in slurm.run_cli(*argv, **options).stderr
    assert slurm.run("squeue", "--noheader") == ""

    (tmp_path / "stages.yaml").write_text("one: recipes\ntwo: recipes\n")
    jobs = slurm.run_cli_json(*argv, **options)["jobs"]
    stages = slurm.run_cli_json("status", "stages.yaml", **options)["stages"]
    error = slurm.run_cli(*argv, **options).stderr
    (tmp_path / "moved").touch()  # A federation has moved the jobs to a sibling cluster.
    assert slurm.run_cli_json("status", "stages.yaml", **options)["stages"] == stages
    (tmp_path / "moved").unlink()
    # Slurm reuses ids, so a record may have the id of another output's job.
    shutil.copytree(tmp_path / "one.job", tmp_path / "stale.job")
    assert slurm.run_cli_json("cancel", "stale", **options)["jobs"]["stale"]["state"] == "already ended"
    canceled_jobs = slurm.run_cli_json("cancel", "stages.yaml", **options, SCANCEL_STATE="RUNNING")["jobs"]
    assert canceled_jobs == {name: {"id": job["id"], "state": "canceled"} for name, job in jobs.items()}
    assert slurm.run("squeue", "--noheader") == ""
    assert [(stage["state"], stage["job"]["cluster"]) for stage in stages.values()] == [("queued", "remote")] * 2
    assert f"`scancel --clusters=remote {jobs['one']['id']}`" in error


def test_submit_cancels_earlier_stages_if_sbatch_rejects_one(slurm, tmp_path):
    (tmp_path / "stages.yaml").write_text("one: recipes\ntwo: {run: recipes, partition: none}\n")
    process = slurm.run_cli("submit", "stages.yaml", "--set", "cluster.sbatch=--hold", cwd=tmp_path)
    assert process.returncode == 2
    assert "stage two: sbatch: error: invalid partition" in process.stderr
    assert slurm.run("squeue", "--noheader") == ""


def test_doctor_reports_each_check(slurm, tmp_path, subtests):
    process = slurm.run_cli("doctor", "--set", "cluster.gpus=3", cwd=tmp_path, CXX="none", WANDB_API_KEY=FAKE_API_KEY)
    results = json.loads(process.stdout)["findings"]
    statuses = {name: result["verdict"] for name, result in results.items() if name != "host name"}
    assert statuses == {
        "devices": "ok",
        "collectives": "ok",
        "compiler": "note",
        "kernels": "ok",
        "disk": "ok",
        "slurm": "failed",
        "wandb": "ok",
    }
    assert "CXX" in results["compiler"]["mend"]
    assert process.returncode == 1
    with subtests.test("the disk check removes its files"):
        assert list(tmp_path.iterdir()) == []
    with subtests.test("the API key is not printed"):
        assert FAKE_API_KEY not in process.stdout + process.stderr
