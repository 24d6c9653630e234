"""Tests of the plain text, JSON and WikiExtractor readers, and of format detection."""

import errno
import gzip
import html
import json
import tarfile
from collections import Counter

import pytest

from lexkiln.data.io.files import FileRange
from lexkiln.errors import UserError

TEXTS = ["One\n\nfirst & <b>", "二つ目\u2028still\u2029the second"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
WIKI = "".join(f'<doc id="1" url="u" title="t">\n{text}\n\n</doc>\n' for text in TEXTS)
FILE_VARIANTS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no_final_newline": lambda text: text.rstrip("\n"),
    "blank_lines": lambda text: "\n" + text + "\n \n",
    "uppercase_keys": lambda text: text.replace('"text"', '"TEXT"').replace("doc", "DOC"),
}
PLAIN_TEXT = "a\nb\n\n \nc\n"
ARTICLE = "Salt & Co. sold < 3 kg; write &lt; for <."
ESCAPED_ARTICLE = html.escape(ARTICLE, quote=False)
NESTED_RECORDS = [{"a": {"text": "nested"}, "text": text, "b": [{"text": "nested"}, 2**64]} for text in TEXTS]
BAD_JSONL_LINES = [
    (b'{"text": "cut', "not a complete JSON object"),
    (b"[1]", "not a JSON object"),
    (b'{"body": "x"}', "no key 'text' among .'body'.; set text_key"),
    (b'{"text": null}', "'text' is null"),
    (b'{"text": "\x83o"}', "not utf-8 text; set encoding"),
]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("wiki_00", JSONL), ("wiki_01", WIKI)])
def test_reader_gives_same_documents_for_file_variant(name, content, variant, read_corpus):
    assert read_corpus(name, FILE_VARIANTS[variant](content)) == TEXTS


@pytest.mark.parametrize("variant", ["clean", "bom", "crlf", "bom crlf"])
def test_text_is_one_document_by_default(variant, read_corpus):
    content = PLAIN_TEXT
    for name in variant.split():
        content = FILE_VARIANTS[name](content)
    assert read_corpus("a.txt", content) == [PLAIN_TEXT]


