"""On a GPU, worker processes augment the images, and the run matches one that augments them in a CPU's thread."""

import pytest

from lexkiln import api
from support.gpu import pretrain_without_host_sync
from support.images import make_smooth_image
from support.runs import make_pretrain_kwargs, read_metric_column

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize(("recipe", "mixup"), [("vit-tiny", 0.5), ("mae-tiny", 0)])
def test_augmented_jpeg_training_matches_cpu(recipe, mixup, run_on_gpu, tmp_path):
    for index in range(60):
        directory = tmp_path / "images" / f"class-{index % 3}"
        directory.mkdir(parents=True, exist_ok=True)
        make_smooth_image(index, (32, 32)).save(directory / f"{index}.png")
    data = tmp_path / "data"
    api.prepare(tmp_path / "images", out=data, set=["jpeg_quality=90", "val_fraction=0.2"])
    overrides = [
        *("objective.randaugment_ops=2", f"objective.mixup={mixup}", "train.precision=fp32", "train.compile=false"),
        *("model.hidden=64", "model.mlp=96"),  # The GPU kernels require aligned sizes.
        *("train.steps=4", "train.global_batch=100", "train.micro_batch=50", "optimizer.kind=adamw"),
    ]
    api.pretrain(**make_pretrain_kwargs(recipe, data, tmp_path / "cpu", *overrides))
    gpu_job = make_pretrain_kwargs(recipe, data, tmp_path / "gpu", *overrides, "train.device=cuda")
    run_on_gpu(pretrain_without_host_sync, **gpu_job)
    expected = read_metric_column(tmp_path / "cpu", "loss")
    assert read_metric_column(tmp_path / "gpu", "loss") == pytest.approx(expected, rel=2e-3)
