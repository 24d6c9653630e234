"""The cleaning stages, individually and through `prepare`."""

import itertools
import json
import re
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln import api
from lexkiln.data_prep.cleaning import c4, gopher, normalization, pii, repetition, user_filter
from lexkiln.data_prep.cleaning.stage import DropDecision
from lexkiln.data_prep.config import CleanConfig
from lexkiln.data_prep.word_hashing import HashedWords, split_counting_words
from lexkiln.errors import UserError
from support.corpora import generate_prose, read_directory_contents, read_prepared_texts

ENGLISH = """The harbour was built in the last years of the century, and it soon became the busiest on the coast.
Ships came to it with timber from the north, and left again with salt, wool and dried fish.
When the railway arrived, much of that trade moved inland to the new market towns.
The fishermen stayed, although their boats grew fewer with every decade that passed.
Today visitors walk along the old wall to watch seals resting on the sand at low tide."""
JAPANESE = """その港は世紀の終わりごろに造られ、まもなく沿岸でいちばんにぎやかな場所になった。
船は北から材木を運んできて、塩や羊毛や干した魚を積んで帰っていった。
鉄道が通ると、商いの多くは内陸の新しい町へ移ってしまった。
漁師たちは残ったが、舟の数は年を追うごとに減っていった。
いまでは旅行者が古い堤を歩き、砂の上で休むアザラシを眺めている。"""
GERMAN = "Der Hafen wurde am Ende des Jahrhunderts gebaut und war bald der wichtigste an der ganzen Küste."


def get_drop_reason(results):
    (result,) = results
    return result.reason if isinstance(result, DropDecision) else None


@given(st.lists(st.text("abAB1 .-\né", max_size=30), min_size=1, max_size=5))
def test_matching_words_equal_regex_words(texts):
    words = HashedWords(texts, "matching")
    expected = [re.findall(r"\w+", text.lower()) for text in texts]
    all_words = list(itertools.chain(*expected))
    assert words.word_counts.tolist() == list(map(len, expected))
    assert words.lengths.tolist() == list(map(len, all_words))
    assert (
        len(set(zip(all_words, words.hashes.tolist(), strict=True)))
        == len(set(all_words))
        == len(set(words.hashes.tolist()))
    )


@given(st.lists(st.text() | st.text("aD1 ./:-'’,あア漢"), min_size=1, max_size=4))
def test_counting_words_cover_text_independently_of_batch(texts):
    words = HashedWords(texts, "counting")
    assert words.sum_per_document(words.lengths).tolist() == [len("".join(text.split())) for text in texts]
    assert words.hashes.tolist() == [
        word_hash for text in texts for word_hash in HashedWords([text], "counting").hashes.tolist()
    ]


def test_split_counting_words_reuses_only_result_for_same_texts():
    texts = ["one two", "three"]
    words = split_counting_words(texts)
    assert split_counting_words(list(texts)) is words
    del texts[0]
    assert split_counting_words(texts).word_counts.tolist() == [1]


def test_every_alphanumeric_character_is_matching_word():
    characters = [character for character in map(chr, range(0x10000, sys.maxunicode + 1)) if character.isalnum()]
    assert HashedWords([" ".join(characters)], "matching").word_counts.tolist() == [len(characters)]


def find_reference_repetition_reason(words):
    """Apply Gopher's n-gram rules with Python loops."""
    text = " ".join(words)
    for size, max_fraction in {2: 0.2, 3: 0.18, 4: 0.16}.items():
        counts = Counter(" ".join(words[start : start + size]) for start in range(len(words) - size + 1))
        for ngram, count in counts.most_common(1):
            if count > 1 and len(ngram) * count > max_fraction * len(text):
                return f"repetition_{size}_grams"
    for size in range(5, 11):
        ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
        character_count = 0
        index = 0
        while index < len(ngrams):
            if ngrams.index(ngrams[index]) < index:
                character_count += len("".join(ngrams[index]))
                index += size
            else:
                index += 1
        if character_count > (20 - size) / 100 * len(text):
            return f"repetition_{size}_grams"
    return None


def test_filter_repetition_matches_reference():
    rng = np.random.default_rng(0)
    documents = []
    for _ in range(300):
        words = [f"w{number}" for number in rng.integers(5000, size=rng.integers(20, 150))]
        passage = words[: rng.integers(2, 20)]
        for number in range(rng.integers(1, 5)):
            words += [f"x{number}", *passage]
        documents.append(words)
    results = repetition.filter_repetition(list(map(" ".join, documents)), Counter())
    actual = [get_drop_reason([result]) for result in results]
    assert actual == list(map(find_reference_repetition_reason, documents))
    assert len(set(actual)) > 5


