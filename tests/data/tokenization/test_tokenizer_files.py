"""Tokenizer directories, against AutoTokenizer."""

import codecs
import json
import shutil

import pytest
from transformers import AutoTokenizer

from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError

pytestmark = pytest.mark.slow

TEXTS = ["The Café is a Class.", "name <tool> 漢字  <extra>x", " leading space"]
TEMPLATE = "{% for message in messages %}{{ bos_token + message.content + eos_token }}{% endfor %}"
CONFIGS = {
    "cased": ("wordpiece", {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
    "uncased": ("wordpiece", {"tokenizer_class": "BertTokenizer", "do_lower_case": True, "strip_accents": False}),
    "accents": ("wordpiece", {"tokenizer_class": "BertTokenizerFast", "do_lower_case": False, "strip_accents": True}),
    "prefix": ("bpe", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True}),
    "roberta": ("bpe", {"tokenizer_class": "RobertaTokenizer"}),
    "chat": (
        "bpe",
        {
            "tokenizer_class": "GPT2Tokenizer",
            "bos_token": "<|start|>",
            "eos_token": "<|end|>",
            "additional_special_tokens": ["<extra>"],
            "added_tokens_decoder": {"701": {"content": "<tool>", "special": False}},
            "chat_template": [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}],
            "padding_side": "left",
            "truncation_side": "left",
            "clean_up_tokenization_spaces": True,
        },
    ),
    "generic": ("bpe", {"tokenizer_class": "TokenizersBackend", "eos_token": "<|end|>", "image_token": "<extra>"}),
}


def write_directory(directory, tokenizers, name):
    kind, config = CONFIGS[name]
    directory.mkdir()
    shutil.copy(tokenizers[kind] / "tokenizer.json", directory)
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize("name", CONFIGS)
def test_load_and_save_match_autotokenizer(name, tokenizers, tmp_path):
    source = write_directory(tmp_path / "source", tokenizers, name)
    expected = AutoTokenizer.from_pretrained(source)
    tokenizer = Tokenizer.load(source)
    tokenizer.save(tmp_path / "first")
    reloaded = Tokenizer.load(tmp_path / "first")
    reloaded.save(tmp_path / "second")
    actual = AutoTokenizer.from_pretrained(tmp_path / "second")
    assert reloaded.fingerprint == tokenizer.fingerprint
    assert [tokenizer.backend_tokenizer.encode(text).ids for text in TEXTS] == expected(TEXTS).input_ids
    assert actual(TEXTS, TEXTS).input_ids == expected(TEXTS, TEXTS).input_ids
    assert type(actual) is type(expected)
    assert sorted(actual.all_special_ids) == sorted(expected.all_special_ids)
    options = ("special_tokens_map", "chat_template", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
    for option in options:
        assert getattr(actual, option) == getattr(expected, option), option


def test_load_applies_edits_to_a_saved_config(tokenizers, tmp_path):
    Tokenizer.load(write_directory(tmp_path / "source", tokenizers, "cased")).save(tmp_path / "saved")
    path = tmp_path / "saved/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_lower_case": True}))
    tokenizer = Tokenizer.load(tmp_path / "saved")
    assert tokenizer.encode("The Class") == tokenizer.encode("the class")


def test_load_ignores_byte_order_marks(tokenizers, tmp_path):
    source = write_directory(tmp_path / "source", tokenizers, "uncased")
    expected = Tokenizer.load(source).fingerprint
    for path in source.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert Tokenizer.load(source).fingerprint == expected


def test_load_never_runs_remote_code(tokenizers, tmp_path):
    shutil.copy(tokenizers["bpe"] / "tokenizer.json", tmp_path)
    config = {"tokenizer_class": "CustomTokenizer", "auto_map": {"AutoTokenizer": ["custom.CustomTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        Tokenizer.load(tmp_path)
    assert not (tmp_path / "executed").exists()
