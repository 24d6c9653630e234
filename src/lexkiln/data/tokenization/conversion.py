"""Converts tokenizer files that lexkiln did not write, by loading them with transformers' `AutoTokenizer`.

Importing transformers and torch takes seconds, far longer than the conversion. The result is therefore cached in the
user cache directory, and a process that has not imported torch converts in a subprocess that does not import it.
"""

import codecs
import contextlib
import fnmatch
import gc
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
import tokenizers
import xxhash
from pydantic_core import from_json, to_json

from lexkiln import storage
from lexkiln.data.tokenization.components import (
    GENERIC_CLASS,
    SPECIAL_TOKEN_KEYS,
    TokenizerComponents,
    extract_options,
    infer_special_tokens_map,
)
from lexkiln.data.tokenization.japanese import JAPANESE_CLASS, build_word_tokenizer, get_japanese_options
from lexkiln.errors import UserError


def convert_tokenizer(files: Mapping[str, bytes], config: dict[str, Any], name: str) -> TokenizerComponents:
    """Return the tokenizer that transformers builds from `files`, which maps relative paths to contents.

    `config` is the parsed tokenizer_config.json, and `name` is the Hub name or the path that the user gave.
    """
    is_japanese = config.get("tokenizer_class") == JAPANESE_CLASS
    if is_japanese:
        build_word_tokenizer(get_japanese_options(config))  # Raises the error that names a missing package.
    cache_path = platformdirs.user_cache_path("lexkiln") / "tokenizers" / _compute_cache_key(files, name)
    if cached := _read_cache(cache_path):
        return _deserialize_components(cached)
    with tempfile.TemporaryDirectory() as directory:
        for relative_path, content in files.items():
            path = Path(directory, relative_path)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content.removeprefix(codecs.BOM_UTF8))  # transformers misreads a byte order mark.
        serialized = None if is_japanese or "torch" in sys.modules else _convert_in_subprocess(directory, name)
        serialized = serialized or _convert_directory(directory, name)
    _write_cache(cache_path, serialized)
    return _deserialize_components(serialized)


def _compute_cache_key(files: Mapping[str, bytes], name: str) -> str:
    """Return a fingerprint of everything that a conversion depends on, including the source of this package."""
    return storage.compute_fingerprint(
        {
            "files": {path: xxhash.xxh3_128_hexdigest(content) for path, content in files.items()},
            "name": name,
            "versions": [importlib.metadata.version("transformers"), tokenizers.__version__],
            "has_sentencepiece": importlib.util.find_spec("sentencepiece") is not None,
            "source": sorted(map(storage.compute_file_checksum, Path(__file__).parent.glob("*.py"))),
        }
    )


def _read_cache(path: Path) -> bytes | None:
    """Return the entry at `path`, or None if it is unreadable or does not match the checksum on its first line."""
    try:
        checksum, _, serialized = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return serialized if checksum == xxhash.xxh3_128_hexdigest(serialized).encode() else None


def _write_cache(path: Path, serialized: bytes) -> None:
    with contextlib.suppress(OSError):  # Without a writable cache, each process repeats the conversion.
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(path, f"{xxhash.xxh3_128_hexdigest(serialized)}\n{serialized.decode()}")


def _deserialize_components(serialized: bytes) -> TokenizerComponents:
    """Parse the result of `_convert_directory`.

    An uncached conversion must be parsed too: `tokenizers` changes the last bit of some Unigram scores when it first
    reads them, so the fingerprint of transformers' own backend would differ from that of a saved copy.
    """
    tokenizer_json, *other_components = from_json(serialized)
    return TokenizerComponents(tokenizers.Tokenizer.from_str(tokenizer_json), *other_components)


def _convert_in_subprocess(directory: str, name: str) -> bytes | None:
    """Return `_convert_directory(directory, name)`, computed without torch, or None if that fails.

    torch cannot be hidden in this process, because transformers would remember that it is missing. After a failure,
    the caller repeats the conversion itself, which raises the error with its original type.
    """
    command = [sys.executable, "-P", "-m", __name__, directory, name]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return process.stdout if process.returncode == 0 else None


def _convert_directory(directory: str, name: str) -> bytes:
    """Load the tokenizer in `directory` with transformers, and return its `TokenizerComponents` as a JSON array."""
    config_path = Path(directory, "tokenizer_config.json")
    config = storage.read_json(config_path) if config_path.exists() else {}
    tokenizer = _select_loader(config, name).from_pretrained(directory, trust_remote_code=False)
    class_name = type(tokenizer).__name__
    options = extract_options(tokenizer.init_kwargs)
    options["tokenizer_class"] = GENERIC_CLASS if class_name == "TokenizersBackend" else class_name
    special_tokens = tokenizer.special_tokens_map
    options |= {key: token for key, token in special_tokens.items() if key not in SPECIAL_TOKEN_KEYS}
    if tokenizer.extra_special_tokens:
        options["extra_special_tokens"] = list(map(str, tokenizer.extra_special_tokens))
    if class_name == JAPANESE_CLASS:
        options |= get_japanese_options(options)
        backend = _build_japanese_backend(tokenizer)
    elif hasattr(tokenizer, "backend_tokenizer"):
        backend = tokenizer.backend_tokenizer
    else:
        raise UserError(f"tokenizer_class={class_name} in {name} is not supported: it has no `tokenizers` backend")
    chat_template = tokenizer.chat_template
    if isinstance(chat_template, dict):
        chat_template = [{"name": key, "template": template} for key, template in chat_template.items()]
    explicit_nulls = {key: None for key in SPECIAL_TOKEN_KEYS if key in config}
    special_tokens_map = infer_special_tokens_map(backend, explicit_nulls | special_tokens)
    return to_json([backend.to_str(), special_tokens_map, chat_template, options])


def _select_loader(config: Mapping[str, Any], name: str) -> Any:
    """Return the class whose `from_pretrained` loads a local copy as `AutoTokenizer` would load `name`."""
    import transformers

    if config.get("tokenizer_class") == JAPANESE_CLASS:
        return transformers.BertJapaneseTokenizer  # Unlike AutoTokenizer, it does not import torch.
    from transformers.models.auto.tokenization_auto import MODEL_IDS_TO_TOKENIZERS_BACKEND

    # AutoTokenizer overrides the class of some repositories by name, which a local path does not have.
    repository = name.partition("@")[0].lower()
    is_overridden = any(fnmatch.fnmatch(repository, pattern) for pattern in MODEL_IDS_TO_TOKENIZERS_BACKEND)
    return transformers.TokenizersBackend if is_overridden else transformers.AutoTokenizer


def _build_japanese_backend(tokenizer: Any) -> tokenizers.Tokenizer:
    """Return the vocabulary, special tokens and decoder of a BertJapaneseTokenizer. It does not split words."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(tokenizer.vocab), unk_token=tokenizer.unk_token))
    backend.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    backend.add_special_tokens(tokenizer.all_special_tokens)
    if backend.get_vocab() != tokenizer.get_vocab():
        raise ValueError("the ids of its added tokens do not continue those of vocab.txt")
    backend.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    backend.post_processor = tokenizers.processors.BertProcessing(
        (tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)
    )
    return backend


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then treats torch as not installed.
    gc.disable()  # The process is short-lived, and imports create many objects but little garbage.
    with contextlib.redirect_stdout(sys.stderr):
        result = _convert_directory(*sys.argv[1:])
    sys.stdout.buffer.write(result)
