"""Sliding windows, and the decoding of answer spans, dependency trees and lemmas."""

import networkx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lexkiln import api
from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.tokenization.input_template import compute_sliding_windows
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.finetune.config import TaskMetadata
from lexkiln.finetune.tasks.parsing.lemmatizer import Lemmatizer, build_lemma_lexicon
from lexkiln.finetune.tasks.parsing.mst import decode_mst
from lexkiln.finetune.tasks.question_answering import QuestionAnsweringTask
from lexkiln.models.config import BertConfig
from support.runs import write_text_jsonl

LEXICON_WORDS = [
    ("studies", "NOUN NNS", "study"),
    ("cats", "NOUN NNS", "cat"),
    ("Dogs", "NOUN NNS", "dog"),
    ("書い", "VERB カ行", "書く"),
    ("was", "AUX VBD", "be"),
    ("Paris", "PROPN NNP", "Paris"),
]


def create_squad_task(tokenizer, seq_len=24):
    return QuestionAnsweringTask(BertConfig(context=512), tokenizer, TaskMetadata(name="squad", seq_len=seq_len))


@given(st.integers(1, 500), st.integers(1, 60), st.integers(0, 200))
def test_sliding_windows_cover_every_token(length, window_size, overlap):
    windows = compute_sliding_windows(length, window_size, overlap)
    assert set().union(*windows) == set(range(length))
    assert max(map(len, windows)) <= window_size


@pytest.mark.slow
@given(st.integers(1, 200), st.integers(8, 40))
def test_split_into_windows_maps_every_token_index(tokenizers, length, seq_len):
    task = create_squad_task(Tokenizer.load(tokenizers["wordpiece"]), seq_len)
    token_ids = np.arange(1000, 1000 + length)
    sequences, token_indices = task.split_into_windows(token_ids, np.arange(length))
    assert np.concatenate([input_ids for input_ids, _ in sequences])[token_indices].tolist() == token_ids.tolist()
    assert max(len(input_ids) for input_ids, _ in sequences) <= seq_len


class OracleSpanModel:
    """A stub model whose logits are highest at the training targets of one encoded example."""

    def __init__(self, encoded_example):
        self.target_positions = encoded_example.targets["labels"].tolist()

    def compute_logits(self, hidden_states, lengths):
        window_logits = [torch.zeros(length, 2) for length in lengths]
        for logits, (start, end) in zip(window_logits, self.target_positions, strict=True):
            logits[start, 0] = 10.0
            logits[end, 1] = 10.0
        return torch.cat(window_logits)


@pytest.mark.parametrize("tokenizer_kind", ["bpe", "wordpiece", "unigram"])
def test_japanese_answer_spans_map_to_original_text(tokenizer_kind, tmp_path, subtests):
    words = ["バス", "ハス", "ﾊﾞｽ", "ｶﾊﾞ", "カハ\u3099", "ハ\u309aン", "ＡＢＣ", "東京", "㈱"]
    corpus = write_text_jsonl(tmp_path / "a.jsonl", [f"{word} {word}" for word in words] * 20)
    api.tokenizer(corpus, out=tmp_path / "tokenizer", set=[f"kind={tokenizer_kind}", "vocab_size=400"])
    task = create_squad_task(Tokenizer.load(tmp_path / "tokenizer").encoder_variant)
    context = " ".join(words * 3)
    for word in words:
        with subtests.test(word):
            start = context.rindex(word)
            example = SquadExample("", "1", "東京", context, (range(start, start + len(word)),))
            (encoded,) = task.encode_examples([example])
            (prediction,) = task._decode_predictions(OracleSpanModel(encoded), None, [encoded], [example])
            assert len(encoded.sequences) > 1
            assert (prediction["answer"], prediction["start"]) == (word, start)


def compute_best_tree_score(scores, root):
    """Return the score of the best tree whose root is the word `root`, according to networkx."""
    word_indices = range(len(scores))
    weight_offset = 100  # With positive weights, the maximum branching spans all words.
    graph = networkx.DiGraph()
    graph.add_node(root)
    graph.add_weighted_edges_from(
        (head, dependent, scores[dependent, head] + weight_offset)
        for dependent in word_indices
        for head in word_indices
        if dependent not in (head, root)
    )
    tree = networkx.maximum_branching(graph)
    return scores[root, root] + sum(scores[dependent, head] for head, dependent in tree.edges)


@given(st.integers(1, 8), st.integers(0, 10_000), st.booleans())
def test_decode_mst_returns_best_single_root_tree(word_count, seed, has_ties):
    scores = np.random.default_rng(seed).normal(size=(word_count, word_count)).round(0 if has_ties else 6)
    heads = decode_mst(scores).tolist()
    assert heads.count(0) == 1
    assert networkx.is_arborescence(networkx.DiGraph([(head, dependent) for dependent, head in enumerate(heads, 1)]))
    tree_score = sum(scores[dependent, head - 1 if head else dependent] for dependent, head in enumerate(heads))
    assert tree_score == pytest.approx(max(compute_best_tree_score(scores, root) for root in range(word_count)))


@pytest.mark.parametrize(
    ("form", "tag", "expected"),
    [
        ("ladies", "NOUN NNS", "lady"),
        ("Hats", "NOUN NNS", "hat"),
        ("泣い", "VERB カ行", "泣く"),
        ("was", "AUX VBP", "be"),
        ("Athens", "PROPN NNP", "Athens"),
        ("s", "NOUN NNS", "s"),
    ],
)
def test_lemmatizer_generalizes_to_unseen_words(form, tag, expected):
    assert Lemmatizer(build_lemma_lexicon(LEXICON_WORDS))(form, tag) == expected
