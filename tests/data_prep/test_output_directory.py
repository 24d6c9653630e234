"""How `prepare` treats the user's files in --out, private text, and inputs that change or move."""

import json
from compression import zstd

import pytest

from lexkiln import api
from lexkiln.data_prep import splitting, token_writer
from lexkiln.errors import UserError
from support.corpora import generate_prose, read_directory_contents, read_prepared_texts
from support.runs import write_text_jsonl

TEXTS = [generate_prose(seed) for seed in range(60)]
USER_FILES = [
    "source.json",
    "manifest.json",
    "report.json",
    "notes.partial",
    "work/notes.json",
    "work/draft.partial",
    "shards/notes.json",
    "shards/notes.partial",
    "dropped/archive.zst",
    "tokenizer/tokenizer.json",
    "other/draft.partial",
]


def write_user_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text('{"text": "mine"}\n')
    return {name: (directory / name).read_bytes() for name in names}


def inject_interrupt(monkeypatch, writer, call_number):
    """Make the given call of `writer` raise KeyboardInterrupt."""
    write = writer.__call__
    calls = []

    def write_or_interrupt(*arguments):
        calls.append(None)
        if len(calls) == call_number:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(writer, "__call__", write_or_interrupt)


@pytest.mark.parametrize("name", USER_FILES)
def test_prepare_refuses_directory_with_user_file(name, prepare, tmp_path):
    expected = write_user_files(tmp_path / "out", [name])
    with pytest.raises(UserError, match="is not empty"):
        prepare(TEXTS[:2])
    assert read_directory_contents(tmp_path / "out") == expected


@pytest.mark.parametrize("call_number", [1, 2])
def test_prepare_preserves_user_files_added_later(call_number, prepare, small_units, tmp_path, monkeypatch):
    inject_interrupt(monkeypatch, token_writer.TokenWriter, call_number)
    with pytest.raises(KeyboardInterrupt):
        prepare([*TEXTS, TEXTS[0]], "workers=1", "dedup.exact=true")
    expected = write_user_files(tmp_path / "out", [name for name in USER_FILES[3:] if "tokenizer" not in name])
    for _ in range(2):
        prepare([*TEXTS, TEXTS[0]], "dedup.exact=true")
        assert expected.items() <= read_directory_contents(tmp_path / "out").items()
    assert len(api.inspect(tmp_path / "out", dropped="all")["documents"]) == 1


@pytest.mark.parametrize("name", ["source.json", "manifest.json", "report.json", "tokenizer/tokenizer.json"])
def test_resume_refuses_to_overwrite_user_file(name, prepare, tmp_path, monkeypatch):
    inject_interrupt(monkeypatch, splitting.SplitWriter, 1)
    with pytest.raises(KeyboardInterrupt):
        prepare(TEXTS[:2])
    expected = write_user_files(tmp_path / "out", [name])
    with pytest.raises(UserError, match=r"lexkiln did not write|is not empty"):
        prepare(TEXTS[:2])
    assert expected.items() <= read_directory_contents(tmp_path / "out").items()


def test_output_has_no_text_that_filter_removes(prepare, tmp_path):
    (tmp_path / "f.py").write_text(
        "def keep(text):\n    return 'CLASSIFIED' not in text and text.replace('Hunter2', 'redacted')\n"
    )
    redacted = f"Hunter2 {TEXTS[1]}"
    corpus = write_text_jsonl(
        tmp_path / "corpus.jsonl", [f"CLASSIFIED {TEXTS[0]}", "Hunter2 is short", redacted, redacted, *TEXTS[2:5]]
    )
    with corpus.open("a") as file:
        file.write('{"Hunter2": "CLASSIFIED"}\n')
    result = prepare(
        corpus, f"clean.filter={tmp_path}/f.py:keep", "clean.gopher=true", "dedup.exact=true", "bad_records=skip"
    )
    assert sum(result["dropped"].values()) == len(result["dropped"]) == 4
    for name, content in read_directory_contents(tmp_path / "out").items():
        text = zstd.decompress(content) if name.endswith(".zst") else content
        assert b"Hunter2" not in text
        assert b"CLASSIFIED" not in text
    (duplicate,) = api.inspect(tmp_path / "out", dropped="duplicate_exact")["documents"]
    assert duplicate["excerpt"].startswith("redacted Then")


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("call_number", [1, 2])
def test_input_modified_during_run_is_never_mixed(
    call_number, is_restored, prepare, small_units, tmp_path, monkeypatch
):
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", TEXTS)
    original = corpus.read_bytes()
    write = token_writer.TokenWriter.__call__

    def write_during_modification(self, unit, *arguments):
        if unit.index + 1 == call_number:
            corpus.write_bytes(original.replace(b"Then", b"When"))
        result = write(self, unit, *arguments)
        if is_restored and corpus.read_bytes() != original:
            corpus.write_bytes(original)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(token_writer.TokenWriter, "__call__", write_during_modification)
        with pytest.raises(UserError, match=r"corpus\.jsonl was modified while"):
            prepare(corpus, "workers=1")
    assert not (tmp_path / "out/manifest.json").exists()
    if call_number == 2 and not is_restored:
        with pytest.raises(UserError, match=r"corpus\.jsonl has changed"):
            prepare(corpus)
    else:
        prepare(corpus)
        expected = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
        assert read_prepared_texts(tmp_path / "out") == sorted(expected)


@pytest.mark.slow
def test_prepare_resumes_and_repeats_after_project_moves(tokenizers, small_units, tmp_path, monkeypatch):
    def prepare_project(name, out="data"):
        directory = tmp_path / name
        settings = [f"clean.filter={directory}/f.py:keep", f"decontaminate={directory}/dev.txt", "workers=1"]
        return api.prepare(directory / "in.jsonl", out=directory / out, tokenizer=tokenizers["bpe"], set=settings)

    (tmp_path / "first").mkdir()
    write_text_jsonl(tmp_path / "first/in.jsonl", TEXTS)
    (tmp_path / "first/f.py").write_text("def keep(text):\n    return text.upper()\n")
    (tmp_path / "first/dev.txt").write_text(TEXTS[3])
    expected = prepare_project("first", out="uninterrupted")
    inject_interrupt(monkeypatch, token_writer.TokenWriter, 3)
    with pytest.raises(KeyboardInterrupt):
        prepare_project("first")
    (tmp_path / "first").rename(tmp_path / "second")
    assert prepare_project("second")["tokens"] == expected["tokens"]
    assert read_directory_contents(tmp_path / "second/data/shards") == read_directory_contents(
        tmp_path / "second/uninterrupted/shards"
    )
    before = read_directory_contents(tmp_path / "second/data")
    (tmp_path / "second").rename(tmp_path / "third")
    prepare_project("third")
    assert read_directory_contents(tmp_path / "third/data") == before
