"""Tests of the WARC reader."""

import gzip
from collections import Counter

import pytest

from lexkiln.errors import UserError


def format_record(record_type, body):
    header = f"WARC/1.0\r\nWARC-Type: {record_type}\r\nWARC-Target-URI: <http://example.com/a>\r\n"
    if record_type == "response":
        header += "Content-Type: application/http; msgtype=response\r\n"
    return f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


def format_response(body, content_type="text/html", status=200, extra_headers=""):
    header = f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\n{extra_headers}\r\n"
    return format_record("response", header.encode() + body)


PAGE = "<head>{}<script>x()</script></head><body><nav><a href=/>Home</a></nav><main><p>羅生門の下</p></main>"
RECORDS = [
    format_record("warcinfo", b"software: test"),
    format_response(PAGE.format("").encode(), "text/HTML; charset=UTF-8"),
    format_response(
        gzip.compress(PAGE.format('<meta charset="Shift_JIS">').encode("cp932")),
        extra_headers="Content-Encoding: gzip\r\n",
    ),
    format_response(b"%PDF", "application/pdf"),
    format_response(b"<p>Not found</p>", status=404),
    format_response(b"<div>" * 30_000),
    format_record("conversion", "抽出済み".encode()),
]


@pytest.mark.parametrize(("name", "compress"), [("a.warc", bytes), ("a.warc.gz", gzip.compress)])
def test_warc_extracts_main_text_and_counts_unusable_pages(name, compress, read_corpus):
    drop_counts = Counter()
    assert read_corpus(name, b"".join(map(compress, RECORDS)), drop_counts=drop_counts) == [
        "羅生門の下",
        "羅生門の下",
        "抽出済み",
    ]
    assert drop_counts == {"page_not_html": 1, "page_http_error": 1, "page_too_large": 1}


@pytest.mark.parametrize(("name", "compress"), [("a.warc", bytes), ("a.warc.gz", gzip.compress)])
@pytest.mark.parametrize("missing_byte_count", [9, 30, 60])
def test_warc_rejects_truncated_file(name, compress, missing_byte_count, read_corpus):
    with pytest.raises(UserError, match=r"a\.warc.*, record \d+: .*truncated"):
        read_corpus(name, b"".join(map(compress, RECORDS))[:-missing_byte_count])


@pytest.mark.parametrize(
    ("charset", "body", "expected"),
    [
        ("Shift_JIS", "髙橋さん①".encode("cp932"), "髙橋さん①"),
        ("iso-8859-1", "“café”".encode("cp1252"), "“café”"),
        ("gb2312", "朱镕基".encode("gbk"), "朱镕基"),
        ("utf-8", "It’s café ".encode() + b"\xa9", "It’s café \ufffd"),
        ("utf8mb4", "羅生門の下で".encode(), "羅生門の下で"),
    ],
)
def test_warc_decodes_charset_like_browser(charset, body, expected, read_corpus):
    assert read_corpus("a.warc", format_response(b"<p>" + body, f"text/html; charset={charset}") + b"\n") == [expected]


def test_warc_drops_deeply_nested_page(read_corpus):
    pages = [format_response(b"<div>" * depth + b"Some text" + b"</div>" * depth) for depth in (900, 1100)]
    pages.append(format_response(b"<span></x>" * 200_000))
    drop_counts = Counter()
    assert read_corpus("a.warc", b"".join(pages), drop_counts=drop_counts) == ["Some text"]
    assert drop_counts == {"page_too_deep": 1, "page_too_large": 1}
