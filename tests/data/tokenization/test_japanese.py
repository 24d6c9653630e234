"""BertJapaneseTokenizer, against transformers' own class."""

import random
import sys
import unicodedata

import numpy as np
import pytest
from transformers import AutoTokenizer

from lexkiln import api
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.tokenization.japanese import MAX_MECAB_CHARACTERS
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.pretrain.tasks.boundaries import BoundaryDetector
from support.japanese import JAPANESE_SENTENCES, generate_unicode_variants, write_japanese_tokenizer
from support.runs import write_text_jsonl

OPTIONS = {
    "unidic": {},
    "ipadic": {"mecab_kwargs": {"mecab_dic": "ipadic"}, "do_lower_case": True},
    "unnormalized": {"mecab_kwargs": {"normalize_text": False}},
    "character": {"subword_tokenizer_type": "character"},
    "basic": {"word_tokenizer_type": "basic"},
    "basic-lowercase": {"word_tokenizer_type": "basic", "do_lower_case": True, "never_split": ["U.S."]},
    "no-words": {"do_word_tokenize": False, "subword_tokenizer_type": "character"},
    "no-subwords": {"do_subword_tokenize": False},
}
FRAGMENTS = [
    *(variant for sentence in JAPANESE_SENTENCES for variant in generate_unicode_variants(sentence)),
    *" \n\t\r\u3000\x1c\x7f\u200b\u2028\u3099\ufffd㈱㍿①鬱🙂İΣßé한¨…ﾞ",
    *("U.S.", "Ｃａｆｅ\u0301", "3.14", "##", "x" * 101, "ガイド"),
]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_encode_matches_transformers_and_offsets_cover_the_text(name, tmp_path):
    reference = AutoTokenizer.from_pretrained(write_japanese_tokenizer(tmp_path / "source", **OPTIONS[name]))
    reference.add_tokens(["ガイド"])
    reference.save_pretrained(tmp_path / "extended")
    tokenizer = Tokenizer.load(tmp_path / "extended")
    tokenizer.save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == tokenizer.fingerprint
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 8)))
        encoding = tokenizer.document_tokenizer.encode(text)
        assert encoding.ids == reference.encode(text, add_special_tokens=False), repr(text)
        assert saved.encode(text) == reference.encode(text)
        covered = {index for start, stop in encoding.offsets for index in range(start, stop)}
        assert all(index in covered for index, character in enumerate(text) if character.isalnum() and character != "ﾞ")
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            assert fold_text(tokenizer.token_texts[token_id].strip()) in fold_text(text[start:stop]), repr(text)


def fold_text(text):
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


@pytest.mark.parametrize("word", ["バス", "ﾊﾞｽ", "ハ\u3099ス"])
def test_offsets_span_the_original_spelling(word, tmp_path):
    text = f"㈱ 先生は{word}で行く"
    tokenizer = Tokenizer.load(write_japanese_tokenizer(tmp_path))
    encoding = tokenizer.document_tokenizer.encode(text)
    start, stop = encoding.offsets[encoding.ids.index(tokenizer.backend_tokenizer.token_to_id("バス"))]
    assert text[start:stop] == word


@pytest.mark.slow
def test_encode_keeps_long_text_nul_and_spelled_special_tokens(tmp_path):
    tokenizer = Tokenizer.load(write_japanese_tokenizer(tmp_path))
    encode = tokenizer.document_tokenizer.encode
    long_text = "".join(JAPANESE_SENTENCES) * (MAX_MECAB_CHARACTERS // 25)
    assert encode(long_text).ids == AutoTokenizer.from_pretrained(tmp_path).encode(long_text, add_special_tokens=False)
    assert encode("猫\0犬").ids == encode("猫 犬").ids
    assert tokenizer.get_special_token_id("mask") not in encode("猫[MASK]犬").ids
    assert tokenizer.get_special_token_id("mask") in tokenizer.encode("猫[MASK]犬")


def test_fingerprint_depends_on_word_tokenizer_options(tmp_path):
    directories = [write_japanese_tokenizer(tmp_path / name, **options) for name, options in OPTIONS.items()]
    assert len({Tokenizer.load(directory).fingerprint for directory in directories}) == len(OPTIONS)


@pytest.mark.parametrize("executor", ["local", "ray"])
@pytest.mark.slow
def test_prepare_stores_the_ids_of_transformers(executor, tmp_path):
    texts = sorted({variant for sentence in JAPANESE_SENTENCES for variant in generate_unicode_variants(sentence)})
    directory = write_japanese_tokenizer(tmp_path / "tokenizer")
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", texts)
    api.prepare(corpus, out=tmp_path / "data", tokenizer=directory, set=[f"executor={executor}", "workers=2"])
    data = PreparedDataset(tmp_path / "data")
    actual = [ids.tolist() for split in ("train", "validation") for ids in data.open_split(split)]
    assert sorted(actual) == sorted(ids[1:] for ids in AutoTokenizer.from_pretrained(directory)(texts).input_ids)


@pytest.mark.parametrize("name", ["unidic", "character"])
def test_word_starts_follow_mecab(name, tmp_path):
    tokenizer = Tokenizer.load(write_japanese_tokenizer(tmp_path, **OPTIONS[name]))
    ids = np.array(tokenizer.encode("[CLS]猫と犬がデパートの前で寝る。[SEP]"))
    words = np.split(ids, np.flatnonzero(BoundaryDetector(tokenizer).compute_word_start_mask(ids))[1:])
    actual = [tokenizer.decode(word.tolist()).replace(" ", "") for word in words]
    assert actual == ["[CLS]", "猫", "と", "犬", "が", "デパート", "の", "前", "で", "寝る", "。", "[SEP]"]


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [("unidic", "unidic_lite", "unidic-lite"), ("ipadic", "ipadic", "ipadic"), ("ipadic", "fugashi", "ipadic")],
)
def test_load_names_the_missing_package(name, module, package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"pip install fugashi {package}"):
        Tokenizer.load(write_japanese_tokenizer(tmp_path, **OPTIONS[name]))


def test_load_rejects_unsupported_word_tokenizer(tmp_path):
    with pytest.raises(UserError, match="word_tokenizer_type=jumanpp is not supported"):
        Tokenizer.load(write_japanese_tokenizer(tmp_path, word_tokenizer_type="jumanpp"))
