"""`tokenizer --extend`, extra special tokens, and weighted inputs."""

import itertools
import random
from collections import Counter

import pytest
import tokenizers as backends
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lexkiln import api
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.tokenizer_merges import learn_merges
from lexkiln.data_prep.tokenizer_sample import TextSample
from lexkiln.errors import UserError
from support.runs import write_text_jsonl

JAPANESE_WORDS = ["電車", "で", "学校", "に", "行きました", "。", "コーヒー", "を", "飲む", "、", " zqzq é’", "😂"]
NEW_TOKEN_COUNT = 30
# Latin letters, punctuation, symbols and emoji.
LATIN_TEXT = st.text(
    st.characters(max_codepoint=0x36F)
    | st.characters(min_codepoint=0x1E00, max_codepoint=0x1EFF)
    | st.characters(min_codepoint=0x2000, max_codepoint=0x2BFF)
    | st.sampled_from(JAPANESE_WORDS[-2:]).flatmap(st.sampled_from)
)


def build_sentencepiece_style_tokenizer():
    """Return a tokenizer like Mistral's: no pre-tokenizer, byte fallback, and added tokens outside the model."""
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "t", "に", "▁a", "▁at"]
    vocab = {token: index for index, token in enumerate(tokens)}
    model = backends.models.BPE(vocab, [("▁", "a"), ("▁a", "t")], unk_token="<unk>", byte_fallback=True)
    backend = backends.Tokenizer(model)
    backend.normalizer = backends.normalizers.Replace(" ", "▁")
    decoder_steps = [backends.decoders.Replace("▁", " "), backends.decoders.ByteFallback(), backends.decoders.Fuse()]
    backend.decoder = backends.decoders.Sequence(decoder_steps)
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(["<think>"])
    return Tokenizer(backend, {"eos": "</s>"}, chat_template="{{ messages[0].content }}")


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    return ["".join(rng.choices(JAPANESE_WORDS, k=20)) for _ in range(60)]


@pytest.fixture(scope="module")
def japanese_corpus(texts, tmp_path_factory):
    return write_text_jsonl(tmp_path_factory.mktemp("japanese") / "corpus.jsonl", texts)


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def extension(request, tokenizers, japanese_corpus, tmp_path_factory):
    """A tokenizer, its extension, and the extension's directory."""
    directory = tmp_path_factory.mktemp("extension")
    is_byte_level = request.param == "byte-level"
    original = Tokenizer.load(tokenizers["bpe"]) if is_byte_level else build_sentencepiece_style_tokenizer()
    original.save(directory / "original")
    settings = {"new_tokens": NEW_TOKEN_COUNT, "special_tokens": ["<|call|>"]}
    api.tokenizer(japanese_corpus, extend=directory / "original", out=directory / "extended", set=settings)
    return original, Tokenizer.load(directory / "extended"), directory / "extended"


def test_extend_keeps_old_ids_and_shortens_corpus(extension, texts):
    original, extended, directory = extension
    assert extended.is_extension_of(original)
    assert extended.vocab_size == original.vocab_size + NEW_TOKEN_COUNT + 1
    assert extended.encode("<|call|>") == [extended.vocab_size - 1]
    assert extended.chat_template == original.chat_template
    text = "".join(texts)
    token_ids = extended.encode(text)
    assert len(token_ids) < 0.7 * len(original.encode(text))
    assert extended.decode(token_ids) == text
    assert AutoTokenizer.from_pretrained(directory)(text).input_ids == token_ids


@given(LATIN_TEXT)
def test_extend_keeps_ids_of_latin_text(extension, text):
    original, extended, _ = extension
    text += "".join(JAPANESE_WORDS[-2:])  # These are frequent in the corpus.
    assert extended.encode(text) == original.encode(text)


def test_split_new_tokens_restores_original_ids(extension, texts):
    original, extended, _ = extension
    pieces_by_id = original.split_new_tokens(extended)
    text = "".join(texts[:5]) + "<|call|>"
    pieces = [piece for token_id in extended.encode(text) for piece in pieces_by_id.get(token_id, [token_id])]
    assert pieces == original.encode(text)


def test_extend_learns_latin_tokens_only_on_request(tokenizers, tmp_path):
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", ["a zqxjkzq and a zqxjkzq"])
    with pytest.raises(UserError, match="keep_latin=false"):
        api.tokenizer(corpus, extend=tokenizers["bpe"], out=tmp_path / "out")
    api.tokenizer(corpus, extend=tokenizers["bpe"], out=tmp_path / "out", set="keep_latin=false")
    assert len(Tokenizer.load(tmp_path / "out").encode(" zqxjkzq")) == 1


def learn_merges_by_recounting(words):
    """Yield BPE's merges, by counting all pairs again for each."""
    while True:
        counts = Counter(pair for word in words for pair in itertools.pairwise(word))
        pair = min(counts, key=lambda pair: (-counts[pair], pair), default=None)
        if counts[pair] < 2:
            return
        yield pair
        for word in words:
            for index in range(len(word)):
                if tuple(word[index : index + 2]) == pair:
                    word[index : index + 2] = ["".join(pair)]


@given(st.lists(st.text("abc", min_size=1, max_size=12), max_size=12))
def test_learn_merges_matches_recounting(words):
    merges = learn_merges(Counter(map(tuple, words)), lambda token: True)
    assert list(merges) == list(learn_merges_by_recounting(list(map(list, words))))


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_extra_special_tokens_count_toward_vocab_size(kind, corpus, tmp_path):
    overrides = [f"kind={kind}", "vocab_size=400", "special_tokens=<|user|>, <|end|>", "reserved_tokens=2"]
    api.tokenizer(corpus, out=tmp_path, set=overrides)
    text = "<|user|><|end|><|reserved_0|><|reserved_1|>"
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False) == [396, 397, 398, 399]
    assert max(Tokenizer.load(tmp_path).document_tokenizer.encode(text).ids) < 396


@pytest.mark.parametrize("sample_mb", [0.1, 1000])
def test_text_sample_follows_weights(sample_mb, tmp_path):
    file_groups = [
        [write_text_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {index:040}" for index in range(count)])]
        for name, count in [("large", 6000), ("small", 700)]
    ]
    counts = Counter(text[:5] for text in TextSample(file_groups, CorpusReadConfig(), sample_mb, str.split, [1, 3]))
    assert counts["small"] / counts.total() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    ("kind", "has_corpus", "override", "message"),
    [
        (None, True, "new_tokens=5", "needs --extend"),
        (None, True, "weights=1,2", "give one for each"),
        (None, True, "reserved_tokens=8000", "too small for 8000"),
        ("bpe", True, "vocab_size=900", "does not apply with --extend"),
        ("bpe", False, "new_tokens=5", "needs a corpus"),
        ("bpe", False, "special_tokens=a", "is the ordinary token"),
        ("wordpiece", True, "new_tokens=5", "only for BPE"),
    ],
)
def test_tokenizer_rejects_inconsistent_arguments(kind, has_corpus, override, message, corpus, tokenizers, tmp_path):
    inputs = [corpus] if has_corpus else []
    with pytest.raises(UserError, match=message):
        api.tokenizer(*inputs, extend=tokenizers[kind] if kind else None, out=tmp_path, set=override)
