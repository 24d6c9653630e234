"""Tokenizer training, and the sample that bounds its memory."""

import lzma
import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lexkiln import api
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep import tokenizer_sample, tokenizer_training
from lexkiln.errors import UserError
from support.runs import write_text_jsonl

JAPANESE = "バスでハスの花を見に行った。がかりのパンはハンと違う。吾輩は猫である。"


@given(st.text())
def test_bpe_round_trips_any_text(tokenizers, text):
    tokenizer = Tokenizer.load(tokenizers["bpe"])
    ids = tokenizer.document_tokenizer.encode(text).ids
    assert tokenizer.decode(ids) == text
    assert tokenizer.token_byte_lengths[ids].sum() == len(text.encode())


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
@pytest.mark.slow
def test_trained_tokenizer_has_requested_vocab_size(kind, tokenizers):
    assert len(AutoTokenizer.from_pretrained(tokenizers[kind])) == 701


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
@pytest.mark.slow
def test_train_tokenizer_is_deterministic(kind, corpus, tokenizers, tmp_path):
    api.tokenizer(corpus, out=tmp_path, set=[f"kind={kind}", "vocab_size=701"])
    assert Tokenizer.load(tmp_path).fingerprint == Tokenizer.load(tokenizers[kind]).fingerprint


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.slow
def test_trained_tokenizer_preserves_japanese_text(kind, lowercase, tmp_path):
    (tmp_path / "a.txt").write_text(JAPANESE * 20, "utf-8")
    api.tokenizer(
        tmp_path / "a.txt", out=tmp_path / "out", set=[f"kind={kind}", "vocab_size=2000", f"lowercase={lowercase}"]
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    assert encode("バス") != encode("ハス")
    assert encode("バス") == encode("ﾊﾞｽ") == encode(unicodedata.normalize("NFD", "バス"))
    unpunctuated_text = JAPANESE.replace("。", "") * 10 + "ぬ" * 150
    assert tokenizer.decode(encode(unpunctuated_text)) == unpunctuated_text
    assert tokenizer.decode(encode("吾輩鬱猫")).replace(" [UNK] ", "鬱") == "吾輩鬱猫"


@pytest.mark.slow
def test_wordpiece_maps_only_unseen_characters_to_unknown(shared, tmp_path):
    *train_paths, test_path = sorted((shared / "aozora/utf8").iterdir())
    api.tokenizer(*train_paths, out=tmp_path, set=["kind=wordpiece", "format=text"])
    tokenizer = Tokenizer.load(tmp_path)
    text = lzma.decompress(test_path.read_bytes()).decode()
    ids = tokenizer.backend_tokenizer.encode(text).ids
    known_characters = {
        "\r",
        "\n",
        *unicodedata.normalize("NFKC", "".join(lzma.decompress(path.read_bytes()).decode() for path in train_paths)),
    }
    assert ids.count(tokenizer.get_special_token_id("unk")) == sum(
        character not in known_characters for character in unicodedata.normalize("NFKC", text)
    )
    assert len(text) / len(ids) > 1.25


def test_tokenizer_command_rejects_existing_output(corpus, tokenizers):
    with pytest.raises(UserError, match="is not empty"):
        api.tokenizer(corpus, out=tokenizers["bpe"])


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
@pytest.mark.slow
def test_train_tokenizer_bounds_distinct_words_without_spaces(kind, tmp_path, monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("吾輩猫名前見当記憶人間書生種族", k=50)) for _ in range(2000)]
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", texts)
    samples = []

    def record_sample(*arguments):
        samples.append(tokenizer_sample.TextSample(*arguments))
        return samples[-1]

    monkeypatch.setattr(tokenizer_training, "TextSample", record_sample)
    monkeypatch.setattr(tokenizer_sample, "MAX_TRAINER_BYTES", 2e6)
    api.tokenizer(corpus, out=tmp_path / "out", set=[f"kind={kind}", "vocab_size=400"])
    (sample,) = samples
    pre_tokenizer = Tokenizer.load(tmp_path / "out").backend_tokenizer.pre_tokenizer
    words = {text[start:stop] for text in sample for _, (start, stop) in pre_tokenizer.pre_tokenize_str(text)}
    assert 1e6 < len("".join(words).encode()) * tokenizer_sample.TRAINER_BYTES_PER_BYTE <= 2e6
    assert 0.3 < sum(texts.index(text) < 1000 for text in sample) / len(list(sample)) < 0.7


def test_text_sample_keeps_text_with_few_distinct_words(tmp_path, monkeypatch):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["the", "name", "of", "a", "class"], k=50)) for _ in range(2000)]
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", texts)
    monkeypatch.setattr(tokenizer_sample, "MAX_TRAINER_BYTES", 2e6)
    assert sorted(tokenizer_sample.TextSample([[corpus]], CorpusReadConfig(), 1000, str.split)) == sorted(texts)


def test_text_sample_respects_sample_mb_when_size_is_underestimated(tmp_path, monkeypatch):
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", [f"document {index:090}" for index in range(3000)])
    monkeypatch.setattr(tokenizer_sample, "estimate_text_bytes", lambda file_range: 1)
    assert (
        90_000 < sum(map(len, tokenizer_sample.TextSample([[corpus]], CorpusReadConfig(), 0.1, str.split))) <= 110_000
    )