@pytest.mark.parametrize(
    ("suffix", "expected"), [("\nMenu" * 8, "repetition_lines"), ("\n\nMenu" * 3, "repetition_paragraphs")]
)
def test_filter_repetition_drops_repeated_segments(suffix, expected):
    assert get_drop_reason(repetition.filter_repetition([generate_prose(0) + suffix], Counter())) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ENGLISH, None),
        (JAPANESE, None),
        (GERMAN * 5, None),
        (ENGLISH[:200], "gopher_short"),
        (JAPANESE[:60], "gopher_short"),
        (ENGLISH * 30, "gopher_long"),
        (JAPANESE * 100, None),
        ("a b of the " * 20, "gopher_word_length"),
        (ENGLISH + " #tag" * 20, "gopher_symbols"),
        ("• " + ENGLISH.replace("\n", "\n• "), "gopher_bullets"),
        (JAPANESE.replace("。", "…", 2), "gopher_ellipses"),
        (ENGLISH + " 1234" * 20, "gopher_few_letters"),
        ("新品 ブランド バッグ 財布 通販 激安 " * 20, "gopher_few_hiragana"),
        ("Cheap shoes for running, best prices, free shipping today for all new customers " * 5, "gopher_stop_words"),
    ],
    ids=lambda value: (value or "kept")[:20],
)
def test_filter_gopher_quality_returns_violated_rule(text, expected):
    assert get_drop_reason(gopher.filter_gopher_quality(CleanConfig(max_words=1000), [text], Counter())) == expected


def test_filter_c4_removes_boilerplate_lines():
    english_page = f"Home\nPlease enable JavaScript to go on.\n{ENGLISH}[12]\nRead our Privacy Policy here."
    japanese_page = f"第一章\n{JAPANESE}\n利用規約"
    edit_counts = Counter()
    assert list(c4.filter_c4([english_page, japanese_page], edit_counts)) == [ENGLISH, f"第一章\n{JAPANESE}"]
    assert edit_counts == {"lines_removed": 4}


def test_filter_c4_drops_placeholders_code_and_short_pages():
    pages = [ENGLISH + " Lorem ipsum", ENGLISH + " if (a) { b }", ENGLISH[:150], JAPANESE[:90]]
    reasons = [result.reason for result in c4.filter_c4(pages, Counter())]
    assert reasons == ["c4_lorem_ipsum", "c4_code", "c4_few_sentences", "c4_few_sentences"]


def test_filter_terminal_punctuation_keeps_only_sentences():
    assert list(c4.filter_terminal_punctuation([f"A heading of words\n{ENGLISH}\nMore..."], Counter())) == [ENGLISH]


def test_normalize_texts_keeps_voicing_marks():
    text = "\ufeffﾊﾞ ハ\u3099 Ａ\u200b \r\n  x\x00\u2028"
    assert list(normalization.normalize_texts("NFKC", [text, "\x00"], Counter())) == [
        "バ バ A\n  x",
        DropDecision("normalize_empty"),
    ]
    assert list(normalization.normalize_texts("NFC", [text], Counter())) == ["ﾊﾞ バ Ａ\n  x"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to a.b+c@mail.test.co.jp.", "Write to email@example.com."),
        ("連絡先はtaro@test.jpです", "連絡先はemail@example.comです"),
        ("'x@a.org','y@b.org'", "'email@example.com','email@example.com'"),
        ("hans.müller@bücher.de ann.@test.ne.jp", "email@example.com email@example.com"),
        ("from 8.8.4.4:53, then 9.9.9.9.", "from 192.0.2.1:53, then 192.0.2.1."),
        ("at [2606:4700::1111]:80", "at [2001:db8::1]:80"),
        *(
            (text, text)
            for text in ["@handle.name", "127.0.0.1 10.0.0.1", "v1.2.3.4 1.2.3.4.5 999.1.1.1", "2019:12:30 a::b"]
        ),
    ],
)
def test_mask_addresses_replaces_only_emails_and_public_ips(text, expected):
    assert pii.mask_addresses([text], Counter()) == [expected]


def test_web_recipe_reports_every_dropped_document(prepare, tmp_path):
    texts = [ENGLISH + " Ask ann@test.org.", JAPANESE, f"{GERMAN} udo@test.de", "It is too short to keep.", ""]
    result = prepare([*texts, texts[0]], recipe="web")
    assert result["dropped"] == {"language": 2, "gopher_short": 1, "duplicate_exact": 1, "empty": 1}
    assert read_prepared_texts(tmp_path / "out") == [ENGLISH + " Ask email@example.com."]
    report = api.inspect(tmp_path / "out")
    assert [(name, stage["documents_in"]) for name, stage in report["stages"].items()][:4] == [
        *(("read", 6), ("normalize", 5), ("language", 5), ("repetition", 3))
    ]
    assert report["stages"]["gopher"]["dropped"]["gopher_short"] == {
        "documents": 1,
        "bytes": 24,
        "samples": [{"place": f"{tmp_path}/in.jsonl, line 4", "detail": "", "excerpt": texts[3]}],
    }
    (row,) = api.inspect(tmp_path / "out", dropped="der hafen")["documents"]
    assert (row["detail"], row["excerpt"]) == ("de", f"{GERMAN} email@example.com")


def test_japanese_recipe_keeps_only_japanese(prepare, tmp_path):
    prepare([ENGLISH, JAPANESE, GERMAN, "It is too short to keep.", ""], recipe="Japanese")
    assert read_prepared_texts(tmp_path / "out") == [JAPANESE]


