"""The fast tokenizer libraries, against `tokenizers`."""

import functools

import pytest
import tokenizers as reference
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lexkiln import api
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep import batch_tokenizer
from lexkiln.data_prep.batch_tokenizer import BatchTokenizer, can_use_fast_path
from support.runs import write_text_jsonl

edge_case_texts = st.text(" \n\t\r'sSt1.aé漢バ\u3099\u00a0", min_size=1)


@functools.cache
def load_fast_and_reference(directory):
    fast_tokenizer = BatchTokenizer(Tokenizer.load(directory).document_tokenizer_json, use_fast_path=True)
    reference_tokenizer = reference.Tokenizer.from_file(str(directory / "tokenizer.json"))
    reference_tokenizer.encode_special_tokens = True  # A special token that a document spells out stays text.
    return fast_tokenizer, reference_tokenizer


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
@settings(max_examples=300)
@given(st.lists(st.text(min_size=1) | edge_case_texts, min_size=1, max_size=4))
@example(["a\U000323b0's", "b"])  # This kanji is new in Unicode 17.
@example(["a" * 250 + "\nthe class", "the", "aéa\nclass\n\n", "\x01"])
@example(["[PAD]", "a <|endoftext|>"])
@pytest.mark.slow
def test_fast_path_matches_reference_ids(kind, tokenizers, texts):
    fast_tokenizer, reference_tokenizer = load_fast_and_reference(tokenizers[kind])
    expected = [reference_tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    ids, lengths = fast_tokenizer.encode([text.encode() for text in texts])
    assert ids.tolist() == [token_id for row in expected for token_id in row]
    assert lengths.tolist() == list(map(len, expected))


def test_can_use_fast_path_rejects_mismatching_library(tokenizers, monkeypatch):
    tokenizer_json = Tokenizer.load(tokenizers["bpe"]).document_tokenizer_json
    assert can_use_fast_path(tokenizer_json, [b"some text"])
    encode = batch_tokenizer._FastBpe.encode
    monkeypatch.setattr(
        batch_tokenizer._FastBpe,
        "encode",
        lambda self, texts, fallback: encode(self, [text.strip() for text in texts], fallback),
    )
    assert not can_use_fast_path(tokenizer_json, [b"some text "])


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_encode_treats_special_token_in_document_as_text(kind, tokenizers):
    tokenizer = Tokenizer.load(tokenizers[kind])
    text = "a <|endoftext|> b [MASK] [SEP][CLS]"
    ids, _ = BatchTokenizer(tokenizer.document_tokenizer_json, use_fast_path=kind != "unigram").encode([text.encode()])
    assert not set(ids.tolist()) & tokenizer.special_ids
    assert tokenizer.decode(ids.tolist()).replace(" ", "") == text.replace(" ", "")


def test_can_use_fast_path_accepts_bilingual_wordpiece(paragraphs, tmp_path):
    japanese = ["吾輩は猫である。名前はまだ無い。", "Pythonのクラスは3つ\nthe classとﾊﾞ", "naïve café"]
    api.tokenizer(
        write_text_jsonl(tmp_path / "a.jsonl", paragraphs[:200] + japanese * 20),
        out=tmp_path / "t",
        set=["kind=wordpiece"],
    )
    sample = [text.encode() for text in japanese + paragraphs[150:300]]
    assert can_use_fast_path(Tokenizer.load(tmp_path / "t").document_tokenizer_json, sample)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"])
@pytest.mark.slow
def test_can_use_fast_path_accepts_published_bert_tokenizers(name, shared):
    characters = [chr(code) for code in range(0, 0x20000, 5) if not 0xD800 <= code < 0xE000]
    assert can_use_fast_path(
        Tokenizer.load(name).document_tokenizer_json,
        [f"a{character}b {character}".encode() for character in characters],
    )
