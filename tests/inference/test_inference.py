"""Generation, perplexity and mask filling with pre-trained models."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lexkiln import api
from lexkiln.data.sampling import batch_by_token_budget
from lexkiln.errors import UserError
from lexkiln.inference.perplexity import iter_perplexity_windows
from support.runs import write_text_jsonl

TOKENIZER_VOCAB_SIZE = 701


class ExportedGpt(NamedTuple):
    directory: Path
    hf_model: Any
    hf_tokenizer: Any


@pytest.fixture(scope="module", params=[("gpt-tiny", "model.kv_heads=2"), ("gpt2-tiny",)], ids=" ".join)
def exported_gpt(request, trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    api.export(trained(*request.param, "train.steps=60", "optimizer.lr=0.01"), out=directory)
    return ExportedGpt(
        directory,
        transformers.AutoModelForCausalLM.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )


@pytest.mark.slow
def test_greedy_generation_matches_transformers(exported_gpt):
    directory, hf_model, hf_tokenizer = exported_gpt
    hf_inputs = hf_tokenizer("The class of", return_tensors="pt")
    expected_ids = hf_model.generate(**hf_inputs, max_new_tokens=20, do_sample=False)[0]
    result = api.generate(directory, prompt="The class of", set=["temperature=0", "max_new_tokens=20"])
    assert len(result["ids"]) > 3
    assert result["text"] == hf_tokenizer.decode(expected_ids, skip_special_tokens=True)


def generate_long_sample(model, seed):
    return api.generate(model, prompt="word " * 40, set=[f"seed={seed}", "max_new_tokens=70", "top_k=5"])["ids"]


@pytest.mark.slow
def test_generate_is_deterministic_given_seed(trained):
    model = trained("gpt2-tiny")
    assert generate_long_sample(model, 1) == generate_long_sample(model, 1) != generate_long_sample(model, 2)


@pytest.mark.slow
def test_generate_continues_beyond_context_length(trained):
    assert len(generate_long_sample(trained("gpt2-tiny"), 1)) == 70


@pytest.mark.slow
def test_generate_never_samples_padding_ids(trained):
    token_ids = api.generate(trained("gpt-tiny", "model.vocab_size=4000"), set=["top_k=0", "temperature=5"])["ids"]
    assert len(token_ids) > 20
    assert max(token_ids) < TOKENIZER_VOCAB_SIZE


@pytest.mark.slow
def test_generate_rejects_encoder(trained):
    with pytest.raises(UserError, match="generate needs a GPT"):
        api.generate(trained("bert-tiny"))


@given(st.lists(st.integers(1, 30), max_size=30), st.integers(1, 25))
def test_batch_by_token_budget_fills_batches_in_order(lengths, max_tokens):
    batches = list(batch_by_token_budget(iter(lengths), int, max_tokens))
    assert [length for batch in batches for length in batch] == lengths
    assert all(len(batch) == 1 or 0 < sum(batch) <= max_tokens for batch in batches)
    assert all(sum(batches[index - 1]) + batches[index][0] > max_tokens for index in range(1, len(batches)))


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 12))
def test_perplexity_windows_score_every_token_once(token_count, window, stride):
    windows = list(iter_perplexity_windows(np.arange(token_count + 1), window, min(stride, window)))
    scored_ids = [token_id for token_ids, scored_count in windows for token_id in token_ids[-scored_count:]]
    assert scored_ids == list(range(1, token_count + 1))
    assert {len(token_ids) - 1 for token_ids, _ in windows} == {min(window, token_count)}


@pytest.mark.slow
def test_perplexity_matches_token_by_token_transformers_loss(exported_gpt, tmp_path):
    directory, hf_model, hf_tokenizer = exported_gpt
    texts = ["The class of a name is bound in the block, and 猫 is not.", "Short."]
    window = 6
    losses = []
    for text in texts:
        token_ids = [hf_tokenizer.eos_token_id, *hf_tokenizer(text).input_ids]
        for index in range(1, len(token_ids)):
            logits = hf_model(torch.tensor([token_ids[max(0, index - window) : index]])).logits[0, -1]
            losses.append(-logits.log_softmax(0)[token_ids[index]].item())
    data = write_text_jsonl(tmp_path / "a.jsonl", texts)
    result = api.evaluate("perplexity", model=directory, data=data, set=[f"window={window}", "stride=1"])
    assert (result["examples"], result["tokens"], result["window"], result["stride"]) == (2, len(losses), window, 1)
    assert result["metrics"]["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    expected_bits_per_byte = sum(losses) / math.log(2) / len("".join(texts).encode())
    assert result["metrics"]["bits_per_byte"] == pytest.approx(expected_bits_per_byte, rel=1e-4)


@pytest.mark.slow
def test_perplexity_uses_validation_split_of_prepared_data(trained, prepared, tmp_path):
    documents = api.inspect(prepared["bpe"], documents="all")["documents"]
    texts = [document["text"] for document in documents if document["split"] == "validation"]
    expected = api.evaluate("perplexity", model=trained("gpt-tiny"), data=write_text_jsonl(tmp_path / "a.jsonl", texts))
    assert api.evaluate("perplexity", model=trained("gpt-tiny"), data=prepared["bpe"]) == expected


@pytest.mark.slow
def test_perplexity_rejects_data_prepared_with_other_tokenizer(trained, prepared):
    with pytest.raises(UserError, match="was not prepared with the tokenizer of"):
        api.evaluate("perplexity", model=trained("gpt-tiny"), data=prepared["unigram"])


@pytest.mark.slow
def test_fill_mask_accepts_any_mask_spelling(trained):
    expected = api.predict(trained("bert-tiny"), "a [MASK] of [MASK]")["predictions"]
    actual = api.predict(trained("bert-tiny"), "a <mask> of [mask]")["predictions"]
    assert [row["mask"] for row in expected] == [1, 2]
    assert [row["candidates"] for row in actual] == [row["candidates"] for row in expected]


@pytest.mark.slow
def test_fill_mask_rejects_text_without_mask(trained):
    with pytest.raises(UserError, match=r"there is no \[MASK\]"):
        api.predict(trained("bert-tiny"), "nothing to fill")
