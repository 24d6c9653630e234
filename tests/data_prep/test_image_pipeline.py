"""`prepare` for images: decoding, directory layouts, splits and input formats."""

import gzip
import struct

import datasets
import numpy as np
import pytest
from PIL import ExifTags, Image

from lexkiln import api
from lexkiln.data.images import codec
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data_prep import work_units
from lexkiln.errors import UserError
from support.images import make_noise_image, read_prepared_images


def write_images(directory, names):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_noise_image(seed).save(directory / name, "PNG")


def write_idx(path, array):
    path.write_bytes(
        gzip.compress(struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes())
    )


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (4, 4), 77), ".jpg", 77),
        (Image.new("1", (4, 4), 1), ".png", 255),
        (Image.new("I;16", (4, 4), 0x4000), ".png", 64),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), ".jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), ".png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 128)), ".png", (127, 127, 255)),
        (Image.new("LA", (4, 4), (0, 0)), ".png", 255),
        (Image.new("RGB", (4, 4), (0, 255, 0)).convert("P"), ".gif", (0, 255, 0)),
    ],
)
def test_decode_image_converts_every_mode(image, suffix, expected, tmp_path):
    image.save(tmp_path / f"a{suffix}")
    assert codec.decode_image(tmp_path / f"a{suffix}").getpixel((1, 1)) == pytest.approx(expected, abs=1)


def test_decode_image_applies_exif_orientation(tmp_path):
    upright = make_noise_image(0).resize((6, 10))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # A viewer rotates the image clockwise.
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert codec.decode_image(tmp_path / "a.png").tobytes() == upright.tobytes()


