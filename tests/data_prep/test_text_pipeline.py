"""`prepare` for text, end to end."""

import json

import pytest
import tokenizers as reference

from lexkiln import api
from lexkiln.data_prep import token_writer
from lexkiln.errors import UserError
from support.corpora import read_directory_contents, read_prepared_documents
from support.runs import run_cli_json


def test_prepare_preserves_text_and_counts_every_document(prepare, tmp_path):
    texts = ["  spaces\r\n", "ﾊﾞ é e\u0301 🙂\u2028", "", "a <|endoftext|> b", " \n", "twice", "twice"]
    result = prepare(texts)
    assert (result["documents_in"], result["documents_out"], result["dropped"]) == (7, 5, {"empty": 2})
    assert sorted(document["text"] for document in read_prepared_documents(tmp_path / "out")) == sorted(
        text for text in texts if text.strip()
    )
    assert result["tokens"] == sum(len(document["ids"]) for document in read_prepared_documents(tmp_path / "out"))


@pytest.mark.slow
def test_output_is_independent_of_executor_and_worker_count(corpus, tokenizers, paragraphs, small_units, tmp_path):
    for name, settings in {
        "one": ["workers=1"],
        "threads": ["workers=3"],
        "ray": ["executor=ray", "workers=2"],
    }.items():
        api.prepare(corpus, out=tmp_path / name, tokenizer=tokenizers["bpe"], set=settings)
    assert len(list(tmp_path.glob("one/shards/train-*.bin"))) > 5
    assert (
        read_directory_contents(tmp_path / "one")
        == read_directory_contents(tmp_path / "threads")
        == read_directory_contents(tmp_path / "ray")
    )
    assert sorted(document["text"] for document in read_prepared_documents(tmp_path / "ray")) == sorted(paragraphs)


@pytest.mark.parametrize("executor", ["local", "ray"])
@pytest.mark.slow
def test_error_in_split_file_reports_absolute_line_number(
    executor, corpus, paragraphs, tokenizers, small_units, tmp_path
):
    (tmp_path / "bad.jsonl").write_bytes(corpus.read_bytes() + b'{"text": 3}\n' + corpus.read_bytes())
    with pytest.raises(UserError, match=f"bad.jsonl, line {len(paragraphs) + 1}: "):
        api.prepare(
            tmp_path / "bad.jsonl", out=tmp_path / "out", tokenizer=tokenizers["bpe"], set=[f"executor={executor}"]
        )
    with pytest.raises(UserError, match="is not prepared data"):
        api.inspect(tmp_path / "out")


@pytest.mark.slow
def test_holdout_keeps_validation_duplicates_out_of_train(prepare, paragraphs, small_units, tmp_path):
    prepare(paragraphs[:400] + [f"{text}\n" for text in paragraphs[:400]], "val_fraction=0.2")
    train, validation = (
        {row["text"].strip() for row in read_prepared_documents(tmp_path / "out") if row["split"] == split}
        for split in ("train", "validation")
    )
    assert 50 < len(validation) < 110
    assert not train & validation


@pytest.mark.parametrize("fraction", [1e-9, 0.999999])
def test_holdout_assigns_two_documents_to_different_splits(fraction, prepare, tmp_path):
    prepare(["first text", "second text"], f"val_fraction={fraction}")
    assert [row["split"] for row in read_prepared_documents(tmp_path / "out")] == ["train", "validation"]


def test_holdout_cuts_single_document(prepare, paragraphs, tmp_path):
    text = " ".join(paragraphs[:50])
    result = prepare([text], "val_fraction=0.1")
    assert prepare([text], "val_fraction=0.1") == result
    assert [row["text"] for row in read_prepared_documents(tmp_path / "out")] == [text]
    assert api.inspect(tmp_path / "out")["splits"]["validation"]["tokens"] == pytest.approx(
        result["tokens"] / 10, abs=1
    )


def test_prepare_rejects_changed_input_option_or_tokenizer(prepare, tokenizers, tmp_path):
    prepare(["one", "two"])
    expected_contents = read_directory_contents(tmp_path / "out")
    with pytest.raises(UserError, match=r"in\.jsonl has changed"):
        prepare(["one", "twi"])
    with pytest.raises(UserError, match=r"val_fraction changed from 0\.01 to 0\.5"):
        prepare(["one", "two"], "val_fraction=0.5")
    with pytest.raises(UserError, match="tokenizer changed from"):
        prepare(["one", "two"], tokenizer=tokenizers["unigram"])
    assert read_directory_contents(tmp_path / "out") == expected_contents


@pytest.mark.slow
def test_prepare_rewrites_only_damaged_shard(prepare, paragraphs, small_units, tmp_path, monkeypatch):
    prepare(paragraphs)
    expected_contents = read_directory_contents(tmp_path / "out")
    rewritten_indices = []
    write = token_writer.TokenWriter.__call__

    def record_write(self, unit, *arguments):
        rewritten_indices.append(unit.index)
        return write(self, unit, *arguments)

    (tmp_path / "out/shards/train-00002.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match="missing or truncated"):
        api.inspect(tmp_path / "out")
    monkeypatch.setattr(token_writer.TokenWriter, "__call__", record_write)
    prepare(paragraphs)
    assert rewritten_indices == [2]
    assert read_directory_contents(tmp_path / "out") == expected_contents


@pytest.mark.slow
def test_prepare_stores_ids_above_16_bits(prepare, tmp_path):
    backend = reference.Tokenizer(reference.models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    backend.pre_tokenizer = reference.pre_tokenizers.Whitespace()
    (tmp_path / "large").mkdir()
    backend.save(str(tmp_path / "large/tokenizer.json"))
    (tmp_path / "large/tokenizer_config.json").write_text(json.dumps({"eos_token": "w1"}))
    prepare(["w69999 w5", "w65536"], tokenizer=tmp_path / "large")
    assert sorted(row["ids"] for row in read_prepared_documents(tmp_path / "out")) == [[65536], [69999, 5]]


def test_prepare_rejects_low_coverage_tokenizer_before_writing(prepare, tokenizers, tmp_path):
    with pytest.raises(UserError, match="the tokenizer does not cover the data"):
        prepare(["吾輩は猫である。", "名前はまだ無い。"], tokenizer=tokenizers["wordpiece"])
    assert not (tmp_path / "out").exists()


def test_prepare_rejects_input_without_documents(prepare):
    with pytest.raises(UserError, match="holds no documents"):
        prepare(["", " "])


@pytest.mark.slow
def test_prepare_matches_gpt2_ids_on_wikipedia(shared, tmp_path):
    from transformers import AutoTokenizer

    result = run_cli_json("prepare", shared / "enwiki", "--out", tmp_path, "--tokenizer", "openai-community/gpt2")
    assert (result["documents_in"], result["documents_out"]) == (1034, 1034)
    rows = api.inspect(tmp_path, documents=40)["documents"]
    assert AutoTokenizer.from_pretrained("openai-community/gpt2")([row["text"] for row in rows]).input_ids == [
        row["ids"] for row in rows
    ]


@pytest.mark.parametrize("new_count", [3, 5])
def test_prepare_rejects_input_with_different_unit_count(new_count, prepare, small_units):
    texts = [f"{number} " + "long " * 5000 for number in range(5)]
    prepare(texts[:4])
    with pytest.raises(UserError, match="an input has changed in size"):
        prepare(texts[:new_count])


def test_prepare_excludes_output_directory_from_glob(prepare, tmp_path):
    assert prepare(["one", "two"]) == prepare(f"{tmp_path}/**/*")
