"""Reads and writes a tokenizer's files, so that its ids equal those of transformers' `AutoTokenizer`.

A tokenizer class may rebuild the pipeline from tokenizer_config.json and ignore parts of tokenizer.json, so foreign
files are converted by transformers (see conversion.py). Files that lexkiln wrote are read directly, because their ids
must not depend on the version of transformers.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from lexkiln import hub, storage
from lexkiln.data.tokenization.components import (
    CHECKSUM_KEY,
    DEFAULT_SPECIAL_TOKENS,
    GENERIC_CLASS,
    SPECIAL_TOKEN_KEYS,
    TokenizerComponents,
    extract_options,
    infer_special_tokens_map,
)
from lexkiln.data.tokenization.japanese import JAPANESE_CLASS
from lexkiln.errors import UserError

_TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "*.model")
_FILE_PATTERNS = (
    _TOKENIZER_FILE,
    _CONFIG_FILE,
    _TEMPLATE_FILE,
    *_TOKEN_FILES,
    "additional_chat_templates/*.jinja",
    "config.json",
    "vocab.txt",
)
TOKENIZER_FILES = (_TOKENIZER_FILE, _CONFIG_FILE, _TEMPLATE_FILE, *_TOKEN_FILES, "vocab.txt")
_VERSION_1_KEYS = {*SPECIAL_TOKEN_KEYS, "tokenizer_class", "clean_up_tokenization_spaces", "model_input_names"}


def read_tokenizer(source: str | Path) -> TokenizerComponents:
    """Read the tokenizer of a tokenizer, model, run or prepared directory, or of a Hugging Face name."""
    directory = hub.resolve_local_directory(source, _FILE_PATTERNS)
    if not (directory / _TOKENIZER_FILE).exists():
        has_subdirectory = (directory / "tokenizer").is_dir()
        directory = (
            directory / "tokenizer"
            if has_subdirectory
            else hub.resolve_local_directory(source, _FILE_PATTERNS + _VOCABULARY_FILES)
        )
    if not any(any(directory.glob(pattern)) for pattern in (_TOKENIZER_FILE, *_VOCABULARY_FILES)):
        raise UserError(f"{source} contains no tokenizer.json; create one with `lexkiln tokenizer`")
    config = storage.read_json(directory / _CONFIG_FILE) if (directory / _CONFIG_FILE).exists() else {}
    try:
        if components := _read_directly(directory, config):
            return components
        from lexkiln.data.tokenization.conversion import convert_tokenizer

        return convert_tokenizer(_read_data_files(directory), config, str(source))
    except UserError, MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises the base class.
        if isinstance(error, OSError) and error.errno:  # transformers raises OSError without errno for bad input.
            raise
        raise UserError(f"the tokenizer in {source} cannot be read: {' '.join(str(error).split())}") from None


def write_tokenizer(directory: Path, components: TokenizerComponents, overrides: Mapping[str, Any]) -> None:
    """Write the files that AutoTokenizer loads. `overrides` are further keys of tokenizer_config.json."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {"tokenizer_class": GENERIC_CLASS, "clean_up_tokenization_spaces": False} | components.options
    config |= {f"{role}_token": components.special_tokens_map.get(role) for role in DEFAULT_SPECIAL_TOKENS}
    config |= overrides
    if components.chat_template:
        config["chat_template"] = components.chat_template
    if config["tokenizer_class"] == JAPANESE_CLASS:
        # No tokenizer.json: a program that loaded it would skip MeCab and silently get other ids.
        storage.write_text(directory / "vocab.txt", _format_vocabulary(components.backend_tokenizer))
        added_tokens = components.backend_tokenizer.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {index: added_tokens[index].__getstate__() for index in sorted(added_tokens)}
    else:
        tokenizer_json = components.backend_tokenizer.to_str()
        storage.write_text(directory / _TOKENIZER_FILE, tokenizer_json)
        if not components.is_version_1:
            config[CHECKSUM_KEY] = _compute_checksum(tokenizer_json, config)
    storage.write_json(directory / _CONFIG_FILE, config)


def _read_data_files(directory: Path) -> dict[str, bytes]:
    """Return the content of each file that transformers may load, by relative path. Code files are excluded."""
    paths = {path for pattern in _FILE_PATTERNS + _VOCABULARY_FILES for path in directory.glob(pattern)}
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def _compute_checksum(tokenizer_json: str, config: Mapping[str, Any]) -> str:
    return storage.compute_fingerprint(
        [tokenizer_json, {key: value for key, value in config.items() if key != CHECKSUM_KEY}]
    )


def _format_vocabulary(backend: tokenizers.Tokenizer) -> str:
    """Return the content of vocab.txt, in which a token's line index is its id."""
    tokens = {index: token for token, index in backend.get_vocab(with_added_tokens=False).items()}
    last_index = max(tokens)
    # A duplicate line in the source leaves its id unused, and a duplicate of the last line does the same.
    return "".join(f"{tokens.get(index, tokens[last_index])}\n" for index in range(last_index + 1))


def _read_directly(directory: Path, config: dict[str, Any]) -> TokenizerComponents | None:
    """Read unedited files that lexkiln wrote, or a tokenizer.json on its own. Return None for anything else."""
    if not (directory / _TOKENIZER_FILE).exists() or any((directory / name).exists() for name in _TOKEN_FILES):
        return None
    tokenizer_json = (directory / _TOKENIZER_FILE).read_text("utf-8-sig")
    is_version_1 = (
        config.get("tokenizer_class") == GENERIC_CLASS
        and config.keys() - {"model_max_length", "chat_template"} == _VERSION_1_KEYS
    )
    is_standalone = not config and not (directory / "config.json").exists()
    is_unedited = CHECKSUM_KEY in config and config[CHECKSUM_KEY] == _compute_checksum(tokenizer_json, config)
    if not (is_version_1 or is_standalone or is_unedited):
        return None
    backend = tokenizers.Tokenizer.from_str(tokenizer_json)
    template_path = directory / _TEMPLATE_FILE
    chat_template = template_path.read_text("utf-8-sig") if template_path.exists() else config.get("chat_template")
    return TokenizerComponents(
        backend, infer_special_tokens_map(backend, config), chat_template, extract_options(config), is_version_1
    )
