"""The config classes of the text and forecasting baselines. Their recipes are in configs/baselines."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lexkiln.baselines.config import BASELINE_NAME_DESCRIPTION, NeuralBaselineConfig, RnnConfig
from lexkiln.baselines.text.classification.vectorizer import TextVectorizerConfig
from lexkiln.baselines.text.corpus import (
    VOCABULARY_DESCRIPTION,
    WORDS_DESCRIPTION,
    LineCorpusConfig,
    WordVocabularyConfig,
)
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import Config
from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.data.labeled.config import ExampleReadConfig, SplitFilesConfig, TableReadConfig
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.models.config import Probability
from lexkiln.training.config import JobConfig, compute_local_widths, require_tp_divisibility

BEAM_DESCRIPTION = "The beam search that generates each output sentence."
_MODEL_DESCRIPTION = "The architecture of the model."
_DEV_FRACTION_FIELD = Field(
    0.1, gt=0, lt=1, description="The fraction of the training examples to hold out if the data has no dev split."
)


class NgramConfig(JobConfig, LineCorpusConfig):
    """The config of `baseline ngram`."""

    baseline: Literal["ngram"] = Field("ngram", description=BASELINE_NAME_DESCRIPTION)
    order: int = Field(
        5, ge=1, le=10, description="The length of the longest n-gram. A word is predicted from order - 1 words."
    )


class RnnLmConfig(NeuralBaselineConfig, LineCorpusConfig):
    """The config of `baseline rnn-lm`."""

    baseline: Literal["rnn-lm"] = Field("rnn-lm", description=BASELINE_NAME_DESCRIPTION)
    model: RnnConfig = Field(default_factory=RnnConfig, description=_MODEL_DESCRIPTION)


class ElmoConfig(NeuralBaselineConfig, LineCorpusConfig):
    """The config of `baseline elmo`."""

    baseline: Literal["elmo"] = Field("elmo", description=BASELINE_NAME_DESCRIPTION)
    model: RnnConfig = Field(default_factory=RnnConfig, description="The architecture of each direction's RNN.")


class _Word2vecModelConfig(Config):
    kind: Literal["skipgram", "cbow"] = Field(
        "skipgram",
        description="With skipgram, a word predicts each of its context words. With cbow, the mean of the context "
        "words predicts the word.",
    )
    hidden: PositiveInt = Field(100, description="The dimension of the word vectors.")
    window: PositiveInt = Field(5, description="The maximum distance between a word and its context words.")
    negatives: PositiveInt = Field(5, description="The number of negative samples for each predicted word.")
    subsample: NonNegativeFloat = Field(
        1e-3,
        description="The relative frequency above which occurrences of a word are randomly discarded. "
        "0 disables subsampling.",
    )


class _FasttextModelConfig(_Word2vecModelConfig):
    shortest_ngram: PositiveInt | None = Field(
        None, description="The minimum length of a character n-gram. If unset, it is 3, or 1 for Japanese text."
    )
    longest_ngram: PositiveInt | None = Field(
        None, description="The maximum length of a character n-gram. If unset, it is 6, or 4 for Japanese text."
    )
    buckets: PositiveInt = Field(200_000, description="The number of vectors into which the n-grams are hashed.")


class _Word2vecTrainConfig(Config):
    epochs: PositiveInt = Field(5, description="The number of passes over the text.")
    seed: int = Field(0, ge=0, lt=1 << 32, description="The seed for initialization, shuffling and sampling.")
    threads: PositiveInt | None = Field(
        None,
        description="The number of training threads, by default one per CPU core. "
        "The result is reproducible only with 1.",
    )


class _Word2vecOptimizerConfig(Config):
    lr: PositiveFloat = Field(0.025, description="The initial learning rate of SGD. It decays linearly to almost 0.")


class Word2vecConfig(JobConfig, CorpusReadConfig):
    """The config of `baseline word2vec`."""

    baseline: Literal["word2vec"] = Field("word2vec", description=BASELINE_NAME_DESCRIPTION)
    words: WordTokenizerConfig = Field(default_factory=WordTokenizerConfig, description=WORDS_DESCRIPTION)
    vocabulary: WordVocabularyConfig = Field(default_factory=WordVocabularyConfig, description=VOCABULARY_DESCRIPTION)
    model: _Word2vecModelConfig = Field(default_factory=_Word2vecModelConfig, description=_MODEL_DESCRIPTION)
    train: _Word2vecTrainConfig = Field(
        default_factory=_Word2vecTrainConfig, description="The duration, seed and thread count of training."
    )
    optimizer: _Word2vecOptimizerConfig = Field(
        default_factory=_Word2vecOptimizerConfig, description="The learning rate of SGD."
    )
    tests: str | None = Field(
        None,
        description="A file, directory or glob of benchmarks on which to score the vectors. Each row is two words and "
        "a similarity rating, or the four words of an analogy.",
    )


class FasttextConfig(Word2vecConfig):
    """The config of `baseline fasttext`."""

    baseline: Literal["fasttext"] = Field("fasttext", description=BASELINE_NAME_DESCRIPTION)  # type: ignore[assignment]
    model: _FasttextModelConfig = Field(default_factory=_FasttextModelConfig, description=_MODEL_DESCRIPTION)


class _ClassificationTaskConfig(Config):
    name: str | None = Field(
        None,
        description="The task: classify or a GLUE task. If unset, it is the GLUE task after which the data directory "
        "is named, or else classify.",
    )
    kind: Literal["auto", "classes", "regression"] = Field(
        "auto", description="Whether the labels are classes or regression targets. With auto, the labels determine it."
    )
    dev_fraction: float = _DEV_FRACTION_FIELD


class LabeledTextConfig(ExampleReadConfig):
    """Base config of the baselines that classify a text or a pair of texts."""

    baseline: str = Field(description=BASELINE_NAME_DESCRIPTION)
    task: _ClassificationTaskConfig = Field(
        default_factory=_ClassificationTaskConfig, description="The task, its type of label and its dev split."
    )
    words: WordTokenizerConfig = Field(default_factory=WordTokenizerConfig, description=WORDS_DESCRIPTION)


class TfidfConfig(JobConfig, LabeledTextConfig):
    """The config of `baseline tfidf`."""

    baseline: Literal["tfidf"] = Field("tfidf", description=BASELINE_NAME_DESCRIPTION)
    features: TextVectorizerConfig = Field(
        default_factory=TextVectorizerConfig, description="The n-gram features and their weighting."
    )
    penalty: PositiveFloat = Field(
        0.1,
        description="The strength of L2 regularization: the coefficient of half the squared weights, which are added "
        "to the summed log loss.",
    )


class RnnEncoderConfig(RnnConfig):
    """The architecture of the text encoder of `rnn-classify` and `rnn-tag`."""

    bidirectional: bool = Field(True, description="Whether the RNN reads the text in both directions.")
    bptt: NonNegativeInt = Field(
        0, description="The number of words after which backpropagation through time is truncated. 0 disables this."
    )
    word_dropout: Probability = Field(
        0.0, description="The probability of replacing an input word with <unk> during training."
    )
    characters: bool = Field(False, description="Whether to add an embedding of each word's spelling, from a CNN.")
    elmo: str | None = Field(
        None,
        description="A finished run of `baseline elmo`. A learned mixture of its layers is added to the inputs, and "
        "its weights are copied and stay frozen.",
    )


class RnnEncoderJobConfig(NeuralBaselineConfig):
    """Base config of the baselines that train an `RnnTextEncoder`."""

    vocabulary: WordVocabularyConfig = Field(default_factory=WordVocabularyConfig, description=VOCABULARY_DESCRIPTION)
    model: RnnEncoderConfig = Field(default_factory=RnnEncoderConfig, description=_MODEL_DESCRIPTION)


class RnnClassifierConfig(RnnEncoderJobConfig, LabeledTextConfig):
    """The config of `baseline rnn-classify`."""

    baseline: Literal["rnn-classify"] = Field("rnn-classify", description=BASELINE_NAME_DESCRIPTION)


class _TaggingTaskConfig(Config):
    name: Literal["auto", "pos", "ner"] = Field(
        "auto",
        description="Whether the tags are parts of speech or named entities. With auto, they are entities if a "
        "training file other than CoNLL-U has prefixes such as B-.",
    )
    dev_fraction: float = _DEV_FRACTION_FIELD


class RnnTaggerConfig(RnnEncoderJobConfig, ExampleReadConfig):
    """The config of `baseline rnn-tag`."""

    baseline: Literal["rnn-tag"] = Field("rnn-tag", description=BASELINE_NAME_DESCRIPTION)
    task: _TaggingTaskConfig = Field(default_factory=_TaggingTaskConfig, description="The task and its dev split.")


class TimeSeriesReadConfig(TableReadConfig):
    """How a time series is read from a table."""

    time_key: str | None = Field(
        None, description="The column of times. If unset, it is detected by a common name such as date or timestamp."
    )
    value_key: str | None = Field(
        None, description="The column of values to forecast. If unset, it is the only other numeric column."
    )
    time_format: str | None = Field(
        None, description="The strptime format of the times, such as %d/%m/%Y. If unset, it is detected."
    )


class ForecastConfig(NeuralBaselineConfig, TimeSeriesReadConfig):
    """The config of `baseline forecast`."""

    baseline: Literal["forecast"] = Field("forecast", description=BASELINE_NAME_DESCRIPTION)
    model: RnnConfig = Field(default_factory=RnnConfig, description=_MODEL_DESCRIPTION)
    horizon: PositiveInt = Field(1, description="The number of future time steps to forecast.")
    season: PositiveInt | None = Field(
        None,
        description="The seasonal period in time steps. If unset, it is whichever of a day, a week and a year gives "
        "the best seasonal-naive forecast on the training part.",
    )
    dev_fraction: float = Field(0.2, gt=0, lt=1, description="The fraction at the end of the series to hold out.")


class BeamSearchConfig(Config):
    """The parameters of `run_beam_search`."""

    width: int = Field(4, ge=1, le=256, description="The number of hypotheses per input. 1 is greedy decoding.")
    length_penalty: NonNegativeFloat = Field(
        1.0,
        description="Log probabilities are divided by ((5 + length) / 6) to this power when hypotheses are ranked. "
        "Higher values favor longer outputs.",
    )


class Seq2SeqJobConfig(NeuralBaselineConfig, SplitFilesConfig, FileReadConfig):
    """Base config of the baselines that generate a sentence."""

    words: WordTokenizerConfig = Field(default_factory=WordTokenizerConfig, description=WORDS_DESCRIPTION)
    vocabulary: WordVocabularyConfig = Field(default_factory=WordVocabularyConfig, description=VOCABULARY_DESCRIPTION)
    beam: BeamSearchConfig = Field(default_factory=BeamSearchConfig, description=BEAM_DESCRIPTION)
    dev_fraction: float = _DEV_FRACTION_FIELD


class TranslationConfig(Seq2SeqJobConfig, TableReadConfig):
    """Base config of the baselines that train on a parallel corpus."""

    source: str | None = Field(
        None,
        description="The file extension (en for train.en) or table column of the source sentences. If unset, common "
        "names such as source and src are detected, or else English is the source.",
    )
    target: str | None = Field(
        None,
        description="The file extension (ja for train.ja) or table column of the target sentences. If unset, it is "
        "the counterpart of the source.",
    )


class RnnDecoderConfig(RnnConfig):
    """The architecture of the RNN decoder of `seq2seq` and `caption`."""

    attention: Literal["none", "additive", "dot"] = Field(
        "dot",
        description="The score function of the attention over the source. With none, the decoder receives only one "
        "summary vector.",
    )
    teacher_forcing: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The probability that the decoder's input during training is the reference word instead of its "
        "own previous prediction.",
    )


class RnnTranslationConfig(TranslationConfig):
    """The config of `baseline seq2seq`."""

    baseline: Literal["seq2seq"] = Field("seq2seq", description=BASELINE_NAME_DESCRIPTION)
    model: RnnDecoderConfig = Field(default_factory=RnnDecoderConfig, description=_MODEL_DESCRIPTION)


class Seq2SeqTransformerConfig(Config):
    """The architecture of the encoder-decoder Transformer."""

    layers: PositiveInt = Field(2, description="The number of blocks in the encoder, and also in the decoder.")
    hidden: PositiveInt = Field(256, description="The hidden size.")
    heads: PositiveInt = Field(4, description="The number of attention heads. It must divide model.hidden.")
    mlp: PositiveInt = Field(
        default_factory=lambda values: 4 * values["hidden"],
        description="The intermediate size of the MLP. If unset, it is 4 times model.hidden.",
    )
    dropout: Probability = Field(0.1, description="The dropout probability of the embeddings and residual branches.")
    label_smoothing: Probability = Field(
        0.1, description="The probability mass that the training targets distribute uniformly over the vocabulary."
    )

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"model.heads={self.heads} does not divide model.hidden={self.hidden}; change either")
        return self


class TransformerTranslationConfig(TranslationConfig):
    """The config of `baseline transformer`."""

    baseline: Literal["transformer"] = Field("transformer", description=BASELINE_NAME_DESCRIPTION)
    model: Seq2SeqTransformerConfig = Field(default_factory=Seq2SeqTransformerConfig, description=_MODEL_DESCRIPTION)

    def validate_tp_size(self, tp_size: int) -> None:
        require_tp_divisibility({"heads": self.model.heads}, self.model.mlp, tp_size)

    def get_block_widths(self) -> dict[str, float]:
        widths = {"model.hidden": self.model.hidden, "model.mlp": self.model.mlp}
        return compute_local_widths(widths, self.parallel.tensor)


class CaptioningConfig(Seq2SeqJobConfig):
    """The config of `baseline caption`."""

    baseline: Literal["caption"] = Field("caption", description=BASELINE_NAME_DESCRIPTION)
    model: RnnDecoderConfig = Field(default_factory=RnnDecoderConfig, description="The architecture of the decoder.")
    encoder: str = Field(
        "microsoft/resnet-50",
        description="The pre-trained CNN that encodes the images, as a Hugging Face name or a directory. "
        "It stays frozen, and the run stores a copy.",
    )
    images: str | None = Field(
        None, description="The directory of the images. If unset, they are searched for next to the captions file."
    )
