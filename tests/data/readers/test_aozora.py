"""Tests of the Aozora Bunko reader."""

import pytest

from lexkiln.errors import UserError

AOZORA = f"""題名
著者

{"-" * 55}
【テキスト中に現れる記号について】

《》：ルビ
{"-" * 55}

［＃８字下げ］一［＃「一」は中見出し］
　所々｜丹塗《にぬり》の※［＃「てへん＋丑」、第4水準2-12-93］《ね》じ、※［＃「目＋匡」、第3水準1-88-81］
※［＃始め二重山括弧、1-1-52］注※［＃終わり二重山括弧、1-1-53］いろ／＼※［＃「口＋世」、U+546D、12-3］※［＃「謎」、7-1］
木［＃「※［＃「木＋吾」、第3水準1-85-75］」に傍点］


底本：「全集」
このファイルは青空文庫で作られました。
""".replace("\n", "\r\n")
BODY = "一\n　所々丹塗の扭じ、眶\n《注》いろ〱呭〓\n木"


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
def test_aozora_removes_markup_and_decodes_gaiji(encoding, read_corpus):
    assert read_corpus("a.txt", AOZORA.encode(encoding), f"encoding={encoding}") == [BODY]


def test_aozora_is_divided_by_document_setting(read_corpus):
    assert read_corpus("a.txt", AOZORA, "document=line") == BODY.split("\n")


def test_aozora_keeps_markup_with_explicit_text_format(read_corpus):
    assert read_corpus("a.txt", AOZORA, "format=text") == [AOZORA.replace("\r", "")]


def test_aozora_is_detected_by_colophon_alone(read_corpus):
    assert read_corpus("a.txt", "題名\n著者\n\n本文\n\n底本：「全集」\n青空文庫\n") == ["本文"]


def test_aozora_rejects_concatenated_works(read_corpus):
    with pytest.raises(UserError, match="a second Aozora work"):
        read_corpus("a.txt", AOZORA * 2)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("〔cafe'〕と〔E'te'《エテ》 a` la fore^t〕", "caféとÉté à la forêt"),
        ("〔Gru:s&e, sen~or, A&ngstro:m, To_kyo_, So/ren〕", "Grüße, señor, Ångström, Tōkyō, Søren"),
        ("〔Cae&sar, OE&uvre, ?@Que'?〕", "Cæsar, Œuvre, ¿Qué?"),
        ("〔Mais, c'est l'e'te' qu'il aime, garc,on〕", "Mais, c'est l'été qu'il aime, garçon"),
        ("〔Chopin's e'tude〕", "Chopin's étude"),
        ("〔訳注　〔e'te'〕 は夏〕", "〔訳注　été は夏〕"),
        ("〔二十分停車〕〔Yes, sir〕〔〕 cafe'", "〔二十分停車〕〔Yes, sir〕〔〕 cafe'"),
    ],
)
def test_aozora_composes_separated_accents(line, expected, read_corpus):
    header = (
        f"題名\n\n{'-' * 55}\n【テキスト中に現れる記号について】\n〔〕：アクセント分解された欧文をかこむ\n{'-' * 55}\n"
    )
    assert read_corpus("a.txt", f"{header}{line}\n") == [expected]


def test_aozora_keeps_brackets_without_accent_declaration(read_corpus):
    assert read_corpus("a.txt", "題名\n著者\n\n〔he's〕\n\n底本：「全集」\n青空文庫\n") == ["〔he's〕"]


def test_aozora_removes_title_after_leading_blank_lines(read_corpus):
    assert read_corpus("a.txt", "\n \n題名\n著者\n\n本文\n\n底本：「全集」\n青空文庫\n") == ["本文"]
    assert read_corpus("a.txt", "\n" * 20 + AOZORA) == read_corpus("a.txt", AOZORA)