def test_prepare_enforces_max_drop_fraction(prepare, tmp_path):
    texts = [ENGLISH, *(f"Short text {number}" for number in range(30))]
    with pytest.raises(UserError, match=r"the gopher stage would drop 30 of 31 documents \(gopher_short 30\)"):
        prepare(texts, "clean.gopher=true")
    with pytest.raises(UserError, match="is not prepared data"):
        api.inspect(tmp_path / "out")
    assert prepare(texts, "clean.gopher=true", "max_drop_fraction=1")["documents_out"] == 1


KEEP_OR_REWRITE_FILTER = "def keep(text):\n    return text.upper() if 'loud' in text else 'spam' not in text\n"


@pytest.fixture
def filter_path(tmp_path):
    path = tmp_path / "custom_filter.py"
    path.write_text(KEEP_OR_REWRITE_FILTER)
    return path


def test_user_filter_keeps_drops_and_rewrites(prepare, filter_path, tmp_path):
    assert prepare(["loud one", "spam", "calm"], f"clean.filter={filter_path}:keep")["dropped"] == {"filter": 1}
    assert read_prepared_texts(tmp_path / "out") == ["LOUD ONE", "calm"]


def test_prepare_rejects_modified_user_filter(prepare, filter_path, tmp_path):
    prepare(["loud one", "spam", "calm"], f"clean.filter={filter_path}:keep")
    expected = read_directory_contents(tmp_path / "out")
    filter_path.write_text("def keep(text):\n    pass\n")
    with pytest.raises(UserError, match="the filter's file"):
        prepare(["loud one", "spam", "calm"], f"clean.filter={filter_path}:keep")
    assert read_directory_contents(tmp_path / "out") == expected


def test_user_filter_error_names_location(prepare, filter_path):
    filter_path.write_text("def keep(text):\n    pass\n")
    with pytest.raises(UserError, match=r"in.jsonl, line 1: the filter keep failed.*returned NoneType"):
        prepare(["calm"], f"clean.filter={filter_path}:keep")


def test_user_filter_ignores_stale_imported_module(prepare, filter_path, monkeypatch):
    stale_module = SimpleNamespace(__file__=str(filter_path.resolve()), keep=lambda text: True)
    monkeypatch.setitem(sys.modules, filter_path.stem, stale_module)
    assert prepare(["loud one", "spam", "calm"], f"clean.filter={filter_path}:keep")["dropped"] == {"filter": 1}
    assert sys.modules[filter_path.stem] is stale_module


def test_user_filter_rejects_file_modified_before_worker_loads_it(filter_path):
    stage = user_filter.UserFilter(f"{filter_path}:keep")
    filter_path.write_text("def keep(text):\n    return True\n")
    user_filter._load_function.cache_clear()  # A new worker process has not loaded the file.
    with pytest.raises(UserError, match="was modified while it was in use"):
        list(stage(["spam"], Counter()))


def test_decontaminate_drops_documents_that_overlap_evaluation_set(prepare, tmp_path):
    question = "Which king built the bridge over the river in 1204?"
    lines = ENGLISH.split("\n")
    (tmp_path / "task").mkdir()
    (tmp_path / "task/dev.tsv").write_text(f"sentence\tlabel\n{lines[0]}\t1\nToo short to count.\t0\n")
    (tmp_path / "task/train.tsv").write_text(f"sentence\tlabel\n{lines[1]}\t1\n")
    (tmp_path / "qa.json").write_text(
        json.dumps({"data": [{"context": JAPANESE, "qas": [{"question": question}]}]}, indent=1)
    )
    (tmp_path / "task/reviews.txt").write_text("it does n't take long to see where this film goes")
    quoted_words = lines[0].upper().split()[2:15]
    contaminated = [f"x {' '.join(quoted_words)} y", f"Quiz: {question}", "昔" + JAPANESE[45:75]]
    contaminated.append("It doesn't take long to see where this film goes.")
    clean = [" ".join(quoted_words[1:]), lines[1], "Too short to count. " * 3, question.replace("1204", "1300")]
    result = prepare(contaminated + clean, f"decontaminate={tmp_path}/task,{tmp_path}/qa.json")
    assert result["dropped"] == {"contamination": 4}
    assert read_prepared_texts(tmp_path / "out") == sorted(clean)


@pytest.mark.slow
def test_web_recipe_prepares_public_crawl(shared, prepare, tmp_path):
    web = prepare(shared / "web", recipe="web")
    assert web["documents_in"] == 1000 + 10 + 22 + 1
    assert 0.6 < web["documents_out"] / web["documents_in"] < 0.85


@pytest.mark.slow
def test_japanese_recipe_prepares_aozora_books(shared, prepare, tmp_path):
    assert prepare(shared / "aozora/utf8", recipe="japanese", out="books")["documents_out"] == 14
    assert not re.search("《|［＃|\\[#|底本|青空文庫", "".join(read_prepared_texts(tmp_path / "books")))
    prepare(shared / "aozora/sjis", "encoding=cp932", recipe="japanese", out="one")
    assert read_prepared_texts(tmp_path / "one")[0] in read_prepared_texts(tmp_path / "books")