@pytest.mark.slow
def test_prepare_images_on_ray_matches_local(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(work_units, "WORK_UNIT_BYTES", 10_000)
    for executor in ("local", "ray"):
        result = api.prepare(image_directory, out=tmp_path / executor, set=[f"executor={executor}"])
    assert (result["documents_in"], result["documents_out"]) == (90, 90)
    assert PreparedDataset(tmp_path / "local").manifest == PreparedDataset(tmp_path / "ray").manifest
    expected = {Image.open(path).tobytes(): path.parent.name for path in image_directory.glob("*/*")}
    assert {image: label for image, (_, label) in read_prepared_images(tmp_path / "ray").items()} == expected


def test_prepare_keeps_predefined_splits_with_one_class_map(tmp_path):
    write_images(tmp_path / "in", ["Train/cat/a.PNG", "Train/猫/deep/b.JPEG", "val/猫/c.png", "test/cat/d.png"])
    make_noise_image(2).save(tmp_path / "in/Train/猫/copy-of-c.png")
    (tmp_path / "in/Train/Thumbs.db").write_text("not an image")
    assert api.prepare(tmp_path / "in", out=tmp_path / "out")["dropped"] == {"copy_of_validation": 1}
    expected = [("train", "cat"), ("train", "猫"), ("validation", "猫")]
    assert read_prepared_images(tmp_path / "out") == {
        make_noise_image(seed).tobytes(): row for seed, row in enumerate(expected)
    }


TRAIN_AND_VALIDATION = "train:cat train:dog validation:cat validation:dog"


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("train/cat train/dog eval/cat eval/dog", TRAIN_AND_VALIDATION),
        ("Train/cat Train/dog Validation/Cat Validation/DOG", TRAIN_AND_VALIDATION),
        ("training/cat training/dog testing/cat testing/dog", TRAIN_AND_VALIDATION),
        ("TrainingSet/cat TrainingSet/dog testset/cat testset/dog", TRAIN_AND_VALIDATION),
        ("train/cat train/dog val_sorted/cat val_sorted/dog", TRAIN_AND_VALIDATION),
        ("train/cat train/dog val/cat val/dog unlabeled", f"{TRAIN_AND_VALIDATION} -"),
        ("train/cat train/dog val/cat val/dog . figures", f"{TRAIN_AND_VALIDATION} - -"),
        ("train/images/cat train/images/dog val/images/cat val/images/dog", TRAIN_AND_VALIDATION),
        ("a_train/a_train/cat a_train/a_train/dog a_test/a_test/cat a_test/a_test/dog", TRAIN_AND_VALIDATION),
        ("pets/train/cat pets/train/dog pets/val/cat pets/val/dog samples", f"{TRAIN_AND_VALIDATION} -"),
        ("cat/train dog/train cat/val dog/val fox", f"{TRAIN_AND_VALIDATION} train:fox"),
        ("train/cat/images train/dog/images val/dog/images", "train:cat train:dog validation:dog"),
        ("train/train train/test test/train test/test", "train:train train:test validation:train validation:test"),
        ("cat dog val/cat val/dog", TRAIN_AND_VALIDATION),
        ("cat/train cat/val dog", "train:cat validation:cat train:dog"),
        ("train/A train/a val/a val/A", "train:A train:a validation:a validation:A"),
        ("train2017 val2017 unlabeled2017", "train: validation: -"),
        ("train/images valid/images", "train: validation:"),
    ],
)
def test_prepare_infers_splits_and_classes_from_directories(directories, expected, tmp_path):
    """`expected` has SPLIT:CLASS for the image in each directory, or a dash if that image is left out."""
    write_images(tmp_path / "in", [f"{directory}/a.png" for directory in directories.split()])
    api.prepare(tmp_path / "in", out=tmp_path / "out")
    actual = {
        image: f"{split}:{label or ''}" for image, (split, label) in read_prepared_images(tmp_path / "out").items()
    }
    assert actual == {make_noise_image(seed).tobytes(): row for seed, row in enumerate(expected.split()) if row != "-"}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("bus test train", "bus test train"),
        ("bullet_train test_tube", "bullet_train test_tube"),
        ("extra train", "extra train"),
        ("bus/day bus/night car/day train/day train/night", "bus car train"),
        ("cat cat/test dog", "cat dog"),
        ("train/cat train/dog test", "cat dog"),
        ("train/cat train/dog test/images", "cat dog"),
        ("train/cat train/dog unlabeled", "cat dog"),
    ],
)
def test_prepare_finds_classes_without_usable_validation_directory(directories, expected, tmp_path):
    write_images(tmp_path / "in", [f"{directory}/a.png" for directory in directories.split()])
    api.prepare(tmp_path / "in", out=tmp_path / "out")
    assert {label for _, label in read_prepared_images(tmp_path / "out").values()} == set(expected.split())


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train/cat train/dog val", "validation images in .*val have no class"),
        ("train/cat/images train/dog/images val/images", "validation images in .*images have no class"),
        ("train/cat train/dog val/cat val/dogs", "its class 'dogs' has no training images"),
        ("train/cat train/dog other/cat other/dog", r"splits \(train\) or classes \(other\)"),
        (". train", "it has no class"),
        ("train val other", r"splits \(train, val\) or classes \(other\)"),
    ],
)
def test_prepare_rejects_ambiguous_image_layout(directories, message, tmp_path):
    write_images(tmp_path / "in", [f"{directory}/a.png" for directory in directories.split()])
    with pytest.raises(UserError, match=message):
        api.prepare(tmp_path / "in", out=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val/val_annotations.txt", "\ufeffv0.JPEG\tn2\t0\t0\t7\t7\r\n\r\nv1.JPEG\tn1\t0\t0\t7\t7\r\n"),
        ("LOC_val_solution.csv", "ImageId,PredictionString\nv0,n2 0 0 7 7 n2 1 1 3 3\nv1,n1 0 0 7 7\n"),
    ],
)
def test_prepare_reads_validation_classes_from_annotations(name, content, tmp_path):
    names = ["train/n1/images/a", "train/n2/images/a", "val/images/v0", "val/images/v1", "test/images/a"]
    write_images(tmp_path / "in", [f"{name}.JPEG" for name in names])
    (tmp_path / "in" / name).write_text(content, "utf-8")
    api.prepare(tmp_path / "in", out=tmp_path / "out")
    expected = [("train", "n1"), ("train", "n2"), ("validation", "n2"), ("validation", "n1")]
    assert read_prepared_images(tmp_path / "out") == {
        make_noise_image(seed).tobytes(): row for seed, row in enumerate(expected)
    }
    (tmp_path / "in" / name).write_text(content.replace("n2", "n1"), "utf-8")
    with pytest.raises(UserError, match="annotations"):
        api.prepare(tmp_path / "in", out=tmp_path / "out")


def test_prepare_holds_out_val_fraction_and_keeps_copies_together(tmp_path):
    (tmp_path / "in").mkdir()
    for seed in range(400):
        for suffix in (".png", ".bmp"):
            make_noise_image(seed, size=2).save(tmp_path / "in" / f"{seed}{suffix}")
    api.prepare(tmp_path / "in", out=tmp_path / "out", set=["val_fraction=0.2"])
    data = PreparedDataset(tmp_path / "out")
    train, validation = ([record.tobytes() for record in data.open_split(split)] for split in ("train", "validation"))
    assert len(validation) / 800 == pytest.approx(0.2, abs=0.05)
    assert set(train).isdisjoint(validation)


