"""Reading of captions in the directory layout of the COCO dataset."""

import json
from collections import Counter

import pytest

from lexkiln.baselines.text.config import CaptioningConfig
from lexkiln.baselines.text.seq2seq.coco import read_coco_splits
from lexkiln.errors import UserError
from support.toys import write_text_file


@pytest.fixture
def coco_directory(tmp_path):
    """Two splits, each with one captioned and one uncaptioned image, and a file of other annotations."""
    write_text_file(tmp_path / "annotations" / "instances_train2017.json", "{}")
    for split in ("train", "val"):
        write_text_file(tmp_path / f"{split}2017" / f"{split}.jpg", "")
        images = [{"id": 1, "file_name": f"{split}.jpg"}, {"id": 2, "file_name": "uncaptioned.jpg"}]
        content = {"images": images, "annotations": [{"image_id": "1", "caption": " A cat. "}]}
        write_text_file(tmp_path / "annotations" / f"captions_{split}2017.json", "\ufeff" + json.dumps(content))
    return tmp_path


def test_read_coco_splits_reads_standard_layout(coco_directory):
    drop_counts = Counter()
    splits = read_coco_splits(coco_directory, CaptioningConfig(), coco_directory / "run", drop_counts)
    assert splits["dev"] == [(coco_directory / "val2017" / "val.jpg", ["A cat."])]
    assert drop_counts == {"no_caption": 2}


def test_read_coco_splits_rejects_train_file_as_dev_file(coco_directory):
    config = CaptioningConfig(dev_file="annotations/captions_train2017.json")
    with pytest.raises(UserError, match="train split is empty"):
        read_coco_splits(coco_directory, config, coco_directory / "run", Counter())


def test_read_coco_splits_names_missing_image(coco_directory):
    (coco_directory / "val2017" / "val.jpg").unlink()
    with pytest.raises(UserError, match=r"names 'val\.jpg'"):
        read_coco_splits(coco_directory, CaptioningConfig(), coco_directory / "run", Counter())