@pytest.mark.parametrize(("unit", "expected"), [("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])])
def test_text_is_divided_by_document_setting(unit, expected, read_corpus):
    assert read_corpus("a.txt", PLAIN_TEXT, f"document={unit}") == expected


@pytest.mark.parametrize(("line", "message"), BAD_JSONL_LINES)
def test_jsonl_reports_bad_record_with_line_number(line, message, read_corpus):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: {message}"):
        read_corpus("a.jsonl", JSONL.encode() + line)


@pytest.mark.parametrize("line", [line for line, _ in BAD_JSONL_LINES])
def test_jsonl_counts_skipped_bad_record(line, read_corpus):
    drop_counts = Counter()
    assert read_corpus("a.jsonl", JSONL.encode() + line, "bad_records=skip", drop_counts=drop_counts) == TEXTS
    assert drop_counts == {"bad_record": 1}


def test_wikiextractor_rejects_truncated_file(read_corpus):
    with pytest.raises(UserError, match="line 7: this <doc> is never closed"):
        read_corpus("wiki_00", WIKI.removesuffix("</doc>\n"))


@pytest.mark.parametrize("encoding", ["cp932", "utf-16"])
def test_text_rejects_undeclared_encoding(encoding, read_corpus):
    with pytest.raises(UserError, match="set encoding"):
        read_corpus("a.txt", "a羅生門".encode(encoding))


@pytest.mark.parametrize("encoding", ["cp932", "utf-16"])
def test_text_decodes_declared_encoding(encoding, read_corpus):
    assert read_corpus("a.txt", "a羅生門".encode(encoding), f"encoding={encoding}") == ["a羅生門"]


def test_detection_rejects_archive_suffix(read_corpus):
    with pytest.raises(UserError, match=r"\.zip files are not read"):
        read_corpus("a.zip", "PK")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("page.HTML", "<p>Hello</p>", "is HTML or XML"),
        ("page.txt", "\ufeff\n<!-- Saved -->\n<!DOCTYPE html><p>Hello", "is HTML or XML"),
        ("feed", '<?xml version="1.0"?><rss/>', "is HTML or XML"),
        ("paper", "%PDF-1.4\n1 0 obj", "is a PDF file"),
        ("letter.txt", r"{\rtf1\ansi Hello}", "is an RTF file"),
        ("report", b"PK\x03\x04\x14\x00", "is a ZIP archive"),
        ("bundle.gz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "is a tar archive"),
        ("a.jsonl", gzip.compress(JSONL.encode()), "is compressed, but its name"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
        ("pages-articles-multistream-index.txt", "600:10:Mill\n", "is the index of a Wikipedia dump"),
    ],
    ids=range(10),
)
def test_detection_rejects_markup_and_binary_files(name, content, message, read_corpus):
    with pytest.raises(UserError, match=f"{name} {message}"):
        read_corpus(name, content)


@pytest.mark.parametrize("text", ["<unk> is a token", "PK is a band", "[1] A note", "{a} and {b}", "Use <html> first"])
def test_detection_accepts_prose_that_resembles_markup(text, read_corpus):
    assert read_corpus("a.txt", text) == [text]


def test_explicit_text_format_keeps_markup(read_corpus):
    assert read_corpus("a.html", "<html>a", "format=text") == ["<html>a"]


@pytest.mark.parametrize(
    ("title", "body"), [("A & B", ESCAPED_ARTICLE), ("A &amp; B", ESCAPED_ARTICLE), ("A & B", ARTICLE)]
)
def test_wikiextractor_unescapes_only_escaped_text(title, body, read_corpus):
    assert read_corpus("wiki_00", f'<doc id="1" title="A">\n{title}\n\n{body}\n</doc>\n') == [f"A & B\n\n{ARTICLE}"]


@pytest.mark.parametrize(
    ("name", "url", "expected"),
    [("wiki_00", "https://wiki.example/wiki?curid=1", ARTICLE), ("a.jsonl", "https://wiki.example/A", ESCAPED_ARTICLE)],
)
def test_jsonl_unescapes_only_wikiextractor_records(name, url, expected, read_corpus):
    assert read_corpus(name, json.dumps({"id": "1", "url": url, "title": "A", "text": ESCAPED_ARTICLE})) == [expected]


@pytest.mark.parametrize(("name", "template"), [("a.json", "[{}]"), ("a.jsonl", "{}")])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_nesting_is_limited(name, template, opening, closing, read_corpus):
    def format_record(depth):
        return template.format('{"text": "a", "meta": ' + opening * depth + "0" + closing * depth + "}")

    assert read_corpus(name, format_record(190)) == ["a"]
    with pytest.raises(UserError, match="1: JSON is nested more than 200 levels deep"):
        read_corpus(name, format_record(200_000))


@pytest.mark.parametrize("number", ["1" * 5000, "1e" + "9" * 30], ids=["digits", "exponent"])
def test_json_rejects_unrepresentable_number(number, read_corpus):
    with pytest.raises(UserError, match=r"a\.json, item 1"):
        read_corpus("a.json", f'[{{"text": "a", "n": {number}}}]')


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_json_reads_top_level_text_of_indented_records(name, read_corpus):
    assert read_corpus(name, json.dumps(NESTED_RECORDS, indent=2)) == TEXTS
    assert read_corpus(name, "\n".join(json.dumps(record, indent=2) for record in NESTED_RECORDS)) == TEXTS


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_json_rejects_records_wrapped_in_object(name, read_corpus):
    with pytest.raises(UserError, match=r"no key 'text' among \['data'\]"):
        read_corpus(name, json.dumps({"data": NESTED_RECORDS}), "format=json")


def test_text_drops_boms_of_concatenated_files(read_corpus):
    assert read_corpus("a.txt", "\ufeffa\n\ufeffb\n", "document=line") == ["a", "b"]


def test_io_error_is_not_reported_as_corruption(read_corpus, monkeypatch):
    def raise_stale_handle(file_range):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(FileRange, "open", raise_stale_handle)
    with pytest.raises(OSError, match="Stale file handle"):
        read_corpus("a.jsonl", JSONL)


def test_text_reports_zeroed_block_with_line_number(read_corpus):
    with pytest.raises(UserError, match="line 20001: a run of NUL bytes"):
        read_corpus("a.txt", "A line.\n" * 20_000 + "\0" * 4096 + "The end.\n")
