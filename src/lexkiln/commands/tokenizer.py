"""The `tokenizer` command, which trains a tokenizer or extends a model's."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lexkiln import storage
from lexkiln.commands.results import TokenizerResult
from lexkiln.commands.validation import ValidationContext
from lexkiln.config import build_config
from lexkiln.data.io.files import find_corpus_files
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.tokenizer_extension import learn_new_tokens, require_extensible_tokenizer
from lexkiln.data_prep.tokenizer_training import TokenizerTrainingConfig, sample_corpus, train_tokenizer
from lexkiln.errors import UserError

log = logging.getLogger(__name__)
_TRAINING_KEYS = {"kind", "vocab_size", "lowercase"}
_EXTENSION_KEYS = {"new_tokens", "keep_latin"}


def validate_tokenizer(
    *,
    inputs: Sequence[str | Path],
    out: Path,
    overrides: Sequence[str],
    context: ValidationContext,
    extend: str | Path | None = None,
) -> tuple[TokenizerTrainingConfig, list[list[Path]]]:
    """Return the config, and the files of the available `inputs`: one group, or one for each weight."""
    config = build_config(TokenizerTrainingConfig, overrides)
    _validate_keys(config, len(inputs), is_extension=bool(extend))
    available_inputs = list(filter(context.is_available, inputs))
    if config.weights:
        input_groups = [[source] for source in available_inputs]
    else:
        input_groups = [available_inputs] if available_inputs or not (inputs or extend) else []
    file_groups = [find_corpus_files(group, excluded_directory=out) for group in input_groups]
    storage.require_empty_directory(out)
    return config, file_groups


def _validate_keys(config: TokenizerTrainingConfig, input_count: int, is_extension: bool) -> None:
    """Reject the keys that would be ignored."""
    if config.weights and len(config.weights) != input_count:
        raise UserError(f"weights has {len(config.weights)} value(s) for {input_count} input(s); give one for each")
    extension_keys = config.model_fields_set & _EXTENSION_KEYS
    if not is_extension:
        if extension_keys:
            raise UserError(f"{min(extension_keys)} needs --extend")
        config.compute_trained_vocab_size()
    elif training_keys := config.model_fields_set & _TRAINING_KEYS:
        raise UserError(f"{min(training_keys)} does not apply with --extend; new_tokens is the number of tokens to add")
    elif not input_count and (extension_keys or not config.extra_special_tokens):
        raise UserError("--extend needs a corpus to learn tokens from, or only special_tokens or reserved_tokens")


def run_tokenizer(
    *, inputs: Sequence[str | Path], out: Path, overrides: Sequence[str] = (), extend: str | Path | None = None
) -> TokenizerResult:
    config, file_groups = validate_tokenizer(
        inputs=inputs, out=out, overrides=overrides, context=ValidationContext(), extend=extend
    )
    if extend:
        tokenizer = _extend_tokenizer(Tokenizer.load(extend), file_groups, config)
    else:
        tokenizer = train_tokenizer(sample_corpus(file_groups, config), config)
    tokenizer = tokenizer.add_special_tokens(config.extra_special_tokens)
    if not extend and tokenizer.vocab_size < config.vocab_size:
        log.info(f"The corpus has only {tokenizer.vocab_size} distinct tokens for vocab_size={config.vocab_size}")
    with storage.create_directory_atomically(out) as staging_directory:
        tokenizer.save(staging_directory)
    kind = type(tokenizer.backend_tokenizer.model).__name__.lower()
    return {"out": str(out), "kind": kind, "vocab_size": tokenizer.vocab_size}


def _extend_tokenizer(
    original: Tokenizer, file_groups: Sequence[Sequence[Path]], config: TokenizerTrainingConfig
) -> Tokenizer:
    if not file_groups:
        return original
    require_extensible_tokenizer(original)
    tokenizer = learn_new_tokens(original, sample_corpus(file_groups, config), config.new_tokens, config.keep_latin)
    new_count = tokenizer.vocab_size - original.vocab_size
    if not new_count:
        hint = "; for text in Latin script, set keep_latin=false" if config.keep_latin else ""
        raise UserError(f"the corpus has no repeated token to add{hint}")
    log.info(
        f"Learned {new_count:,} tokens (new_tokens={config.new_tokens}) after the {original.vocab_size:,} old ones"
    )
    return tokenizer
