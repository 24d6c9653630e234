"""The tokenizer and vocabulary of one side of a parallel corpus."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Self

from lexkiln.baselines.text.corpus import WordSequence, WordVocabulary, WordVocabularyConfig
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import FrozenModel
from lexkiln.text_utils import UNSPACED_SCRIPT_RANGES

_SENTENCE_TERMINATORS = tuple(".!?。！？")
# A corpus is pretokenized if more than this fraction of its sentence terminators follow a space.
_PRETOKENIZED_THRESHOLD = 0.9
_CLITIC_BOUNDARY_PATTERN = re.compile("(?<=.)(?=')")
_REDUNDANT_SPACE_PATTERN = re.compile(
    rf"(?<=[{UNSPACED_SCRIPT_RANGES}、。「」(]) | (?=[{UNSPACED_SCRIPT_RANGES}、。「」.,!?;:)])"
)


class TranslationVocabulary(FrozenModel):
    """Converts the texts of one language to word ids, and generated ids back to text."""

    words: WordTokenizerConfig
    vocabulary: list[str]

    @classmethod
    def from_texts(
        cls, texts: Sequence[str], tokenizer_config: WordTokenizerConfig, vocabulary_config: WordVocabularyConfig
    ) -> Self:
        """Build the vocabulary of `texts`. Pretokenized texts are split at spaces, unless `words.split` is set."""
        follows_space = [text[-2:-1].isspace() for text in texts if text.endswith(_SENTENCE_TERMINATORS)]
        is_pretokenized = sum(follows_space) > _PRETOKENIZED_THRESHOLD * len(follows_space)
        if is_pretokenized and "split" not in tokenizer_config.model_fields_set:
            tokenizer_config = tokenizer_config.model_copy(update={"split": "spaces"})
        vocabulary = WordVocabulary.from_sentences(map(tokenizer_config.tokenize, texts), vocabulary_config)
        return cls(words=tokenizer_config, vocabulary=vocabulary.words)

    @cached_property
    def vocabulary_index(self) -> WordVocabulary:
        return WordVocabulary(self.vocabulary)

    def tokenize(self, text: str) -> list[str]:
        """Split the source `text` into words.

        A model that was trained on pretokenized text can receive raw text. For such a model, an unknown word is split
        again by the default tokenizer, and a piece that is still unknown is split before each apostrophe.
        """
        words = self.words.tokenize(text)
        if self.words.split == "auto":
            return words
        default_tokenizer = WordTokenizerConfig(lowercase=self.words.lowercase)
        for split_fn in (default_tokenizer.tokenize, _CLITIC_BOUNDARY_PATTERN.split):
            words = [piece for word in words for piece in ([word] if word in self.vocabulary_index else split_fn(word))]
        return words

    def encode_source(self, text: str) -> list[int]:
        """Return the word ids of the source `text`, as `tokenize` splits it."""
        return self.vocabulary_index.convert_words_to_ids(self.tokenize(text))

    def encode_target(self, text: str) -> list[int]:
        """Return the word ids of the target `text`, without splitting unknown words further."""
        return self.vocabulary_index.convert_words_to_ids(self.words.tokenize(text))

    def convert_ids_to_words(self, token_ids: Sequence[int]) -> list[str]:
        return [self.vocabulary[token_id] for token_id in token_ids]

    def join_words(self, words: WordSequence) -> str:
        """Detokenize `words`. All the spaces are retained if the training corpus was pretokenized."""
        text = " ".join(words)
        return text if self.words.split == "spaces" else _REDUNDANT_SPACE_PATTERN.sub("", text)
