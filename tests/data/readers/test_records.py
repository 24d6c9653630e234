"""Tests of the readers of CSV, TSV, JSON, Parquet and Arrow corpora."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from lexkiln.errors import UserError

TEXTS = ['One, "two";\n\nthree\tfour\tfive', "二つ目\u2028still the second", "plain"]


def format_csv(delimiter=",", columns=("id", "text"), **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, columns, delimiter=delimiter, extrasaction="ignore", **options)
    writer.writeheader()
    writer.writerows({"id": index, "text": text} for index, text in enumerate(TEXTS))
    return file.getvalue()


def serialize_table(file_format, table):
    sink = io.BytesIO()
    if file_format == "arrow":
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    elif file_format == "parquet":
        pyarrow.parquet.write_table(table, sink)
    else:
        pyarrow.feather.write_feather(table, sink)
    return sink.getvalue()


FEATHER = serialize_table("feather", pa.table({"text": TEXTS}))
ARROW_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_csv()),
        ("a.csv", format_csv(columns=["text"])),
        ("a.CSV", "\ufeffExported on Monday\r\n\r\n" + format_csv(";").replace("text", " Text", 1) + ";\r\n"),
        ("a.csv", format_csv(quoting=csv.QUOTE_ALL) + "id,text\n"),
        ("a.tsv", format_csv("\t")),
        ("a.json", json.dumps(TEXTS)),
        (
            "a.json",
            "\ufeff\r\n" + json.dumps([{"Text": text, "n": [1.5]} for text in TEXTS], indent=1, ensure_ascii=False),
        ),
        *(
            (f"a.{file_format}", serialize_table(file_format, pa.table({"n": [1, 2, 3], "TEXT": TEXTS})))
            for file_format in ("parquet", "arrow", "feather")
        ),
    ],
    ids=lambda value: value if 0 < len(value) < 10 else "",
)
def test_reader_returns_text_column(name, content, read_corpus):
    assert read_corpus(name, content) == TEXTS


def test_tsv_keeps_unbalanced_quotes_as_text(read_corpus):
    assert read_corpus("a.tsv", 'text\tn\n"One\t1\ntwo"\t2\n') == ['"One', 'two"']


def test_tsv_without_header_uses_columns_setting(read_corpus):
    assert read_corpus("messages", "ham\tHello, you\nspam\tWin\n", "columns=label,text") == ["Hello, you", "Win"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x\n", r"no column 'text' among \['id', 'body'\]; set text_key"),
        ("a.csv", "id,text\n1,x\n2,y,z\n", "line 3: 3 field"),
        ("a.csv", 'id,text\n1,"x\n2,y\n', "line 2: a quote is not closed"),
        ("a.csv", "id,text\n1,x\n2,羅生門\n".encode("cp932"), "line 3: not utf-8 text; set encoding"),
        ("a.csv", "番号,本文\n1,x\n".encode("cp932"), "line 1: not utf-8 text; set encoding"),
        ("a.json", '["a", 3]', "item 2: 'text' is int"),
        ("a.json", '["a", "b', "item 2: not valid JSON, or truncated"),
        ("a.json", '["羅生門"]'.encode("cp932"), "not utf-8 text; set encoding"),
        ("a.parquet", serialize_table("parquet", pa.table({"text": ["a", None]})), "row 2: 'text' is null"),
        ("a.parquet", serialize_table("parquet", pa.table({"body": ["a"]})), "no key 'text'"),
        ("a.parquet", serialize_table("parquet", pa.table({"text": TEXTS}))[:-20], "corrupt or truncated"),
        ("a.arrow", serialize_table("arrow", pa.table({"text": TEXTS}))[:-20], "corrupt or truncated"),
        ("a.feather", FEATHER[: FEATHER.rindex(ARROW_END_OF_STREAM)], "truncated"),
        ("a.jsonl.gz", b"", "truncated"),
        ("part-0", '{"content": "a"}\n', "set text_key"),
    ],
    ids=lambda value: value if 0 < len(value) < 10 else "",
)
def test_reader_reports_error_with_location(name, content, message, read_corpus):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_corpus(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"' + "word\n" * 500_000),
        ("a.json", '["' + "a" * (3 << 20)),
        ("a.parquet", serialize_table("parquet", pa.table({"text": ["a" * (2 << 20)]}))),
    ],
    ids=["csv", "json", "parquet"],
)
def test_reader_enforces_document_size_limit(name, content, read_corpus):
    with pytest.raises(UserError, match="over max_document_mb"):
        read_corpus(name, content, "max_document_mb=1")


def test_header_detection_ignores_text_that_contains_column_name(read_corpus):
    texts = ["one", "audio, text, and images", "red, green, blue", "two"]
    assert read_corpus("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


def test_header_detection_ignores_title_that_equals_column_name(read_corpus):
    assert read_corpus("a.csv", "Text\n\nid,text\n1,one\n2,two\n") == ["one", "two"]


def test_tsv_quoting_is_detected_despite_bad_row(read_corpus):
    assert read_corpus("a.tsv", format_csv("\t") + "incomplete\n", "bad_records=skip") == TEXTS
