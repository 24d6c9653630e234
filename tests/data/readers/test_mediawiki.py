"""Tests of the MediaWiki dump reader and the conversion of wikitext to prose."""

import bz2
import random
import tracemalloc
from collections import Counter
from xml.sax.saxutils import escape

import pytest

from lexkiln.data.io.files import FileRange
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import DocumentReader
from lexkiln.data.readers.wikitext import MAX_MARKUP_DEPTH, convert_wikitext
from lexkiln.errors import UserError

HEADER = """<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/" xml:lang="ja">
<siteinfo><namespaces>
<namespace key="0" /><namespace key="1">ノート</namespace>
<namespace key="6">ファイル</namespace><namespace key="14">カテゴリ</namespace>
</namespaces></siteinfo>
"""
FOOTER = "</mediawiki>\n"


def format_revision(wikitext, year=2020, model="wikitext"):
    return (
        f"<revision><timestamp>{year}-01-01T00:00:00Z</timestamp><comment>An edit</comment>"
        f"<model>{model}</model><text>{escape(wikitext)}</text></revision>"
    )


def format_page(title, *revisions, metadata="<ns>0</ns>"):
    return f"<page><title>{title}</title>{metadata}{''.join(revisions)}</page>\n"


JAPANESE_ARTICLE = """{{Infobox 川|名称=青川|画像=[[ファイル:A.jpg|200px]]}}
[[ファイル:青川|thumb|[[橋]]から見た青川]][[画像:B.PNG|thumb|河口]]
'''青川'''（あおかわ、{{lang-en|Ao River}}）は{{仮リンク|北山|en|Kitayama}}を流れる[[川|河川]]<ref>注</ref>。

== 脚注 ==
* 架空書房『川の本』
[[カテゴリ:川]][[Category:川|あおかわ]]"""
PAGES = [
    format_page("青川", format_revision(JAPANESE_ARTICLE)),
    format_page("R&amp;D", *(format_revision(f"Written in {year}.", year) for year in (2019, 2024, 2021))),
    format_page("蒼川", format_revision("[[青川]]"), metadata='<ns>0</ns><redirect title="青川" />'),
    format_page("碧川", format_revision("#転送 [[青川]]")),
    format_page("ノート:青川", format_revision("A comment."), metadata="<ns>1</ns>"),
    format_page("ノート:蒼川", format_revision("A comment in an old export."), metadata=""),
    format_page("Q1", format_revision("{}", model="json")),
    format_page("Stub", format_revision("{{stub}}")),
    format_page("Vandalized", format_revision("{{a|" * 100_000)),
]
DUMP = HEADER + "".join(PAGES) + FOOTER
ARTICLES = ["青川\n\n青川（あおかわ、Ao River）は北山を流れる河川。", "R&D\n\nWritten in 2024."]


def compress_multistream(pieces):
    return b"".join(bz2.compress(piece.encode()) for piece in pieces)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pages-articles.xml", DUMP),
        ("export.txt", '\ufeff<?xml version="1.0"?>\r\n<!-- Saved -->' + DUMP.replace("\n", "\r\n")),
        ("pages-articles-multistream1.xml-p1p9.bz2", compress_multistream([HEADER, *PAGES, FOOTER])),
    ],
    ids=["plain", "bom_crlf_prolog", "multistream"],
)
def test_mediawiki_reads_latest_article_revisions_and_counts_other_pages(name, content, read_corpus):
    drop_counts = Counter()
    assert read_corpus(name, content, drop_counts=drop_counts) == ARTICLES
    assert drop_counts == {
        "page_redirect": 2,
        "page_not_article": 2,
        "page_not_wikitext": 1,
        "page_too_deep": 1,
        "empty": 1,
    }


def test_mediawiki_gives_pages_on_one_line_distinct_numbers(tmp_path):
    path = tmp_path / "dump.xml"
    path.write_text((HEADER + PAGES[1] * 3 + FOOTER).replace("\n", ""), encoding="utf-8")
    reader = DocumentReader(FileRange(path), CorpusReadConfig(), Counter())
    assert [number for number, _ in reader.iter_documents()] == [1, 2, 3]


