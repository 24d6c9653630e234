"""Compares the task heads of each model family, and their inputs, with those of transformers."""

import pytest
import torch
import transformers

from lexkiln import api
from lexkiln.data.labeled.multiple_choice import MultipleChoiceExample
from lexkiln.data.labeled.squad import SquadExample
from lexkiln.data.labeled.text_classification import LabeledText
from lexkiln.data.labeled.token_classification import TaggedSentence
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.distributed.mesh import Mesh
from lexkiln.finetune.config import TaskInferenceConfig
from lexkiln.finetune.evaluation import load_finetuning_task
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from support.tasks import SHORT_RUN_OVERRIDES

pytestmark = pytest.mark.slow

IGNORE_INDEX = -100
COMMON_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 45,
    "vocab_size": 703,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
CONFIG_BY_FAMILY = {
    "GPT2": {},
    "Llama": {"num_key_value_heads": 2},
    "Qwen3": {"num_key_value_heads": 2, "head_dim": 8},
    "Bert": {},
    "Roberta": {},
    "XLMRoberta": {},
    "DistilBert": {"hidden_dim": 45},
    "Albert": {"embedding_size": 8},
    "ModernBert": {"cls_token_id": 2, "sep_token_id": 3, "classifier_pooling": "mean"},
}
EXAMPLE_BY_HEAD = {
    "SequenceClassification": LabeledText("", ("the first text", "and a second"), "I-B"),
    "TokenClassification": TaggedSentence(("",) * 4, ("an", "unbelievable", "name", "."), ("O", "B-B", "I-B", "O")),
    "QuestionAnswering": SquadExample("", "1", "what is it?", "it is a name for the class", (range(8, 12),)),
}


def create_hf_model(family, head):
    """Return a small transformers model. All parameters are perturbed, so that biases and norms affect the loss."""
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}For{head}")
    label_config = {} if head == "QuestionAnswering" else {"id2label": {0: "O", 1: "I-B", 2: "B-B"}}
    model = model_class(model_class.config_class(**COMMON_CONFIG, **CONFIG_BY_FAMILY[family], **label_config)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    return model


def convert_to_hf_inputs(inputs, head, uses_token_type_ids):
    """Convert a packed batch of one example to the keyword arguments of a transformers model."""
    labels = inputs["labels"]
    hf_inputs = {"input_ids": inputs["input_ids"][None]}
    if uses_token_type_ids:
        hf_inputs["token_type_ids"] = inputs["token_type_ids"][None]
    if head == "QuestionAnswering":
        return hf_inputs | {"start_positions": labels[:, 0], "end_positions": labels[:, 1]}
    if head == "TokenClassification":
        labels = torch.full_like(inputs["input_ids"], IGNORE_INDEX).index_put((inputs["output_indices"],), labels)[None]
    return hf_inputs | {"labels": labels}


@pytest.mark.parametrize("head", EXAMPLE_BY_HEAD)
@pytest.mark.parametrize("family", CONFIG_BY_FAMILY)
def test_task_head_loss_matches_transformers_before_and_after_export(family, head, tokenizers, tmp_path):
    hf_model = create_hf_model(family, head)
    hf_model.save_pretrained(tmp_path / "original")
    Tokenizer.load(tokenizers["wordpiece"]).save(tmp_path / "original")
    source = PretrainedModelSource(tmp_path / "original")
    task = load_finetuning_task(source, None, TaskInferenceConfig())
    batch = task.build_batch(task.encode_examples([EXAMPLE_BY_HEAD[head]]), 1)
    hf_inputs = convert_to_hf_inputs(batch.inputs, head, getattr(source.config, "segments", 0))
    loss = (source.load_model(Mesh())(**batch.inputs)["loss"] / batch.counts["loss"]).item()
    assert loss == pytest.approx(hf_model(**hf_inputs).loss.item(), abs=1e-4)

    api.export(tmp_path / "original", out=tmp_path / "export")
    exported_model, loading_info = type(hf_model).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading_info.values())
    assert exported_model.config.id2label == hf_model.config.id2label
    assert loss == pytest.approx(exported_model(**hf_inputs).loss.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "Albert", "ModernBert"])
def test_choice_head_loss_matches_transformers_before_and_after_export(family, tokenizers, tmp_path):
    hf_model = create_hf_model(family, "MultipleChoice")
    hf_model.save_pretrained(tmp_path / "original")
    Tokenizer.load(tokenizers["wordpiece"]).save(tmp_path / "original")
    source = PretrainedModelSource(tmp_path / "original")
    task = load_finetuning_task(source, None, TaskInferenceConfig())
    examples = [
        MultipleChoiceExample("", "what is a class?", ("a name", "an object of a type", "true"), 1),
        MultipleChoiceExample("", "and this?", ("false", "the value"), 0),
    ]
    batch = task.build_batch(task.encode_examples(examples), 1)
    loss_sum = source.load_model(Mesh())(**batch.inputs)["loss"].item()
    api.export(tmp_path / "original", out=tmp_path / "export")
    exported_model, loading_info = type(hf_model).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading_info.values())
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    for model in (hf_model, exported_model):
        expected_sum = 0
        for example in examples:
            questions = [example.question] * len(example.choices)
            encoding = hf_tokenizer(questions, list(example.choices), padding=True, return_tensors="pt")
            hf_inputs = {name: values[None] for name, values in encoding.items()}
            expected_sum += model(**hf_inputs, labels=torch.tensor([example.answer_index])).loss.item()
        assert loss_sum == pytest.approx(expected_sum, abs=1e-4)


@pytest.mark.parametrize("recipe", ["bert-tiny", "gpt-tiny"])
def test_predict_matches_exported_tokenizer_and_model(recipe, finetuned, tmp_path):
    first_texts = ["the first", " ".join(["the class"] * 30), "a"]
    second_texts = [" ".join(["and a much longer second"] * 9), " ".join(["of a name"] * 9), "b"]
    api.export(finetuned("stsb", recipe, *SHORT_RUN_OVERRIDES, "optimizer.lr=0.02")["out"], out=tmp_path)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    hf_inputs = hf_tokenizer(first_texts, second_texts, truncation=True, padding=True, return_tensors="pt")
    expected = hf_model(**hf_inputs).logits[:, 0].tolist()
    interleaved_texts = [text for pair in zip(first_texts, second_texts, strict=True) for text in pair]
    predictions = api.predict(tmp_path, *interleaved_texts)["predictions"]
    assert [row["value"] for row in predictions] == pytest.approx(expected, abs=1e-5)


def test_encode_examples_treats_special_token_strings_as_text(finetuned):
    task = load_finetuning_task(PretrainedModelSource(finetuned("classify")["out"]), None, TaskInferenceConfig())
    ((input_ids, _),) = task.encode_examples([LabeledText("", ("a [SEP] b [MASK]",))])[0].sequences
    assert not task.tokenizer.special_ids & set(input_ids[1:-1].tolist())
