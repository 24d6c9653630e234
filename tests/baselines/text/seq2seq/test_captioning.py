"""`baseline caption`, end to end on images whose color determines their caption."""

import json
import shutil

import pytest
import transformers

from lexkiln import api
from support.toys import train_small_baseline, write_text_file

CAPTIONS_BY_COLOR = {"red": "赤い花だ。", "green": "緑の森が見える。", "blue": "青い海だ。"}


def write_random_cnn(directory):
    transformers.set_seed(0)
    cnn = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]))
    cnn.save_pretrained(directory)
    write_text_file(directory / "preprocessor_config.json", json.dumps({"image_mean": [0.3], "image_std": [0.2]}))
    return directory


def write_coco_captions(path, image_paths):
    images = [{"id": index, "file_name": image_path.name} for index, image_path in enumerate(image_paths)]
    annotations = [
        {"image_id": index, "caption": CAPTIONS_BY_COLOR[image_path.parent.name]}
        for index, image_path in enumerate(image_paths)
    ]
    return write_text_file(path, json.dumps({"images": images, "annotations": annotations}))


@pytest.mark.slow
def test_captioning_learns_from_image_features(image_directory, tmp_path):
    cnn_directory = write_random_cnn(tmp_path / "cnn")
    data = write_coco_captions(tmp_path / "captions.json", sorted(image_directory.glob("*/?.png")))
    overrides = [
        f"encoder={cnn_directory}",
        f"images={image_directory}",
        "train.global_batch=3",
        "model.attention=dot",
        "train.steps=80",
        "optimizer.lr=0.01",
    ]
    result = train_small_baseline("caption", data, tmp_path / "run", *overrides)
    assert result["metrics"]["chrf"] == result["train"]["metrics"]["chrf"] == 100
    shutil.rmtree(cnn_directory)  # The run has a copy of the CNN.
    (prediction,) = api.predict(tmp_path / "run", image_directory / "green" / "40.png")["predictions"]
    assert prediction["output"] == CAPTIONS_BY_COLOR["green"]
