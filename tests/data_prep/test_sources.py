"""The inputs of `prepare`: large files that are split, remote files, `datasets` names and Megatron datasets."""

import bz2
import gzip
import lzma
import struct
from compression import zstd

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers as reference

from lexkiln import api
from lexkiln.data.io.decompression import DECOMPRESSORS
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from support.corpora import generate_prose, read_prepared_documents, read_prepared_texts

TEXTS = [generate_prose(seed) for seed in range(120)]


def write_arrow(path):
    table = pa.table({"text": TEXTS})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "a.parquet": lambda path: pyarrow.parquet.write_table(pa.table({"text": TEXTS}), path, 7, compression="none"),
    "a.arrow": write_arrow,
    "wiki_00": lambda path: path.write_text(
        "".join(f'<doc id="1">\n{text}\n</doc>\n' for text in TEXTS), newline="\r\n"
    ),
    "a.txt": lambda path: path.write_text("\n \n".join(TEXTS)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_prepare_splits_large_file_without_losing_documents(name, prepare, small_units, tmp_path):
    WRITERS[name](tmp_path / name)
    prepare(tmp_path / name, "document=paragraph")
    assert len(list(tmp_path.glob("out/shards/train-*.bin"))) > 4
    assert read_prepared_texts(tmp_path / "out") == sorted(TEXTS)


@pytest.mark.parametrize("suffix", DECOMPRESSORS)
def test_prepare_reads_every_compression_format(suffix, prepare, tmp_path):
    with {".gz": gzip, ".xz": lzma, ".bz2": bz2}.get(suffix, zstd).open(tmp_path / f"a.txt{suffix}", "wt") as file:
        file.write(TEXTS[0])
    prepare(tmp_path / f"a.txt{suffix}")
    assert read_prepared_texts(tmp_path / "out") == TEXTS[:1]


def test_prepare_groups_small_files_into_one_shard(prepare, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(300):
        (tmp_path / f"in/{number}.txt").write_text(f"text {number}")
    assert prepare(tmp_path / "in")["documents_out"] == 300
    assert len(list(tmp_path.glob("out/shards/train-*.bin"))) == 1


def test_prepare_reads_and_tracks_remote_files(prepare, small_units, tmp_path):
    store = fsspec.filesystem("memory")
    root_url = f"memory://{tmp_path.name}"
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    store.pipe(f"{root_url}/deep/a.parquet", (tmp_path / "a.parquet").read_bytes())
    store.pipe({f"{root_url}/b.jsonl": b'{"text": "one"}\n' * 4000, f"{root_url}/.hidden": b"x"})
    assert prepare(root_url) == prepare(root_url)
    assert read_prepared_texts(tmp_path / "out") == sorted(TEXTS + ["one"] * 4000)
    assert prepare(f"{root_url}/*/*.parquet", out="some")["documents_out"] == len(TEXTS)
    store.rm(f"{root_url}/b.jsonl")  # Unlike a real store, this one keeps a file's metadata when it is overwritten.
    store.pipe(f"{root_url}/b.jsonl", b'{"text": "two"}\n' * 4000)
    with pytest.raises(UserError, match=r"b\.jsonl has changed"):
        prepare(root_url)


@pytest.mark.parametrize("address", ["memory://me:secret@here/a.txt", "memory://here/a.txt?token=secret"])
def test_prepare_rejects_url_with_credentials_without_printing_them(address, prepare):
    with pytest.raises(UserError, match="credentials") as error:
        prepare(address)
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_prepare_reads_only_selected_split_of_dataset(prepare, tmp_path):
    (tmp_path / "set").mkdir()
    for split, texts in {"train": TEXTS[:5], "test": TEXTS[5:8]}.items():
        pyarrow.parquet.write_table(pa.table({"text": texts}), tmp_path / f"set/{split}.parquet")
    prepare(f"datasets:{tmp_path}/set")
    prepare(f"datasets:{tmp_path}/set::test", out="test")
    assert read_prepared_texts(tmp_path / "out") == sorted(TEXTS[:5])
    assert read_prepared_texts(tmp_path / "test") == sorted(TEXTS[5:8])


@pytest.mark.slow
def test_prepare_reads_only_train_split_of_saved_dataset(prepare, tmp_path):
    splits = {"train": TEXTS[:4], "test": TEXTS[4:6]}
    dataset_dict = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    )
    dataset_dict.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert prepare(tmp_path / "saved", out="from disk")["documents_out"] == 4


def write_megatron(prefix, documents, dtype_code=4, struct_format="i"):
    """Write a Megatron dataset with `struct`. Each of `documents` is a list of sequences of token ids."""
    sequences = [sequence for document in documents for sequence in document]
    sizes = list(map(len, sequences))
    document_indices = np.cumsum([0, *map(len, documents)])
    pointers = np.cumsum([0, *sizes[:-1]]) * struct.calcsize(struct_format)
    prefix.with_suffix(".bin").write_bytes(
        b"".join(struct.pack(f"<{len(ids)}{struct_format}", *ids) for ids in sequences)
    )
    tables = struct.pack(f"<{len(sizes)}i{len(sizes)}q{len(document_indices)}q", *sizes, *pointers, *document_indices)
    prefix.with_suffix(".idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, dtype_code, len(sizes), len(document_indices)) + tables
    )
    return prefix


def test_megatron_dataset_round_trips(prepare, tokenizers, small_units, tmp_path):
    eod_token_id = Tokenizer.load(tokenizers["bpe"]).eod_token_id
    rng = np.random.default_rng(0)
    expected = [rng.integers(1, 700, size).tolist() for size in rng.integers(2, 400, 200)]
    split_in_sentences = [[ids[:1], ids[1:] + ([eod_token_id] if len(ids) % 2 else [])] for ids in expected]
    result = prepare(write_megatron(tmp_path / "corpus", [*split_in_sentences, [[eod_token_id]], []]))
    assert result["dropped"] == {"empty": 2}
    assert sorted(row["ids"] for row in read_prepared_documents(tmp_path / "out")) == sorted(expected)
    api.export(tmp_path / "out", out=tmp_path / "export")
    train = [
        [[*row["ids"], eod_token_id]] for row in read_prepared_documents(tmp_path / "out") if row["split"] == "train"
    ]
    write_megatron(tmp_path / "expected", train, 8, "H")
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"export/train{suffix}").read_bytes() == (tmp_path / f"expected{suffix}").read_bytes()
    assert prepare(tmp_path / "export", out="again")["tokens"] == result["tokens"]


