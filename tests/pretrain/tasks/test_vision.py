"""The image objectives."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lexkiln import api
from lexkiln.training.run_directory import RunDirectory
from support.runs import make_pretrain_kwargs, read_checkpoint_tensors, read_metric_column


@pytest.fixture
def mixup_task(build_task, image_data):
    task, _ = build_task("vit-tiny", image_data, "objective.randaugment_ops=2", "objective.mixup=1")
    return task


def test_mixup_blends_pixels_and_labels_with_same_weights(mixup_task, build_task, image_data):
    unmixed_task, _ = build_task("vit-tiny", image_data, "objective.randaugment_ops=2")
    unmixed = unmixed_task.build_train_batch(np.arange(8)).inputs
    mixed = mixup_task.build_train_batch(np.arange(8)).inputs
    partners = torch.arange(8) ^ 1
    expected_labels = torch.stack([unmixed["labels"][:, 0], unmixed["labels"][partners, 0]], 1)
    assert mixed["labels"].tolist() == expected_labels.tolist()
    weights, partner_weights = mixed["mixup_weights"].T[:, :, None, None, None]
    expected_pixels = weights * unmixed["pixels"] + partner_weights * unmixed["pixels"][partners]
    assert (mixed["pixels"] - expected_pixels).abs().max() < 1.01


def test_mixup_is_independent_of_batch_boundaries(mixup_task):
    expected = mixup_task.build_train_batch(np.arange(8)).inputs["pixels"][3:5]
    assert torch.equal(mixup_task.build_train_batch(np.arange(3, 5)).inputs["pixels"], expected)


@pytest.mark.slow
def test_vit_learns_to_classify_colors(trained):
    run_directory = trained("vit-tiny", "train.steps=30", "optimizer.lr=0.003")
    assert RunDirectory(run_directory).metrics.summarize()["val_accuracy"] == 1


@pytest.fixture
def mae_run(trained):
    return trained("mae-tiny", "train.steps=100", "optimizer.lr=0.01")


@pytest.mark.slow
def test_mae_loss_decreases(mae_run):
    losses = read_metric_column(mae_run, "loss")
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.slow
def test_classifier_is_initialized_from_mae_encoder(mae_run, image_data, tmp_path):
    api.pretrain("vit-tiny", data=image_data, out=tmp_path, init=mae_run, set=["train.steps=1", "optimizer.lr=0"])
    mae_weights = read_checkpoint_tensors(mae_run)
    new_names = {
        name
        for name, weight in read_checkpoint_tensors(tmp_path).items()
        if name not in mae_weights or not torch.equal(mae_weights[name], weight)
    }
    assert new_names == {"classifier.weight", "classifier.bias"}


@pytest.mark.slow
def test_evaluate_images_infers_splits_and_classes(image_directory, tmp_path, subtests):
    """The classes are named like splits, or differ only in letter case."""
    for color, name in (("red", "train"), ("green", "Test"), ("blue", "test")):
        shutil.copytree(image_directory / color, tmp_path / "classes" / name)
    shutil.copytree(tmp_path / "classes", tmp_path / "splits/eval")
    for name in ("train", "Test", "test"):
        (tmp_path / "splits/train" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16)).save(tmp_path / "splits/train" / name / "black.png")
    api.prepare(tmp_path / "splits", out=tmp_path / "data")
    api.pretrain(**make_pretrain_kwargs("vit-tiny", tmp_path / "data", tmp_path / "run", "train.steps=1"))
    for directory in ("classes", "splits", "data"):
        with subtests.test(directory=directory):
            confusion = api.evaluate("images", model=tmp_path / "run", data=tmp_path / directory)["confusion"]
            assert {name: sum(row.values()) for name, row in confusion.items()} == {"train": 30, "Test": 30, "test": 30}


@pytest.mark.slow
def test_finetune_images_drops_and_counts_copies_of_scored_images(trained, image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path / "images/train")
    shutil.copytree(image_directory / "red", tmp_path / "images/val/red")
    Image.new("RGB", (16, 16), "red").save(tmp_path / "images/train/red/plain.png")
    overrides = ["train.epochs=1", "train.device=cpu"]
    result = api.finetune(
        "images", model=trained("mae-tiny"), data=tmp_path / "images", out=tmp_path / "run", set=overrides
    )
    assert result["dropped"] == {"in_scored_split": 30}
    assert api.inspect(tmp_path / "run/prepared")["splits"]["train"] == {"documents": 61}
