"""Training, prediction and export with tokenizers that differ in how they split words and encode spaces."""

import json
import random

import pytest
import tokenizers as tokenizers_library
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers

from lexkiln import api
from lexkiln.data.labeled.token_classification import TaggedSentence
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.finetune.config import TaskMetadata
from lexkiln.finetune.tasks.token_classification import TokenClassificationTask
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from support.japanese import JAPANESE_SENTENCES, generate_unicode_variants, write_japanese_tokenizer
from support.runs import make_pretrain_kwargs, write_text_jsonl
from support.tasks import CONVERGENCE_OVERRIDES, FP32_CPU_OVERRIDES

pytestmark = pytest.mark.slow

WORDS = ("class", "of", "the", "object")
# The normalizer and the pre-tokenizer for each method of encoding spaces.
SPACE_HANDLING = {
    "byte-level": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "sequence": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(False)])),
    "normalizer": (normalizers.Sequence([normalizers.Prepend("Ġ"), normalizers.Replace(" ", "Ġ")]), None),
    "metaspace": (None, pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")),
}


def encode_words(tokenizer, trained):
    """Return a tagger's tokenizer, its input ids for WORDS, and the index of each word's first token."""
    model_config = PretrainedModelSource(trained("gpt-tiny")).config
    task = TokenClassificationTask(model_config, tokenizer, TaskMetadata(name="pos", seq_len=31))
    (encoded,) = task.encode_examples([TaggedSentence(("",) * len(WORDS), WORDS, None)])
    return task.tokenizer, encoded.sequences[0][0].tolist(), encoded.token_indices.tolist()


@pytest.mark.parametrize("space_handling", SPACE_HANDLING)
def test_tagging_ids_match_exported_tokenizer_on_words_and_text(space_handling, tokenizers, trained, tmp_path):
    backend_tokenizer = tokenizers_library.Tokenizer.from_file(str(tokenizers["bpe"] / "tokenizer.json"))
    backend_tokenizer.normalizer, backend_tokenizer.pre_tokenizer = SPACE_HANDLING[space_handling]
    tokenizer, input_ids, first_token_indices = encode_words(
        Tokenizer(backend_tokenizer, {"eos": "<|endoftext|>"}), trained
    )
    tokenizer.save(tmp_path)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    first_token_ids = [input_ids[index] for index in first_token_indices]
    assert hf_tokenizer.convert_ids_to_tokens(first_token_ids) == [f"Ġ{word}" for word in WORDS]
    assert hf_tokenizer(list(WORDS), is_split_into_words=True).input_ids == input_ids
    assert hf_tokenizer(" ".join(WORDS)).input_ids == input_ids
    assert encode_words(Tokenizer.load(tmp_path), trained)[1] == input_ids


def test_tagging_keeps_ids_of_version_1_tokenizer(tokenizers, trained, tmp_path):
    source = Tokenizer.load(tokenizers["bpe"])
    Tokenizer(source.backend_tokenizer, source.special_tokens_map, is_version_1=True).save(tmp_path)
    assert encode_words(Tokenizer.load(tmp_path), trained)[1] == source.encode(" ".join(WORDS))


@pytest.fixture(scope="module")
def japanese_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("japanese")
    rng = random.Random(0)
    texts = ["".join(rng.choices(JAPANESE_SENTENCES, k=8)) for _ in range(60)]
    tokenizer = write_japanese_tokenizer(root / "tokenizer")
    api.prepare(write_text_jsonl(root / "corpus.jsonl", texts), out=root / "data", tokenizer=tokenizer)
    return root / "data"


@pytest.fixture(scope="module")
def japanese_model(japanese_data):
    root = japanese_data.parent
    api.pretrain(**make_pretrain_kwargs("bert-tiny", japanese_data, root / "run", "objective.whole_words=true"))
    api.export(root / "run", out=root / "model")
    return root / "model"


@pytest.mark.parametrize("recipe", ["bert-tiny", "modernbert-tiny"])
def test_japanese_export_fill_mask_matches_transformers(recipe, japanese_data, tmp_path):
    api.pretrain(**make_pretrain_kwargs(recipe, japanese_data, tmp_path / "run", "objective.whole_words=true"))
    api.export(tmp_path / "run", out=tmp_path / "model")
    text = "先生はﾊﾞｽで[MASK]へ行きました。"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs.input_ids[0, 1:-1].tolist() == Tokenizer.load(japanese_data).encode(text)
    with torch.no_grad():
        logits = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model")(**inputs).logits
    expected = logits[inputs.input_ids == tokenizer.mask_token_id][0, : len(tokenizer)].softmax(0).topk(5).values
    (prediction,) = api.predict(tmp_path / "model", text)["predictions"]
    assert [candidate["score"] for candidate in prediction["candidates"]] == pytest.approx(expected.tolist(), abs=1e-5)


def test_japanese_answers_are_spans_of_original_text(japanese_model, tmp_path):
    rng = random.Random(0)
    (tmp_path / "data").mkdir()
    for split, example_count in (("train", 160), ("dev", 20)):
        paragraphs = []
        for index in range(example_count):
            prefix = rng.choice(generate_unicode_variants("学生がデパートでパンと" + "猫と" * rng.randint(0, 4)))
            answer = rng.choice(generate_unicode_variants("バス"))
            question = {"id": str(index), "question": "猫", "answers": [{"text": answer, "answer_start": len(prefix)}]}
            paragraphs.append({"context": f"{prefix}{answer}の前で寝る{split}{index}", "qas": [question]})
        (tmp_path / f"data/{split}.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    api.finetune(
        "squad",
        model=japanese_model,
        data=tmp_path / "data",
        out=tmp_path / "run",
        set=[*FP32_CPU_OVERRIDES, *CONVERGENCE_OVERRIDES],
    )
    actual = json.loads((tmp_path / "run/predictions/dev.json").read_text("utf-8"))
    assert list(actual.values()) == [paragraph["qas"][0]["answers"][0]["text"] for paragraph in paragraphs]
