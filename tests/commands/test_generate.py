"""The `generate` command with several prompts, and with files of prompts."""

import json

import pytest
import torch
import transformers

from lexkiln import api
from lexkiln.cli.display import render_result
from lexkiln.commands.parser import parse_command_arguments
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.errors import UserError
from lexkiln.inference.prompts import read_prompt_file

PROMPTS = ["The class of", "猫, or a name"]


def write_file(directory, name, content):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.slow
def test_generate_returns_single_prompt_results_in_input_order(trained, tmp_path):
    model = trained("gpt-tiny")
    overrides = ["max_new_tokens=6", "batch_size=2"]
    path = write_file(tmp_path, "prompts.txt", "\n".join(PROMPTS))
    result = api.generate(model, path, prompt=["A", ""], set=overrides)
    assert set(result) == {"generations", "tokens_per_s"}
    for prompt, generation in zip(["A", "", *PROMPTS], result["generations"], strict=True):
        single_result = api.generate(model, prompt=prompt, set=overrides)
        assert generation == {"prompt": prompt} | {key: single_result[key] for key in ("text", "completion", "ids")}


@pytest.mark.parametrize(("texts", "expected"), [(["a\nb"], "a\nb"), (["a", "b"], "--- 1 ---\na\n--- 2 ---\nb")])
def test_generate_numbers_only_several_texts(texts, expected):
    assert render_result({"generations": [{"text": text} for text in texts]}, "generate") == expected


@pytest.mark.parametrize(("prompt", "message"), [(["a", 3], "prompt 2 must be a string"), ("\udc83", "not UTF-8")])
def test_generate_rejects_invalid_prompt(prompt, message):
    with pytest.raises(UserError, match=message):
        api.generate("model", prompt=prompt)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.txt", "\ufeffThe class of\r\n\r\n猫, or a name\r\n", {}),
        ("a.txt", "\n".join(PROMPTS).encode("cp932"), {"encoding": "cp932"}),
        ("a.csv", '\ufeffID,Prompt\r\n1,The class of\r\n,\r\n2,"猫, or a name"\r\n', {}),
        ("a.csv", "My prompts\n\nid;prompt\n1;The class of\n2;猫, or a name\n", {}),
        ("a.tsv", "1\tThe class of\n2\t猫, or a name\n", {"columns": "id,prompt"}),
        ("a.json", json.dumps([{"text": "other", "prompt": prompt} for prompt in PROMPTS]), {}),
        ("a.jsonl", "\n".join(json.dumps({"Query": prompt}) for prompt in PROMPTS), {"text_key": "Query"}),
        ("a.jsonl", "\n".join(json.dumps({"text": text}) for text in [None, *PROMPTS]), {"bad_records": "skip"}),
    ],
)
def test_prompt_file_formats_give_same_prompts(name, content, settings, tmp_path):
    assert read_prompt_file(write_file(tmp_path, name, content), ExampleReadConfig(**settings)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", r'{"prompt": " Q:\nA:\n"}'), ("a.csv", 'prompt\n" Q:\nA:\n"\n')]
)
def test_prompt_in_table_keeps_white_space(name, content, tmp_path):
    assert read_prompt_file(write_file(tmp_path, name, content), ExampleReadConfig()) == [" Q:\nA:\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "contains no prompt"),
        ("a.csv", "id,query\n1,Hello\n", "has no column 'prompt'; set text_key"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ["b"]}', "line 2: the column 'prompt' contains no text"),
        ("a.jsonl", '{"prompt": " "}', "line 1: the column 'prompt' is empty"),
        ("a.xlsx", "PK", "save the table as CSV"),
        ("missing.txt", None, "no such file"),
    ],
)
def test_generate_rejects_invalid_prompt_file(name, content, message, tmp_path):
    path = tmp_path / name if content is None else write_file(tmp_path, name, content)
    with pytest.raises(UserError, match=message):
        api.generate("model", path)


@pytest.mark.parametrize("prompts", [[], ["a b"], [""], ['["a", "b"]'], ["- item, [1]", "", "{}", "none", "a b"]])
def test_prompt_option_is_repeatable_and_literal(prompts):
    options = [argument for prompt in prompts for argument in ("--prompt", prompt)]
    arguments = parse_command_arguments("generate", ["model", *options, "a.txt", "--set", "seed=1"])
    assert list(arguments["prompt"]) == prompts
    assert list(map(str, arguments["inputs"])) == ["a.txt"]


@pytest.mark.slow
def test_generate_chat_matches_transformers_and_stops_at_end_of_turn(tokenizers, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers["bpe"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), initializer_range=0.5, tie_word_embeddings=False, **sizes
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    system = {"role": "system", "content": "Be brief."}
    history = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    end_id = tokenizer.convert_tokens_to_ids("<|end|>")

    def generate_reply(messages):
        inputs = tokenizer.apply_chat_template([system, *messages], add_generation_prompt=True, return_tensors="pt")
        output = model.generate(inputs["input_ids"], do_sample=False, max_new_tokens=8, eos_token_id=end_id)
        return [token_id for token_id in output[0, inputs["input_ids"].shape[1] :].tolist() if token_id != end_id]

    first_message = {"role": "user", "content": "A name"}
    with torch.no_grad():  # The end of the turn takes over from a token of the first reply.
        model.lm_head.weight[end_id] = 1.01 * model.lm_head.weight[generate_reply([first_message])[4]]
    model.save_pretrained(tmp_path)
    path = write_file(tmp_path, "chats.jsonl", json.dumps({"messages": history}))
    overrides = {"temperature": 0, "max_new_tokens": 8, "system": system["content"]}
    first, second = api.generate(tmp_path, path, prompt="A name", chat=True, set=overrides)["generations"]
    assert [first["ids"], second["ids"]] == [generate_reply([first_message]), generate_reply(history[:3])]
    assert len(first["ids"]) <= 4
    assert (second["prompt"], second["text"]) == ("c", tokenizer.decode(second["ids"]))


def test_generate_rejects_inconsistent_chat_arguments(tmp_path):
    path = write_file(tmp_path, "chats.jsonl", '{"messages": [{"role": "assistant", "content": "Hi"}]}')
    with pytest.raises(UserError, match="pass --chat"):
        api.generate("model", path)
    with pytest.raises(UserError, match="line 1: the conversation has no user message"):
        api.generate("model", path, chat=True)
    with pytest.raises(UserError, match="--chat needs a message"):
        api.generate("model", chat=True)
    with pytest.raises(UserError, match="needs --chat"):
        api.generate("model", prompt="Hi", set="system=Be brief.")