def test_prepare_rejects_megatron_ids_outside_vocabulary(prepare, tmp_path):
    with pytest.raises(UserError, match="ids from 5 to 50000, but the tokenizer's vocab_size is 701"):
        prepare(write_megatron(tmp_path / "a", [[[5, 50000]]]))


def test_prepare_rejects_cleaning_of_megatron_dataset(prepare, tmp_path):
    with pytest.raises(UserError, match="already tokenized"):
        prepare(write_megatron(tmp_path / "a", [[[5, 6]]]), recipe="web")


def test_prepare_rejects_truncated_megatron_dataset(prepare, tmp_path):
    prefix = write_megatron(tmp_path / "a", [[[5, 6]]])
    (tmp_path / "a.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged or truncated"):
        prepare(prefix)


def test_megatron_bos_token_is_not_stored_as_text(prepare, tokenizers, tmp_path):
    backend = Tokenizer.load(tokenizers["bpe"]).backend_tokenizer
    backend = reference.Tokenizer.from_str(backend.to_str())
    backend.add_special_tokens(["<s>", "</s>"])
    bos_token_id, eos_token_id = map(backend.token_to_id, ["<s>", "</s>"])
    backend.post_processor = reference.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos_token_id)])
    (tmp_path / "model").mkdir()
    backend.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    expected = [[5, 6, 7], [8, 9], [10]]
    stored = [[[bos_token_id, *ids, eos_token_id]] for ids in [*expected, []]]
    result = prepare(write_megatron(tmp_path / "corpus", stored), tokenizer=tmp_path / "model")
    assert (result["tokens"], result["dropped"]) == (6, {"empty": 1})
    assert sorted(row["ids"] for row in read_prepared_documents(tmp_path / "out")) == expected
    (tmp_path / "moved").mkdir()
    for path in list(tmp_path.glob("corpus.*")):
        path.move_into(tmp_path / "moved")
    assert prepare(tmp_path / "moved/corpus", tokenizer=tmp_path / "model") == result