def test_prepare_repairs_corrupt_image_shard(image_directory, tmp_path):
    api.prepare(image_directory, out=tmp_path)
    path = tmp_path / "shards/train-00000.bin"
    content = path.read_bytes()
    path.write_bytes(bytes(len(content)))
    with pytest.raises(UserError, match=r"train-00000\.bin is damaged"):
        api.inspect(tmp_path)
    api.prepare(image_directory, out=tmp_path)
    assert path.read_bytes() == content


def test_prepare_names_symlinked_class_after_link(tmp_path):
    write_images(tmp_path, ["in/cat/a.png", "elsewhere/n0123/b.png"])
    (tmp_path / "in/dog").symlink_to(tmp_path / "elsewhere/n0123")
    api.prepare(tmp_path / "in", out=tmp_path / "out")
    assert api.inspect(tmp_path / "out")["labels"] == ["cat", "dog"]


def test_prepare_applies_bad_records_to_corrupt_image(tmp_path):
    write_images(tmp_path / "in", ["a/1.png", "a/2.png", "b/3.png"])
    (tmp_path / "in/a/2.png").write_bytes((tmp_path / "in/a/2.png").read_bytes()[:100])
    with pytest.raises(UserError, match=r"a/2\.png cannot be used"):
        api.prepare(tmp_path / "in", out=tmp_path / "out")
    assert api.prepare(tmp_path / "in", out=tmp_path / "out", set=["bad_records=skip"])["dropped"] == {"bad_record": 1}


@pytest.mark.slow
def test_prepare_downscales_unlabeled_images(tmp_path):
    for seed in range(2):
        make_noise_image(seed).resize((600, 400)).save(tmp_path / f"{seed}.jpg")
    api.prepare(tmp_path / "*.jpg", out=tmp_path / "out", set=["max_side=40"])
    assert api.inspect(tmp_path / "out")["documents"][0] == {"split": "train", "label": None, "width": 60, "height": 40}
    with pytest.raises(UserError, match="fewer than two classes"):
        api.pretrain("vit-tiny", data=tmp_path / "out", out=tmp_path / "run")


def test_prepare_reads_idx_files(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 4, 6), dtype=np.uint8)
    labels = np.array([2, 10, 0, 0, 10], np.uint8)
    for split, rows in (("train", slice(3)), ("t10k", slice(3, 5))):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", images[rows])
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels[rows])
    api.prepare(tmp_path / "*images*", out=tmp_path / "out")
    assert api.inspect(tmp_path / "out")["labels"] == ["0", "2", "10"]
    assert read_prepared_images(tmp_path / "out") == {
        images[row].tobytes(): ("train" if row < 3 else "validation", str(labels[row])) for row in range(5)
    }
    write_idx(tmp_path / "t10k-labels-idx1-ubyte.gz", labels)
    with pytest.raises(UserError, match=r"has 2 images, but .* 5 labels"):
        api.prepare(tmp_path / "*images*", out=tmp_path / "other")


@pytest.mark.parametrize("form", ["parquet", "saved", "loaded"])
@pytest.mark.slow
def test_prepare_reads_datasets_library_formats(form, tmp_path, monkeypatch):
    features = datasets.Features({"img": datasets.Image(), "Label": datasets.ClassLabel(names=["zebra", "ant"])})
    splits = datasets.DatasetDict(
        {
            split: datasets.Dataset.from_dict(
                {"img": list(map(make_noise_image, seeds)), "Label": [seed % 2 for seed in seeds]}, features
            )
            for split, seeds in (("train", [0, 1]), ("test", [2]))
        }
    )
    if form == "saved":
        splits.save_to_disk(tmp_path / "in")
    else:
        for name, split in splits.items():
            split.to_parquet(tmp_path / f"in/{name}-00000-of-00001.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    prefix = "datasets:" if form == "loaded" else ""
    api.prepare(f"{prefix}{tmp_path / 'in'}", out=tmp_path / "out")
    assert api.inspect(tmp_path / "out")["labels"] == ["zebra", "ant"]
    expected = [("train", "zebra"), ("train", "ant"), ("validation", "zebra")]
    assert read_prepared_images(tmp_path / "out") == {
        make_noise_image(seed).tobytes(): row for seed, row in enumerate(expected)
    }


@pytest.mark.slow
def test_prepare_reads_fashion_mnist(shared, tmp_path):
    api.prepare(shared / "fashion-mnist", out=tmp_path)
    summary = api.inspect(tmp_path)
    assert summary["splits"] == {"train": {"documents": 10_000}, "validation": {"documents": 2_000}}
    assert (summary["channels"], summary["typical_side"], summary["documents"][0]["label"]) == (1, 28, "9")
