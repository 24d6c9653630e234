"""`prepare` with `jpeg_quality`."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from lexkiln import api
from lexkiln.data.images import codec
from lexkiln.data.prepared.checksums import CorruptShardError
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.errors import UserError
from support.images import make_noise_image, make_smooth_image


@pytest.fixture
def prepare(tmp_path):
    """A function that prepares 20 images into the directory `name`, and returns the dataset."""
    for seed in range(20):
        (tmp_path / f"images/{seed % 2}").mkdir(parents=True, exist_ok=True)
        make_smooth_image(seed).save(tmp_path / f"images/{seed % 2}/{seed}.png")

    def prepare_dataset(name, *overrides):
        api.prepare(tmp_path / "images", out=tmp_path / name, set=["val_fraction=0.2", *overrides])
        return PreparedDataset(tmp_path / name)

    return prepare_dataset


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_compressed_record_is_standard_jpeg(mode):
    image = make_smooth_image(0, (61, 47)).convert(mode)
    record = codec.serialize_image(image, 7, jpeg_quality=90)
    decoded, label = codec.deserialize_image(record)
    expected = Image.open(io.BytesIO(record[codec.HEADER_BYTES :].tobytes()))
    assert (decoded.mode, decoded.size, decoded.tobytes(), label) == (mode, image.size, expected.tobytes(), 7)


def test_record_keeps_exact_pixels_if_jpeg_is_not_smaller():
    image = make_noise_image(0)
    assert codec.serialize_image(image, 0, jpeg_quality=90).tobytes() == codec.serialize_image(image, 0).tobytes()


def test_compression_changes_only_training_pixels(prepare):
    exact = prepare("exact")
    compressed = prepare("compressed", "jpeg_quality=90")
    assert compressed.manifest.splits["validation"] == exact.manifest.splits["validation"]
    assert compressed.fingerprint != exact.fingerprint
    for record, exact_record in zip(compressed.open_split("train"), exact.open_split("train"), strict=True):
        pixels, label = codec.deserialize_pixels(record)
        exact_pixels, exact_label = codec.deserialize_pixels(exact_record)
        assert len(record) < len(exact_record) / 5
        assert label == exact_label
        assert np.abs(pixels.astype(int) - exact_pixels).mean() < 4


def test_manifest_records_only_compressed_storage(prepare, tmp_path):
    prepare("exact")
    assert "jpeg_quality" not in json.loads((tmp_path / "exact/manifest.json").read_text())["images"]
    assert prepare("compressed", "jpeg_quality=80").manifest.images.jpeg_quality == 80
    manifests = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("exact", "compressed")]
    assert [manifest["version"] for manifest in manifests] == [1, 2]
    with pytest.raises(UserError, match="jpeg_quality changed from 80 to 90"):
        prepare("compressed", "jpeg_quality=90")


def test_corrupt_compressed_shard_is_detected_and_repaired(prepare):
    dataset = prepare("data", "jpeg_quality=90")
    (path,) = dataset.shard_directory.glob("train-*.bin")
    content = path.read_bytes()
    path.write_bytes(content[:700] + bytes([content[700] ^ 1]) + content[701:])
    with pytest.raises(CorruptShardError):
        dataset.open_split("train").read_record(0)
    prepare("data", "jpeg_quality=90")
    assert path.read_bytes() == content
