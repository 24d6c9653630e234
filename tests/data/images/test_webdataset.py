"""`prepare` for WebDataset shards."""

import gzip
import io
import tarfile

import pytest

from lexkiln import api
from lexkiln.data.images.webdataset import iter_shard_names
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.errors import UserError
from support.images import make_noise_image, read_prepared_images


def encode_image(seed):
    buffer = io.BytesIO()
    make_noise_image(seed).save(buffer, "PNG")
    return buffer.getvalue()


def write_shard(path, members):
    """Write `members`, pairs of a name and its content, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix.lower() in (".gz", ".tgz") else "w") as archive:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def make_members(seeds, extension="cls", template="{}"):
    """Return samples whose class is their seed modulo 2."""
    return [
        member
        for seed in seeds
        for member in ((f"{seed}.png", encode_image(seed)), (f"{seed}.{extension}", template.format(seed % 2)))
    ]


@pytest.fixture
def prepare_labels(tmp_path):
    """A function that prepares an input, and returns the classes of the images with the seeds 0 to 3."""

    def prepare(source, *overrides):
        api.prepare(source, out=tmp_path / "data", set=list(overrides))
        images = read_prepared_images(tmp_path / "data")
        assert len(images) == 4
        return [images[make_noise_image(seed).tobytes()][1] for seed in range(4)]

    return prepare


@pytest.mark.parametrize(
    ("extension", "template", "overrides", "expected"),
    [
        ("cls", "{}", [], ["0", "1"]),
        ("CLS", "\ufeff00{}\r\n", [], ["0", "1"]),
        ("cls", "猫{}", [], ["猫0", "猫1"]),
        ("cls", "-1", [], [None, None]),
        ("cls", "{}", ["label_key=unlabeled"], [None, None]),
        ("json", '\ufeff{{"Label": {}.0, "width": 8}}', [], ["0", "1"]),
        ("json", "{}", [], ["0", "1"]),
        ("json", '{{"label": 5, "species": "bird {}"}}', ["label_key=species"], ["bird 0", "bird 1"]),
        ("json", '{{"width": 8}}', [], [None, None]),
        ("txt", "{}\n", [], ["0", "1"]),
        ("txt", "bird {}\n", ["label_key=.TXT"], ["bird 0", "bird 1"]),
        ("txt", "a photo of {} birds", ["label_key=unlabeled"], [None, None]),
        ("cls.pyd", "not a valid pickle", [], [None, None]),
    ],
)
def test_prepare_reads_labels(extension, template, overrides, expected, prepare_labels, tmp_path):
    shard = write_shard(tmp_path / "a.tar", make_members(range(4), extension, template))
    assert prepare_labels(shard, *overrides) == expected * 2


@pytest.mark.parametrize("name", ["a.TAR", "a.tar.gz", "a.tgz"])
def test_prepare_groups_members_in_any_order_and_skips_metadata(name, prepare_labels, tmp_path):
    members = sorted(make_members(range(4)), key=lambda member: member[0][::-1])
    members = [(f"./v1.0/{name.upper()}", content) for name, content in members]
    members += [("v1.0/._0.png", "fork"), ("__MACOSX/0.png", ""), ("README.txt", "text"), ("v1.0/0.mask.png", "")]
    assert prepare_labels(write_shard(tmp_path / name, members)) == ["0", "1"] * 2


@pytest.mark.parametrize("pattern", ["", "*.tar", "set-*-{08..10}.tar"])
def test_prepare_finds_shards_and_their_splits(pattern, tmp_path):
    for seeds, name in ((range(2), "train-08"), (range(2, 4), "train-09"), (range(3, 5), "validation-10")):
        write_shard(tmp_path / "shards" / f"set-{name}.tar", make_members(seeds))
    result = api.prepare(tmp_path / "shards" / pattern, out=tmp_path / "data")
    assert result["dropped"] == {"copy_of_validation": 1}
    assert read_prepared_images(tmp_path / "data") == {
        make_noise_image(seed).tobytes(): ("train" if seed < 3 else "validation", str(seed % 2)) for seed in range(5)
    }


def test_prepare_sorts_numeric_classes_by_value(tmp_path):
    members = [("a.png", encode_image(0)), ("a.cls", "10"), ("b.png", encode_image(1)), ("b.cls", "9")]
    api.prepare(write_shard(tmp_path / "a.tar", members), out=tmp_path / "data")
    assert PreparedDataset(tmp_path / "data").manifest.images.labels == ["9", "10"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a{08..10}", ["a08", "a09", "a10"]),
        ("{10..9}", ["10", "9"]),
        ("{train,val}-{9..010}", ["train-009", "train-010", "val-009", "val-010"]),
        ("{0..1}/{1..2}", ["0/1", "0/2", "1/1", "1/2"]),
    ],
)
def test_shard_range_expands_as_in_bash(name, expected):
    assert list(iter_shard_names(name)) == expected


def test_prepare_rejects_missing_shard_of_range(tmp_path):
    write_shard(tmp_path / "train-000000000.tar", make_members(range(4)))
    with pytest.raises(UserError, match=r"no such file or directory: .*train-000000001\.tar"):
        api.prepare(tmp_path / "train-{000000000..999999999}.tar", out=tmp_path / "data")


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[:4096], id="cut between samples"),
        pytest.param(lambda content: content[:4200], id="cut in a header"),
        pytest.param(lambda content: content[:4700], id="cut in an image"),
        pytest.param(lambda content: content[:4096] + b"x" + content[4097:], id="invalid header"),
        pytest.param(lambda content: content[:4096] + bytes(512) + content[4608:], id="zeroed header"),
    ],
)
def test_prepare_rejects_damaged_shard(damage, suffix, tmp_path):
    content = damage(write_shard(tmp_path / "intact.tar", make_members(range(4))).read_bytes())
    (tmp_path / f"a{suffix}").write_bytes(gzip.compress(content) if suffix == ".tar.gz" else content)
    with pytest.raises(UserError, match=f"a{suffix} is corrupt or truncated"):
        api.prepare(tmp_path / f"a{suffix}", out=tmp_path / "data", set=["bad_records=skip"])


@pytest.mark.parametrize(
    ("members", "overrides", "message"),
    [
        ([("0.cls", "1")], [], "two members named 0.cls"),
        ([("0.jpg", "")], [], r"sample 0 has several images \(jpg, png\); set image_key"),
        ([], ["image_key=jpg"], "sample 0 has no image_key=jpg"),
        ([], ["label_key=species"], "has no label_key=species"),
        ([("x.png", ""), ("x.txt", "a red bird")], [], r"x\.txt \('a red bird'\) may be a class or a caption"),
        ([("x.png", ""), ("x.json", "{")], [], "sample x has an invalid label"),
        ([("x.png", ""), ("x.json", '{"labels": [1, 2]}')], [], "expected one class, got a list"),
        ([("x.png", encode_image(9))], [], r"member x\.png cannot be used: it has no class"),
        ([("x.cls", "1")], [], r"sample x \(which has no image\) cannot be used"),
    ],
)
def test_prepare_rejects_invalid_sample(members, overrides, message, tmp_path):
    shard = write_shard(tmp_path / "a.tar", make_members(range(4)) + members)
    with pytest.raises(UserError, match=message):
        api.prepare(shard, out=tmp_path / "data", set=overrides)


def test_prepare_counts_skipped_samples(tmp_path):
    members = [*make_members(range(4)), ("x.png", "not an image"), ("x.cls", "1"), ("y.cls", "0")]
    result = api.prepare(write_shard(tmp_path / "a.tar", members), out=tmp_path / "data", set=["bad_records=skip"])
    assert (result["documents_in"], result["dropped"]) == (6, {"bad_record": 2})


def test_prepare_selects_image_by_extension(prepare_labels, tmp_path):
    members = make_members(range(4)) + [(f"{seed}.jpg", "not an image") for seed in range(4)]
    assert prepare_labels(write_shard(tmp_path / "a.tar", members), "image_key=PNG") == ["0", "1"] * 2


def test_prepare_ignores_archive_beside_extracted_images(prepare_labels, tmp_path):
    write_shard(tmp_path / "images/download.tar", make_members(range(4, 8)))
    for seed in range(4):
        (tmp_path / f"images/{seed}.png").write_bytes(encode_image(seed))
    assert prepare_labels(tmp_path / "images") == [None] * 4


def test_prepare_rejects_shards_beside_one_illustration(tmp_path):
    write_shard(tmp_path / "images/train-0.tar", make_members(range(40)))
    (tmp_path / "images/preview.png").write_bytes(encode_image(0))
    with pytest.raises(UserError, match=r"both tar files.*preview\.png"):
        api.prepare(tmp_path / "images", out=tmp_path / "data")
