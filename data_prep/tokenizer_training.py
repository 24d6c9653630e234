"""Trains a tokenizer: byte-level BPE, WordPiece or Unigram."""

import json
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import regex
import tokenizers
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lexkiln.config import parse_list
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.byte_level_words import WORD_DELIMITER, split_byte_level_words
from lexkiln.data_prep.tokenizer_sample import TextSample
from lexkiln.errors import UserError

END_OF_TEXT_TOKEN = "<|endoftext|>"
_ENCODER_SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_BUILTIN_SPECIAL_TOKENS = {
    "bpe": {END_OF_TEXT_TOKEN},
    "wordpiece": set(_ENCODER_SPECIAL_TOKENS.values()),
    "unigram": set(_ENCODER_SPECIAL_TOKENS.values()),
}
_JAPANESE_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}ー・\x{3000}-\x{303F}"
_SCRIPT_RUNS = r"[\p{Han}々]{1,16}|\p{Hiragana}{1,32}|[\p{Katakana}ー]{1,32}"
_ASCII_CODE_POINTS = range(0x21, 0x7F)
_KANA_CODE_POINTS = [*range(0x3041, 0x3097), *range(0x30A1, 0x30FD)]
_BYTE_TOKEN_COUNT = 256
_BYTE_TOKEN_SCORE = -100.0
_MIN_VOCAB_SIZES = {"bpe": 257, "wordpiece": 100, "unigram": 300}
_MAX_WORDPIECE_WORD_CHARACTERS = 100
_MAX_ALPHABET_FRACTION = 0.6  # Japanese has thousands of characters, which could fill the whole vocabulary.
_COMMON_CHARACTER_COVERAGE = 0.9999
_UNIGRAM_WORDS = r"▁?(?:[\p{L}\p{M}]{1,32}|\p{N}{1,4}|[^▁])|▁"
# Patterns for counting distinct words, or strings that contain them. The pre-tokenizers are too slow from Python.
_WORD_PATTERNS = {
    "bpe": r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+",
    "wordpiece": rf"{_SCRIPT_RUNS}|[^\s\p{{P}}\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]+",
    "unigram": _UNIGRAM_WORDS.replace("▁", " "),
}


class TokenizerTrainingConfig(CorpusReadConfig):
    """All settings of the `tokenizer` command."""

    kind: Literal["bpe", "wordpiece", "unigram"] = Field(
        "bpe",
        description="The algorithm: byte-level bpe for GPT and ModernBERT, wordpiece for BERT, unigram for ALBERT.",
    )
    vocab_size: int = Field(
        8192,
        ge=100,
        le=1 << 20,
        description="The number of token ids, including special tokens. A small corpus may yield fewer.",
    )
    lowercase: bool = Field(False, description="Convert text to lowercase, both for training and for encoding.")
    sample_mb: PositiveFloat = Field(
        1000,
        description="Train on a uniform sample of about this many megabytes if the corpus is larger. "
        "The sample is held in memory.",
    )
    weights: Annotated[tuple[PositiveFloat, ...], BeforeValidator(parse_list)] = Field(
        (),
        description="One number for each input, separated by commas, to which its share of the sample's bytes is "
        "proportional. By default, the shares are those of the corpus.",
    )
    special_tokens: Annotated[tuple[str, ...], BeforeValidator(parse_list)] = Field(
        (), description="Further special tokens, separated by commas or as a JSON array. They get the last ids."
    )
    reserved_tokens: int = Field(
        0,
        ge=0,
        le=1 << 14,
        description="The number of spare special tokens, named <|reserved_0|> and so on, that follow special_tokens.",
    )
    new_tokens: int = Field(
        8192, ge=1, le=1 << 20, description="With --extend, the most tokens to learn. Special tokens do not count."
    )
    keep_latin: bool = Field(
        True,
        description="With --extend, learn only tokens that contain a script other than Latin, so that English text "
        "keeps its ids. Set it to false to extend a tokenizer for a domain or a language in Latin script.",
    )

    @property
    def extra_special_tokens(self) -> list[str]:
        reserved_tokens = [f"<|reserved_{index}|>" for index in range(self.reserved_tokens)]
        return list(dict.fromkeys([*self.special_tokens, *reserved_tokens]))

    @model_validator(mode="after")
    def _validate_vocab_size(self) -> Self:
        min_vocab_size = _MIN_VOCAB_SIZES[self.kind]
        if self.vocab_size < min_vocab_size:
            raise ValueError(
                f"vocab_size={self.vocab_size} is too small: kind={self.kind} has a token for each of the 256 bytes, "
                f"and needs at least {min_vocab_size}"
            )
        return self

    def compute_trained_vocab_size(self) -> int:
        """Return the part of `vocab_size` that is left beside the extra special tokens."""
        extra_count = len(set(self.extra_special_tokens) - _BUILTIN_SPECIAL_TOKENS[self.kind])
        if self.vocab_size - extra_count < _MIN_VOCAB_SIZES[self.kind]:
            raise UserError(
                f"vocab_size={self.vocab_size} is too small for {extra_count} further special tokens; "
                f"set it to at least {_MIN_VOCAB_SIZES[self.kind] + extra_count}"
            )
        return self.vocab_size - extra_count


