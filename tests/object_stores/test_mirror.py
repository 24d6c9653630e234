"""Checkpoints that are mirrored to an S3-compatible server, and runs that resume from there."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import threading

import psutil
import pytest

from lexkiln import api
from lexkiln.errors import RunError, UserError
from lexkiln.training.checkpoint import mirror_upload
from lexkiln.training.checkpoint.mirror import RunMirror
from lexkiln.training.checkpoint.mirror_upload import MirrorUploader
from lexkiln.training.run_directory import RunDirectory
from support.runs import (
    assert_same_training,
    assert_same_weights,
    make_pretrain_argv,
    make_pretrain_kwargs,
    read_rows_by_step,
)
from support.waiting import wait_until


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def make_kwargs(address, prepared, run, monkeypatch):
    """A function that returns the arguments of a tiny run that saves every step, and is mirrored to `address`."""
    monkeypatch.setattr(mirror_upload, "_POLL_INTERVAL_SECONDS", 0.02)

    def make(*overrides, **options):
        overrides = (f"checkpoint.mirror={address}", "checkpoint.every=1", *overrides)
        return make_pretrain_kwargs("gpt-tiny", prepared["bpe"], run, *overrides) | options

    return make


def list_mirrored_steps(address):
    return RunMirror(address).read_listing().list_steps()


def assert_identical_runs(run, expected_run):
    assert read_rows_by_step(run) == read_rows_by_step(expected_run)
    assert_same_weights(run, expected_run)


def is_tensor_transfer(request, method):
    return request.method == method and request.path.endswith(".safetensors")


@pytest.mark.parametrize("lost_path", [".", "checkpoints"])
def test_same_command_resumes_from_mirror(make_kwargs, run, trained, address, lost_path):
    api.pretrain(**make_kwargs(stop_at=3))
    first_rows = list(RunDirectory(run).metrics.read_rows())
    shutil.rmtree(run / lost_path)
    api.pretrain(**make_kwargs())
    assert list(RunDirectory(run).metrics.read_rows())[:3] == first_rows  # A repeated step has another throughput.
    assert_identical_runs(run, trained("gpt-tiny"))
    assert list_mirrored_steps(address) == RunDirectory(run).checkpoints.list_steps() == [6, 5]


def test_resume_takes_mirror_that_is_ahead_of_directory(make_kwargs, run, tmp_path):
    api.pretrain(**make_kwargs(stop_at=2))
    shutil.copytree(run, tmp_path / "old")
    expected_result = api.pretrain(**make_kwargs())
    shutil.rmtree(run)
    (tmp_path / "old").rename(run)
    assert api.pretrain(**make_kwargs()) == expected_result


@pytest.mark.parametrize("option", ["fork", "init"])
def test_run_resumes_from_mirror_without_its_parent(make_kwargs, prepared, run, tmp_path, option):
    parent = tmp_path / "parent"
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], parent, stop_at=2))
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", prepared["bpe"], tmp_path / "expected", **{option: parent}))
    kwargs = make_kwargs(**{option: parent}) | ({"data": ()} if option == "fork" else {})
    api.pretrain(**kwargs, stop_at=4)
    shutil.rmtree(parent)
    shutil.rmtree(run)
    api.pretrain(**kwargs)
    assert_identical_runs(run, tmp_path / "expected")


def test_download_of_mirror_is_a_run(make_kwargs, store, address, run, tmp_path):
    api.pretrain(**make_kwargs())
    store.files.get(address, str(tmp_path / "copy"), recursive=True)
    exports = [tmp_path / "export", tmp_path / "export-of-copy"]
    for source, export in zip((run, tmp_path / "copy"), exports, strict=True):
        api.export(f"{source}@5", out=export)
    assert len({(export / "model.safetensors").read_bytes() for export in exports}) == 1


def test_retention_keeps_milestones_best_checkpoint_and_foreign_files(make_kwargs, store, address, run):
    overrides = ("checkpoint.keep=1", "checkpoint.keep_every=2", "checkpoint.keep_best=val_loss", "train.val_every=3")
    api.pretrain(**make_kwargs(*overrides, stop_at=1))
    foreign_paths = {"notes.txt", "checkpoints/step-00000001/notes.txt", "checkpoints/step-1/checkpoint.json"}
    for path in foreign_paths:
        store.files.pipe(f"{address}/{path}", b"mine")
    api.pretrain(**make_kwargs(*overrides, "train.val_every=100", stop_at=3))
    assert list_mirrored_steps(address) == [3, 2]
    shutil.rmtree(run)
    api.pretrain(**make_kwargs(*overrides))
    best_step = RunDirectory(run).checkpoints.resolve_step("best")
    assert set(list_mirrored_steps(address)) == {2, 4, 6, best_step}
    assert RunDirectory(run).checkpoints.list_steps() == sorted({4, 6, best_step}, reverse=True)
    paths = set(store.list_paths(address))
    assert foreign_paths <= paths
    assert not {path for path in paths - foreign_paths if "step-00000001" in path or "step-00000005" in path}


def test_training_continues_while_upload_is_blocked(make_kwargs, store, address, run):
    api.pretrain(**make_kwargs("checkpoint.mirror=null", stop_at=1))
    local_steps = []

    def block_first_upload(request):
        if is_tensor_transfer(request, "PUT") and not local_steps:
            wait_until(lambda: RunDirectory(run).checkpoints.get_latest_step() == 6)
            local_steps.extend(RunDirectory(run).checkpoints.list_steps())

    store.choose_fault = block_first_upload
    api.pretrain(**make_kwargs("checkpoint.keep=1"))
    assert local_steps[0] == 6
    assert list_mirrored_steps(address) == RunDirectory(run).checkpoints.list_steps()
    uploaded_paths = {request.path for request in store.requests if is_tensor_transfer(request, "PUT")}
    assert len(uploaded_paths) <= 3  # The blocked step and the last are uploaded, and 5 if it is not yet deleted.


def test_outage_does_not_stop_training_and_same_command_completes_mirror(make_kwargs, store, address, run, trained):
    store.choose_fault = lambda request: 500 if is_tensor_transfer(request, "PUT") else None
    with pytest.raises(RunError, match=r"the run is saved, but its mirror is not up to date.*HTTP 500"):
        api.pretrain(**make_kwargs())
    assert_identical_runs(run, trained("gpt-tiny"))
    assert list_mirrored_steps(address) == []
    store.reset()
    api.pretrain(**make_kwargs())
    assert list_mirrored_steps(address) == [6, 5]


@pytest.mark.parametrize("fault", [500, "corrupt"])
def test_restore_does_not_take_transient_fault_for_damage(make_kwargs, store, run, fault):
    expected_result = api.pretrain(**make_kwargs())
    shutil.rmtree(run)
    faults = itertools.cycle([fault, None])
    store.choose_fault = lambda request: next(faults) if is_tensor_transfer(request, "GET") else None
    assert api.pretrain(**make_kwargs()) == expected_result


def test_interrupted_restore_continues(make_kwargs, store, address, run):
    expected_result = api.pretrain(**make_kwargs())
    shutil.rmtree(run)
    store.choose_fault = lambda request: 500 if is_tensor_transfer(request, "GET") else None
    with pytest.raises(RunError, match="HTTP 500"):
        api.pretrain(**make_kwargs())
    assert list_mirrored_steps(address) == [6, 5]
    store.reset()
    assert api.pretrain(**make_kwargs()) == expected_result


def test_restore_skips_damaged_checkpoint_and_never_restarts(make_kwargs, store, address, run, trained):
    def damage_checkpoint(step):
        store.files.pipe(f"{address}/checkpoints/step-{step:08}/rank-00000.safetensors", b"damaged")

    api.pretrain(**make_kwargs(stop_at=4))
    damage_checkpoint(4)
    shutil.rmtree(run)
    api.pretrain(**make_kwargs())
    assert_identical_runs(run, trained("gpt-tiny"))
    shutil.rmtree(run)
    damage_checkpoint(5)
    damage_checkpoint(6)
    for _ in range(2):
        with pytest.raises(UserError, match=f"every checkpoint in {address} is damaged"):
            api.pretrain(**make_kwargs())


def test_pretrain_rejects_mirror_of_another_run(make_kwargs, store, address, run, tmp_path):
    api.pretrain(**make_kwargs(stop_at=1))
    paths = store.list_paths(address)
    other_run = tmp_path / "other"
    with pytest.raises(UserError, match=rf"from '{address}': optimizer\.lr changed.*different checkpoint\.mirror"):
        api.pretrain(**make_kwargs("optimizer.lr=0.5", out=other_run))
    assert not other_run.exists()
    api.pretrain(**make_kwargs("optimizer.lr=0.5", "checkpoint.mirror=null", out=other_run, stop_at=1))
    with pytest.raises(UserError, match="holds another run"):
        api.pretrain(**make_kwargs("optimizer.lr=0.5", out=other_run))
    with pytest.raises(UserError, match="is not empty and holds no run"):
        api.pretrain(**make_kwargs(f"checkpoint.mirror={address}/tokenizer"))
    assert store.list_paths(address) == paths


def test_file_address_is_a_mirror(prepared, trained, run, tmp_path):
    kwargs = make_pretrain_kwargs("gpt-tiny", prepared["bpe"], run, f"checkpoint.mirror=file://{tmp_path}/mirror")
    api.pretrain(**kwargs, stop_at=3)
    shutil.rmtree(run)
    api.pretrain(**kwargs)
    assert_identical_runs(run, trained("gpt-tiny"))
    assert RunDirectory(tmp_path / "mirror").checkpoints.list_steps() == [6, 3]


def test_submit_accepts_addresses_without_contacting_store(store, address, run):
    command = ["pretrain", "gpt-tiny", "--data", f"{address}/data=2", "--out", str(run)]
    result = api.submit(*command, dry_run=True, set=[f"checkpoint.mirror={address}/run"])
    assert f"{address}/data=2" in result["text"] and f"checkpoint.mirror={address}/run" in result["text"]
    assert not any(value in result["text"] for name, value in store.environment.items() if "KEY" in name)
    assert not store.requests
    with pytest.raises(UserError, match="--out must be a local path"):
        api.submit(*command[:-1], address, dry_run=True)


@pytest.mark.slow
def test_kill_during_upload_leaves_no_complete_checkpoint(make_kwargs, store, address, run, trained, tmp_path):
    kwargs = make_kwargs("checkpoint.every=100")
    api.pretrain(**kwargs, stop_at=2)
    is_uploading = threading.Event()
    is_killed = threading.Event()

    def block_second_file(request):
        if request.method == "PUT" and request.path.endswith("rank-00001.safetensors"):
            is_uploading.set()
            is_killed.wait()
            return "disconnect"

    store.choose_fault = block_second_file
    command = [sys.executable, "-m", "lexkiln", *map(str, make_pretrain_argv(kwargs)), "--ranks=2", "--stop-at=4"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: is_uploading.is_set() or process.poll() is not None)
        for descendant in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
    is_killed.set()
    store.reset()
    assert "checkpoints/step-00000004/rank-00000.safetensors" in store.list_paths(address)
    assert list_mirrored_steps(address) == [2]

    # Two nodes upload the checkpoint of the two ranks to another mirror.
    other_address = f"{address}-other"
    with upload_from_two_nodes(RunMirror(other_address), RunDirectory(run)) as coordinator:
        assert coordinator.finish(is_newest_only=False) is None
    assert list_mirrored_steps(other_address) == [4, 2]
    api.pretrain(**make_kwargs(f"checkpoint.mirror={other_address}", out=tmp_path / "from-step-4"))
    assert_same_training(tmp_path / "from-step-4", trained("gpt-tiny"))

    shutil.rmtree(run)
    api.pretrain(**kwargs)
    assert_identical_runs(run, trained("gpt-tiny"))
    assert not [path for path in store.list_paths(address) if "step-00000004" in path]


@contextlib.contextmanager
def upload_from_two_nodes(mirror, run):
    """Start the uploaders of two nodes as threads of this process, and yield the first one."""
    shutil.rmtree(run.directory / ".mirror")
    (run.directory / ".mirror").mkdir()
    uploaders = [MirrorUploader(mirror, run, keep=1, node_index=index, node_count=2) for index in range(2)]
    for uploader in uploaders:
        uploader.start()
    try:
        yield uploaders[0]
    finally:
        for uploader in uploaders:
            uploader.stop()
