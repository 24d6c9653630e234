"""Each training document is traced back to its input file, and is compared with what that file has at the position."""

import json
import re
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from lexkiln import api
from lexkiln.data.images.codec import deserialize_image
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.prepared.megatron import write_megatron_dataset
from lexkiln.data_prep.source_locations import SourceLocator
from lexkiln.errors import UserError
from support.corpora import generate_prose
from support.runs import write_text_jsonl


def list_records_with_sources(directory):
    dataset = PreparedDataset(directory)
    locator = SourceLocator(dataset)
    records = dataset.open_split("train")
    return [(record, locator.describe_document(index)["source"]) for index, record in enumerate(records)]


def parse_source(source):
    path, unit, number = re.fullmatch(r"(.+), (\w+) (\d+)", source).groups()
    return path, unit, int(number)


@pytest.mark.parametrize("overrides", [[], ["dedup.exact=true"]])
def test_source_names_line_or_row_of_each_document(prepare, small_units, tmp_path, overrides):
    inputs = tmp_path / "inputs"
    inputs.mkdir()
    texts = ["" if index % 17 == 0 else generate_prose(index % 250, 60) for index in range(300)]
    write_text_jsonl(inputs / "a.jsonl", texts[:200])
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[200:]}), inputs / "b.parquet", row_group_size=10)
    prepare(inputs, "val_fraction=0.2", *overrides)
    dataset = PreparedDataset(tmp_path / "out")
    assert len(dataset.manifest.splits["train"]) > 2
    offsets = {(str(inputs / "a.jsonl"), "line"): 0, (str(inputs / "b.parquet"), "row"): 200}
    records = list_records_with_sources(tmp_path / "out")
    assert len({source for _, source in records}) == len(records)
    for record, source in records:
        path, unit, number = parse_source(source)
        assert texts[offsets[path, unit] + number - 1].startswith(dataset.tokenizer.decode(record[:-1].tolist()))


def test_source_of_document_that_is_cut_between_splits(prepare, tmp_path):
    prepare(["", generate_prose(0, 2000)])
    assert [source for _, source in list_records_with_sources(tmp_path / "out")] == [f"{tmp_path}/in.jsonl, line 2"]


def test_source_names_megatron_document(prepare, prepared, small_units, tmp_path):
    documents = PreparedDataset(prepared["bpe"]).open_split("train")
    write_megatron_dataset(documents, "<u2", tmp_path / "corpus")
    prepare(tmp_path / "corpus.bin")
    for record, source in list_records_with_sources(tmp_path / "out"):
        path, unit, number = parse_source(source)
        assert (path, unit) == (str(tmp_path / "corpus.bin"), "document")
        np.testing.assert_array_equal(record[:-1], documents.read_record(number - 1)[: len(record) - 1])


def test_source_names_image_file(image_data):
    for record, source in list_records_with_sources(image_data):
        with Image.open(source) as expected_image:
            assert deserialize_image(record)[0].tobytes() == expected_image.tobytes()


def test_inspect_step_names_source_line(trained, corpus):
    lines = corpus.read_text().split("\n")
    for document in api.inspect(trained("gpt-tiny"), step=3)["documents"]:
        path, _, number = parse_source(document["source"])
        assert path == str(corpus)
        assert document["text"].strip("\N{REPLACEMENT CHARACTER}") in json.loads(lines[number - 1])["text"]


def test_damaged_source_file_is_rejected_and_absent_one_leaves_input_name(prepared, corpus, tmp_path):
    data = shutil.copytree(prepared["bpe"], tmp_path / "data")
    path = data / "shards/train-00000.src"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"train-00000\.src is damaged"):
        list_records_with_sources(data)
    path.unlink()
    assert {source for _, source in list_records_with_sources(data)} == {str(corpus)}