def sample_corpus(file_groups: Sequence[Sequence[Path]], config: TokenizerTrainingConfig) -> TextSample:
    """Return the text to train on. `file_groups` has one group for each of `config.weights`, if there are any."""
    word_pattern = regex.compile(_WORD_PATTERNS[config.kind])

    def split_words(text: str) -> list[str]:
        normalized = text if config.kind == "bpe" else unicodedata.normalize("NFKC", text)
        return word_pattern.findall(normalized.lower() if config.lowercase else normalized)

    return TextSample(file_groups, config, config.sample_mb, split_words, config.weights)


def train_tokenizer(texts: TextSample, config: TokenizerTrainingConfig) -> Tokenizer:
    """Train a tokenizer of `config.kind`, and leave ids free for `config.extra_special_tokens`."""
    train = {"bpe": _train_bpe, "wordpiece": _train_wordpiece, "unigram": _train_unigram}[config.kind]
    return train(texts, config.model_copy(update={"vocab_size": config.compute_trained_vocab_size()}))


def _train_bpe(texts: TextSample, config: TokenizerTrainingConfig) -> Tokenizer:
    """Train byte-level BPE. With all 256 bytes and no normalizer, decoding restores any text exactly."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(WORD_DELIMITER)
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        special_tokens=[END_OF_TEXT_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator((split_byte_level_words(text, config.lowercase) for text in texts), trainer)
    backend.normalizer = normalizers.Lowercase() if config.lowercase else None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return Tokenizer(backend, {"bos": END_OF_TEXT_TOKEN, "eos": END_OF_TEXT_TOKEN})


def _train_wordpiece(texts: TextSample, config: TokenizerTrainingConfig) -> Tokenizer:
    """Train WordPiece on words that are runs of one script.

    BERT's defaults would strip the voicing mark from バ, and encode a sentence with one rare kanji as a single [UNK].
    Here a rare character is a separate word, so it needs no `##` token and does not make its neighbors unknown.
    """
    alphabet, frequencies = _compute_alphabet(texts, config, config.vocab_size)
    covering_count = int(np.searchsorted(frequencies.cumsum(), _COMMON_CHARACTER_COVERAGE * frequencies.sum())) + 1
    max_common_count = max(config.vocab_size // 8, min(config.vocab_size // 4, 400))
    common_characters = alphabet[: min(covering_count, max_common_count)]
    backend = tokenizers.Tokenizer(models.WordPiece())
    bert_normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=False, strip_accents=False, lowercase=config.lowercase
    )
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), bert_normalizer])
    patterns = (_build_negated_class(common_characters), _SCRIPT_RUNS, f".{{{_MAX_WORDPIECE_WORD_CHARACTERS}}}")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns)]
    )
    # The trainer would number the `##` characters nondeterministically, and omit those that the sample lacks.
    continuation_tokens = [f"##{character}" for character in common_characters if character.isalnum()]
    trainer = trainers.WordPieceTrainer(
        vocab_size=config.vocab_size,
        special_tokens=[*_ENCODER_SPECIAL_TOKENS.values(), *continuation_tokens],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(iter(texts), trainer)
    model = models.WordPiece(
        backend.get_vocab(), unk_token="[UNK]", max_input_chars_per_word=_MAX_WORDPIECE_WORD_CHARACTERS
    )
    decoder_steps = [
        decoders.WordPiece(cleanup=False),
        decoders.Fuse(),
        decoders.Replace(Regex(f"(?<=[{_JAPANESE_CHARACTERS}]) (?=[{_JAPANESE_CHARACTERS}])"), ""),
    ]
    return _build_encoder_tokenizer(backend, model, decoder_steps)


def _train_unigram(texts: TextSample, config: TokenizerTrainingConfig) -> Tokenizer:
    """Train Unigram with byte fallback: a character outside the vocabulary is encoded as bytes, never as [UNK]."""
    trained_vocab_size = config.vocab_size - _BYTE_TOKEN_COUNT
    alphabet, _ = _compute_alphabet(texts, config, trained_vocab_size)
    normalizer_steps = [normalizers.NFKC(), normalizers.Lowercase()] if config.lowercase else [normalizers.NFKC()]
    backend = tokenizers.Tokenizer(models.Unigram())
    # The trainer creates a token for every character that it sees, so rare characters are removed for training.
    remove_rare_characters = normalizers.Replace(Regex(_build_negated_class([*alphabet, " "])), " ")
    backend.normalizer = normalizers.Sequence([*normalizer_steps, remove_rare_characters])
    word_splitter = pre_tokenizers.Split(Regex(_UNIGRAM_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="first"), word_splitter])
    trainer = trainers.UnigramTrainer(
        vocab_size=trained_vocab_size,
        special_tokens=list(_ENCODER_SPECIAL_TOKENS.values()),
        unk_token="[UNK]",
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(iter(texts), trainer)
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    trained_model = json.loads(backend.to_str())["model"]
    byte_tokens = [(f"<0x{byte:02X}>", _BYTE_TOKEN_SCORE) for byte in range(_BYTE_TOKEN_COUNT)]
    model = models.Unigram(
        [*map(tuple, trained_model["vocab"]), *byte_tokens], trained_model["unk_id"], byte_fallback=True
    )
    decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    return _build_encoder_tokenizer(backend, model, decoder_steps)


def _build_encoder_tokenizer(trained_backend: tokenizers.Tokenizer, model: Any, decoder_steps: list[Any]) -> Tokenizer:
    """Return a tokenizer with `model`, BERT's special tokens, and the preprocessing of `trained_backend`."""
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = trained_backend.normalizer
    backend.pre_tokenizer = trained_backend.pre_tokenizer
    backend.decoder = decoders.Sequence(decoder_steps)
    # The mask token replaces a word together with the space before it.
    backend.add_special_tokens(
        [tokenizers.AddedToken(token, lstrip=role == "mask") for role, token in _ENCODER_SPECIAL_TOKENS.items()]
    )
    vocab = backend.get_vocab()
    backend.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    return Tokenizer(backend, dict(_ENCODER_SPECIAL_TOKENS))


