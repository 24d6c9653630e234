"""Worker processes give the same batches as the training process, and fail and exit cleanly."""

import gc
import shutil
import signal

import numpy as np
import psutil
import pytest
import torch

from lexkiln.data.prepared.checksums import CorruptShardError
from lexkiln.errors import RunError

pytestmark = pytest.mark.slow
WORKER_MODULE = "lexkiln.pretrain.tasks.image_workers"
AUGMENTATION_OVERRIDES = ("objective.randaugment_ops=2", "objective.mixup=1")


def find_workers():
    gc.collect()
    return [child for child in psutil.Process().children() if child.cmdline()[-1:] == [WORKER_MODULE]]


def test_workers_give_same_batches_and_exit_with_task(build_task, image_data):
    task, _ = build_task("vit-tiny", image_data, *AUGMENTATION_OVERRIDES)

    def build_batches(task):
        train_batches = [task.build_train_batch(indices) for indices in (np.arange(3, 110), np.array([9, 2]))]
        return [*train_batches, task.build_validation_batch(np.arange(5))]

    expected_batches = build_batches(task)
    task.set_worker_count(2)
    for batch, expected in zip(build_batches(task), expected_batches, strict=True):
        assert batch.counts == expected.counts
        for name in ("pixels", "labels", "mixup_weights"):
            assert torch.equal(batch.inputs[name], expected.inputs[name])
    assert len(find_workers()) == 2
    del task
    assert find_workers() == []


def test_worker_survives_stop_signals_and_its_death_is_reported(build_task, image_data):
    task, _ = build_task("vit-tiny", image_data)
    task.set_worker_count(1)
    expected = task.build_train_batch(np.arange(4)).inputs["pixels"]
    (worker,) = find_workers()
    worker.send_signal(signal.SIGINT)
    worker.send_signal(signal.SIGTERM)
    assert torch.equal(task.build_train_batch(np.arange(4)).inputs["pixels"], expected)
    worker.kill()
    with pytest.raises(RunError, match=f"pid {worker.pid} exited with code -9"):
        task.build_train_batch(np.arange(4))


def test_worker_reports_corrupt_shard_as_user_error(build_task, image_data, tmp_path, capfd):
    shutil.copytree(image_data, tmp_path / "data")
    (shard_path,) = (tmp_path / "data").glob("shards/train-*.bin")
    shard_path.write_bytes(shard_path.read_bytes()[::-1])
    task, _ = build_task("vit-tiny", tmp_path / "data")
    task.set_worker_count(1)
    with pytest.raises(CorruptShardError, match=shard_path.name):
        task.build_train_batch(np.arange(4))
    assert "Traceback" not in capfd.readouterr().err
