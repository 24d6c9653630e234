"""The components of a tokenizer, and how they are derived from its tokenizer_config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

# With this class, AutoTokenizer uses tokenizer.json as it is.
GENERIC_CLASS = "PreTrainedTokenizerFast"
# The conventional spellings of each role, for a tokenizer that names no special tokens.
DEFAULT_SPECIAL_TOKENS = {
    "bos": ("<s>", "<|endoftext|>"),
    "eos": ("</s>", "<|endoftext|>"),
    "unk": ("[UNK]", "<unk>"),
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
SPECIAL_TOKEN_KEYS = {f"{role}_token" for role in DEFAULT_SPECIAL_TOKENS}
CHECKSUM_KEY = "lexkiln_checksum"
# Keys that describe the source's files, or that tokenizer.json and the special tokens map already express.
_NON_OPTION_KEYS = {
    *SPECIAL_TOKEN_KEYS,
    CHECKSUM_KEY,
    "add_bos_token",
    "add_eos_token",
    "added_tokens_decoder",
    "additional_special_tokens",
    "auto_map",
    "backend",
    "chat_template",
    "is_local",
    "local_files_only",
    "merges",
    "model_input_names",
    "model_specific_special_tokens",
    "name_or_path",
    "special_tokens_pattern",
    "token_type_ids_include_special_tokens",
    "token_type_ids_pattern",
    "vocab",
}


class TokenizerComponents(NamedTuple):
    """The arguments of `Tokenizer`."""

    backend_tokenizer: tokenizers.Tokenizer
    special_tokens_map: dict[str, str]
    chat_template: Any
    options: dict[str, Any]
    is_version_1: bool = False


def extract_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `config` that an export passes on, such as `padding_side` and `do_lower_case`."""
    return {
        key: value
        for key, value in config.items()
        if key not in _NON_OPTION_KEYS and not key.endswith("_file") and not key.startswith("_") and _is_json(value)
    }


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)


def infer_special_tokens_map(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Return each role's token. If `config` names none that can end a document, the default spellings apply."""
    spellings = {}
    if not (config.get("eos_token") or config.get("sep_token")):
        special_tokens = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        for role, defaults in DEFAULT_SPECIAL_TOKENS.items():
            spellings[role] = next((spelling for spelling in defaults if spelling in special_tokens), None)
    tokens = {role: config.get(f"{role}_token", spellings.get(role)) for role in DEFAULT_SPECIAL_TOKENS}
    return {role: token for role, token in tokens.items() if token and backend.token_to_id(token) is not None}