def _compute_alphabet(
    texts: TextSample, config: TokenizerTrainingConfig, vocab_size: int
) -> tuple[list[str], np.ndarray]:
    """Return the most frequent printable characters of the normalized `texts`, in that order, and their counts."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for text in texts:
        normalized = unicodedata.normalize("NFKC", text)
        normalized = normalized.lower() if config.lowercase else normalized
        np.add.at(counts, np.frombuffer(normalized.encode("utf-32-le"), "<u4"), 1)
    counts[ord(" ")] = 0
    # ASCII, and kana in a Japanese corpus, get a frequency of at least 0.1% even if the corpus lacks some of them.
    is_japanese = counts[_KANA_CODE_POINTS].sum() > counts.sum() / 100
    basic_code_points = [*_ASCII_CODE_POINTS, *(_KANA_CODE_POINTS if is_japanese else [])]
    if len(basic_code_points) < vocab_size / 4:
        counts[basic_code_points] = np.maximum(counts[basic_code_points], counts.sum() // 1000 + 1)
    by_frequency = np.argsort(-counts, stable=True)[: np.count_nonzero(counts)]
    code_points = [code_point for code_point in by_frequency if chr(code_point).isprintable()]
    code_points = code_points[: int(vocab_size * _MAX_ALPHABET_FRACTION)]
    if not code_points:
        raise UserError("the input contains no printable characters")
    return list(map(chr, code_points)), counts[code_points]


def _build_negated_class(characters: Sequence[str]) -> str:
    """Return a regular expression that matches any one character that is not in `characters`."""
    return "[^" + "".join(f"\\x{{{ord(character):X}}}" for character in sorted(characters)) + "]"
