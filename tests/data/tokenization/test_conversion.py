"""The cache of converted tokenizers, and conversion without importing torch."""

import json
import shutil
import subprocess
import sys

import pytest

from lexkiln.data.tokenization import conversion
from lexkiln.data.tokenization.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

PREPARE_PROGRAM = """
import sys
from lexkiln import api
api.prepare(sys.argv[1], tokenizer=sys.argv[2], out=sys.argv[3])
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source_directory(tokenizers, tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    shutil.copy(tokenizers["wordpiece"] / "tokenizer.json", directory)
    write_config(directory, do_lower_case=False)
    return directory


@pytest.fixture
def conversion_calls(monkeypatch):
    calls = []
    convert_directory = conversion._convert_directory

    def record_call(*arguments):
        calls.append(arguments)
        return convert_directory(*arguments)

    monkeypatch.setattr(conversion, "_convert_directory", record_call)
    return calls


def write_config(directory, **options):
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **options}))


def test_load_converts_unchanged_files_once(source_directory, conversion_calls):
    assert Tokenizer.load(source_directory).fingerprint == Tokenizer.load(source_directory).fingerprint
    assert len(conversion_calls) == 1


def test_load_converts_modified_files_again(source_directory):
    cased = Tokenizer.load(source_directory)
    write_config(source_directory, do_lower_case=True)
    assert (
        Tokenizer.load(source_directory).encode("The Class") == cased.encode("the class") != cased.encode("The Class")
    )


def test_load_converts_again_after_transformers_upgrade(source_directory, conversion_calls, monkeypatch):
    Tokenizer.load(source_directory)
    get_version = conversion.importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda name: f"{get_version(name)}.1")
    Tokenizer.load(source_directory)
    assert len(conversion_calls) == 2


def test_load_ignores_corrupt_cache_entry(source_directory, cache_directory):
    expected = Tokenizer.load(source_directory).fingerprint
    (path,) = cache_directory.glob("lexkiln/tokenizers/*")
    assert b"class" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"class", b"clasz"))
    assert Tokenizer.load(source_directory).fingerprint == expected


def test_load_succeeds_with_unwritable_cache(source_directory, cache_directory):
    cache_directory.touch()
    assert Tokenizer.load(source_directory).options["tokenizer_class"] == "BertTokenizer"


def test_subprocess_conversion_matches_in_process_conversion(source_directory):
    (source_directory / "config.json").write_text('{"model_type": "bert", "dtype": "bfloat16"}')
    arguments = (str(source_directory), "name")
    assert conversion._convert_in_subprocess(*arguments) == conversion._convert_directory(*arguments)


def test_unigram_fingerprint_is_unchanged_by_saving(tokenizers, tmp_path):
    spec = json.loads((tokenizers["unigram"] / "tokenizer.json").read_text())
    spec["model"]["vocab"][10][1] = -3.8403830528259277  # `tokenizers` parses this as -3.840383052825928.
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    write_config(tmp_path, tokenizer_class="AlbertTokenizer")
    tokenizer = Tokenizer.load(tmp_path)
    tokenizer.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_prepare_imports_neither_torch_nor_transformers(source_directory, corpus, tmp_path):
    command = [sys.executable, "-c", PREPARE_PROGRAM, corpus, source_directory, tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1] == "[]"
