"""`evaluate` on few-shot tasks, and the model for lm-evaluation-harness, compared with that harness's own model."""

import json

import pytest
import torch
import transformers

from lexkiln import api
from lexkiln.errors import UserError
from support.few_shot import QUESTIONS, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def export(tokenizers, tmp_path_factory):
    """A random Llama with large weights, so that its predictions depend on the context."""
    directory = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers["bpe"])
    tokenizer.save_pretrained(directory)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=80, initializer_range=0.2, **sizes, **token_ids
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def harness_models(export):
    """lexkiln's model for lm-evaluation-harness, and the harness's own."""
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lexkiln.inference.lm_eval_model import LexkilnLM

    return LexkilnLM(str(export), device="cpu"), huggingface.HFLM(str(export), device="cpu", dtype="float32")


def build_instances(request_type, arguments):
    from lm_eval.api.instance import Instance

    return [Instance(request_type, {}, item, index) for index, item in enumerate(arguments)]


def test_evaluate_multiple_choice_reports_scores_of_transformers(export, tmp_path):
    data = write_jsonl(tmp_path / "quiz.jsonl", QUESTIONS)
    result = api.evaluate("Multiple_Choice", model=export, data=data, out=tmp_path / "out")
    predictions = list(map(json.loads, (tmp_path / "out" / "predictions.jsonl").read_text().splitlines()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    correct_count = 0
    for row, prediction in zip(QUESTIONS, predictions, strict=True):
        prompt = f"Question: {row['question']}\nAnswer:"
        expected = []
        for choice in row["choices"]:
            input_ids = torch.tensor([tokenizer.encode(f"{prompt} {choice}")])
            labels = input_ids.masked_fill(torch.arange(input_ids.shape[1]) < len(tokenizer.encode(prompt)), -100)
            expected.append(-model(input_ids, labels=labels).loss.item() * int((labels >= 0).sum()))
        assert prediction["loglikelihoods"] == pytest.approx(expected, abs=1e-3)
        correct_count += expected[row["answer"]] == max(expected)
    assert (result["task"], result["examples"], result["shots"]) == ("multiple-choice", 5, 0)
    assert result["metrics"]["accuracy"] == correct_count / 5
    assert "truncated" not in result
    assert api.evaluate("multiple-choice", model=export, data=data, set="shots=4")["truncated"] == {"dev": 5}


def test_evaluate_rejects_encoder_and_non_finite_model(export, trained, tmp_path):
    data = write_jsonl(tmp_path / "quiz.jsonl", QUESTIONS)
    with pytest.raises(UserError, match="the task multiple-choice needs a GPT"):
        api.evaluate("multiple-choice", model=trained("bert-tiny"), data=data)
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    model.save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(export).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="not finite"):
        api.evaluate("multiple-choice", model=tmp_path / "model", data=data)


def test_harness_model_loglikelihoods_match_harness(harness_models, paragraphs):
    long_text = " ".join(paragraphs[:8])
    pairs = [("The class", " object"), ("The class ", "name"), ("", "A loop"), (long_text, " of the type")]
    actual, expected = (model.loglikelihood(build_instances("loglikelihood", pairs)) for model in harness_models)
    assert actual == [(pytest.approx(value, abs=1e-3), is_greedy) for value, is_greedy in expected]
    texts = build_instances("loglikelihood_rolling", [(long_text,), ("A name",)])
    actual, expected = (model.loglikelihood_rolling(texts) for model in harness_models)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_harness_model_generation_matches_harness(harness_models, paragraphs):
    prompts = ["The class", "A", " ".join(paragraphs[:8])]
    arguments = [(prompt, {"until": stop, "max_gen_toks": 12}) for prompt in prompts for stop in (["\n\n"], ["e", "t"])]
    actual, expected = (model.generate_until(build_instances("generate_until", arguments)) for model in harness_models)
    assert actual == expected
    assert len(actual[1]) < len(actual[0])
    sampled = build_instances("generate_until", [("A", {"until": [], "max_gen_toks": 8, "temperature": 1.0})] * 3)
    assert len(set(harness_models[0].generate_until(sampled))) == 3
    with pytest.raises(UserError, match="num_beams=4"):
        harness_models[0].generate_until(build_instances("generate_until", [("A", {"until": [], "num_beams": 4})]))