def test_mediawiki_memory_is_independent_of_history_length(read_corpus):
    content = (HEADER + format_page("A", format_revision("word " * 2000) * 1000) + FOOTER).encode()
    tracemalloc.start()
    try:
        assert len(read_corpus("history.xml", content)) == 1
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < len(content) / 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", HEADER + PAGES[1] + PAGES[1][:40], "line 7: the dump is truncated"),
        ("a.xml.bz2", compress_multistream([HEADER, PAGES[1]]), "line 7: the dump is truncated"),
        ("a.xml.bz2", compress_multistream([HEADER, PAGES[1]])[:-20], r"line \d+: the file is corrupt or truncated"),
        ("a.xml", HEADER + "<page>a & b</page>", "line 6: not well-formed XML"),
        ("a.xml", HEADER.encode() + b"<page>\x83o", "line 6: not utf-8 text"),
        ("a.xml", HEADER + "<a>" * 100_000, "line 6: XML is nested more than 200 levels"),
        ("a.xml", HEADER + "<page><revision><text>a<ref>b</ref>c", "line 6: <text> contains the element <ref>"),
        ("a.xml", '<!DOCTYPE mediawiki [<!ENTITY a "b">]>' + HEADER + "&a;" + FOOTER, "line 1: .*DOCTYPE"),
        ("a.xml", HEADER + "<page><title>" + "a" * (2 << 20), "line 6: a document is over max_document_mb=1"),
    ],
    ids=range(9),
)
def test_mediawiki_rejects_invalid_dump_with_file_and_line(name, content, message, read_corpus):
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read_corpus(name, content, "bad_records=skip", "max_document_mb=1")


@pytest.mark.parametrize(
    ("wikitext", "expected"),
    [
        ("A '''''mill''''' grinds [[grain]]s by a [[river|stream]].", "A mill grinds grains by a stream."),
        ("''Hamlet'''s end", "Hamlet's end"),
        ("One<ref name=a/> two<REF name='b/c'>{{cite|''x}}</REF><!-- {{ -->.", "One two."),
        ("Mill ({{IPA|m}}; {{lang|fr|moulin}}) and weir ({{IPA|w}}).", "Mill (moulin) and weir."),
        ("{{convert|5|km|mi}} or {{convert|2|to|3|m|ft|abbr=on}}", "5 km or 2 to 3 m"),
        ("a\n:{| class=x\n|-\n| b ''\n{|\n| c\n|}\n| {{d\n|}}\n|}\ne", "a\n\ne"),
        ("a<table><tr><td>b</table> c", "a\nc"),
        ("a\n{|\n| b\n{{end}}\n== H ==\nc", "a\n\nH\n\nc"),
        ("[[File:a.png|thumb|A [[b]] by [http://c.example d]]]e[[fr:Moulin]]", "e"),
        ("[[:Category:Mills|mills]], [[Re:Mill]] and [[Mill: A Life]]", "mills, Re:Mill and Mill: A Life"),
        ("[http://a.example Site][http://b.example] http://c.example", "Site http://c.example"),
        ("1 < 2 &amp; H<sub>2</sub>O<br>a[b[0]] __NOTOC__", "1 < 2 & H2O\na[b[0]]"),
        ("<nowiki>[[a]]</nowiki> <math>x^{{2}}</math>", "[[a]] x^{{2}}"),
        ("<syntaxhighlight lang=py>\nif a:\n    b('')\n</syntaxhighlight>", "if a:\n    b('')"),
        ("* one\n** two\n# three", "one\ntwo\nthree"),
        ("a\n==B==\n===C===\nd\n==Notes==\n{{notelist}}\n==See also==\n===E===\nf", "a\n\nB\n\nC\n\nd"),
        ("a {{b|[[c}} d {{{1|e}}} [[f", "a d f"),
        ("a" + "{{clade|1=" * MAX_MARKUP_DEPTH + "}}" * MAX_MARKUP_DEPTH + "b", "ab"),
    ],
    ids=lambda value: value[:20],
)
def test_convert_wikitext_returns_displayed_prose(wikitext, expected):
    assert convert_wikitext(wikitext) == expected


def test_convert_wikitext_keeps_exactly_the_visible_words_of_random_markup():
    generator = random.Random(0)
    visible_patterns = ["{}", "'''{}'''", "[[{}]]", "[[hidden|{}]]", "{{{{nowrap|{}}}}}", "<span class=a>{}</span>"]
    hidden_patterns = ["{{{{cite|a={}}}}}", "[[File:a.png|thumb|{}]]", "{{{{box\n|a=\n{{|\n|{}\n|}}\n}}}}"]
    for _ in range(100):
        words = [f"word{index}" for index in range(8)]
        pieces = []
        for word in words:
            markup = "hidden"
            for pattern in generator.choices(hidden_patterns, k=generator.randint(1, 4)):
                markup = pattern.format(markup)
            pieces.append(generator.choice(visible_patterns).format(word))
            pieces.append(generator.choice(["{}", "<ref>{}</ref>", "<!--{}-->"]).format(markup))
        assert convert_wikitext(" ".join(pieces)).split() == words
