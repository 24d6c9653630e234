"""Word and sentence boundary detection with each tokenizer algorithm."""

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.pretrain.tasks.boundaries import BoundaryDetector

pytestmark = pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "unigram"])


def split_text(tokenizer, text, find_starts):
    """Tokenize `text`, split it at the indices from `find_starts`, and decode each part without white space."""
    token_ids = np.array(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
    parts = np.split(token_ids, find_starts(token_ids))
    return ["".join(tokenizer.decode(part.tolist()).split()) for part in parts if len(part)]


def test_word_start_mask_splits_words_and_punctuation(algorithm, tokenizers):
    tokenizer = Tokenizer.load(tokenizers[algorithm])
    detector = BoundaryDetector(tokenizer)
    words = split_text(
        tokenizer,
        "Unbelievably quixotic\nzebras (jumping) here",
        lambda token_ids: np.flatnonzero(detector.compute_word_start_mask(token_ids)),
    )
    assert [word for word in words if word] == ["Unbelievably", "quixotic", "zebras", "(", "jumping", ")", "here"]


def test_find_sentence_starts_splits_english(algorithm, tokenizers):
    sentences = ["It is 3.14, e.g. here.", "Is J. Smith in (the class)?", "Yes (it is.)", "The end"]
    tokenizer = Tokenizer.load(tokenizers[algorithm])
    actual = split_text(tokenizer, " ".join(sentences), BoundaryDetector(tokenizer).find_sentence_starts)
    assert actual == ["".join(sentence.split()) for sentence in sentences]


def test_find_sentence_starts_splits_japanese(algorithm, tmp_path):
    sentences = ["吾輩は猫である。", "「名前はまだ無い。」", "どこで生れたか見当がつかぬ。", "何でも"]
    (tmp_path / "a.txt").write_text("\n".join(sentences * 5), "utf-8")
    api.tokenizer(tmp_path / "a.txt", out=tmp_path / "tokenizer", set=[f"kind={algorithm}", "vocab_size=400"])
    tokenizer = Tokenizer.load(tmp_path / "tokenizer")
    assert split_text(tokenizer, "".join(sentences), BoundaryDetector(tokenizer).find_sentence_starts) == sentences
