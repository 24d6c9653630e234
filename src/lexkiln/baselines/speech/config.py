"""The config classes of the speech baselines. Their recipes are in configs/baselines."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lexkiln.baselines.config import NeuralBaselineConfig, RnnConfig
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.config import Config
from lexkiln.data.labeled.config import SplitFilesConfig, TableReadConfig
from lexkiln.models.config import Probability
from lexkiln.training.config import JobConfig

_MIN_SAMPLE_RATE = 1000
_BASELINE_DESCRIPTION = "The name of the baseline that this config belongs to."


class AudioFeatureConfig(Config):
    """How a waveform is resampled, split into frames, and converted to mel spectrograms and MFCCs."""

    sample_rate: int = Field(
        0,
        ge=0,
        le=192_000,
        description="The rate, in hertz, to which every clip is resampled. 0 selects the lowest rate among the "
        "training clips, up to 16,000.",
    )
    window_ms: float = Field(25, ge=5, le=500, description="The length of each frame's Hann window, in milliseconds.")
    hop_ms: float = Field(10, ge=1, le=500, description="The interval between consecutive frames, in milliseconds.")
    mels: int = Field(40, ge=2, le=256, description="The number of mel bands.")
    mfccs: PositiveInt = Field(
        13,
        description="The number of cepstral coefficients, at most features.mels. With deltas and delta-deltas, a "
        "frame has three times as many values.",
    )

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.mfccs > self.mels:
            raise ValueError(f"features.mfccs={self.mfccs} must not exceed features.mels={self.mels}")
        if 0 < self.sample_rate < _MIN_SAMPLE_RATE:
            raise ValueError(f"features.sample_rate={self.sample_rate} is too low; give it in hertz, such as 16000")
        return self

    @property
    def window_length(self) -> int:
        """The window length in samples."""
        return round(self.sample_rate * self.window_ms / 1000)

    @property
    def hop_length(self) -> int:
        """The frame interval in samples."""
        return round(self.sample_rate * self.hop_ms / 1000)

    @property
    def fft_size(self) -> int:
        """The smallest power of two that holds a window."""
        return 1 << (self.window_length - 1).bit_length()


class ClipReadConfig(TableReadConfig):
    """How manifests and audio files are read."""

    max_seconds: PositiveFloat = Field(
        300, description="The maximum duration of a clip, in seconds. A longer clip is a bad record."
    )


class SpeechBaselineConfig(JobConfig, ClipReadConfig, SplitFilesConfig):
    """The settings that all speech baselines share."""

    baseline: str = Field(description=_BASELINE_DESCRIPTION)
    features: AudioFeatureConfig = Field(
        default_factory=AudioFeatureConfig, description="The sample rate, frame sizes and feature counts."
    )
    dev_fraction: float = Field(
        0.1, gt=0, lt=1, description="The fraction of the training clips to hold out if the data has no dev split."
    )
    dev_speaker: str | None = Field(
        None, description="A speaker whose clips become the dev split, and are removed from every other split."
    )
    executor: Literal["auto", "ray", "local"] = Field(
        "auto",
        description="Where features are extracted: on Ray or in this process. auto uses Ray only if the corpus is "
        "large enough to repay its startup time.",
    )
    workers: PositiveInt | None = Field(
        None, description="The number of feature extraction workers. If unset, the available CPUs determine it."
    )


class FeatureExtractionConfig(SpeechBaselineConfig):
    """The config of `baseline features`."""

    baseline: Literal["features"] = Field("features", description=_BASELINE_DESCRIPTION)


class SpeechRecognitionConfig(SpeechBaselineConfig):
    """The settings that both speech recognizers share."""

    words: WordTokenizerConfig = Field(
        default_factory=WordTokenizerConfig, description="How transcripts are split into words."
    )
    lexicon: str | None = Field(
        None,
        description="The path of a pronunciation lexicon, in CMUdict's format or as a CSV. It is required by hmm, "
        "and by ctc with model.units=phonemes.",
    )


class GmmHmmModelConfig(Config):
    """The size of a GMM-HMM, and its training and decoding settings."""

    states: PositiveInt = Field(3, description="The number of left-to-right HMM states for each phoneme.")
    gaussians: PositiveInt = Field(16, description="The maximum number of diagonal Gaussians for each state.")
    passes: PositiveInt = Field(
        3, description="The number of re-estimation and alignment passes after each doubling of the Gaussians."
    )
    word_penalty: float = Field(
        40,
        description="The insertion penalty for each recognized word, in nats. Increase it if long words are "
        "recognized as several short ones.",
    )


class HmmConfig(SpeechRecognitionConfig):
    """The config of `baseline hmm`."""

    baseline: Literal["hmm"] = Field("hmm", description=_BASELINE_DESCRIPTION)
    model: GmmHmmModelConfig = Field(default_factory=GmmHmmModelConfig, description="The settings of the GMM-HMM.")


class CtcModelConfig(RnnConfig):
    """The architecture and the data augmentation of a CTC acoustic model."""

    encoder: Literal["rnn", "transformer"] = Field(
        "rnn", description="The encoder: a bidirectional RNN, or a Transformer with rotary position embeddings."
    )
    heads: PositiveInt = Field(
        4, description="The number of attention heads of the Transformer. Twice this number must divide model.hidden."
    )
    units: Literal["characters", "phonemes"] = Field(
        "characters", description="The output units of the model. Phonemes require --lexicon."
    )
    stride: PositiveInt = Field(
        2,
        description="The number of consecutive frames that are stacked into one encoder step. Decrease it if "
        "transcripts are too long for their audio.",
    )
    time_masking: Probability = Field(
        0.1, description="The approximate fraction of the frames that SpecAugment masks in training."
    )
    band_masking: Probability = Field(
        0.15, description="The approximate fraction of the mel bands that SpecAugment masks in training."
    )
    gain_db: NonNegativeFloat = Field(
        4.0, description="The standard deviation, in decibels, of the random gain applied to each training clip."
    )

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.encoder == "transformer" and self.hidden % (2 * self.heads):
            raise ValueError(f"model.hidden={self.hidden} must be a multiple of twice model.heads={self.heads}")
        return self


class CtcDecoderConfig(Config):
    """The settings of the CTC prefix beam search."""

    width: NonNegativeInt = Field(
        16, description="The beam width. 0 selects greedy decoding, which does not use the language model."
    )
    lm_weight: NonNegativeFloat = Field(
        0.5, description="The weight of the language model's log probability, relative to the acoustic model's."
    )
    word_bonus: float = Field(
        1.0, description="The score added for each word, in nats. Increase it if the decoder omits words."
    )
    unknown_penalty: NonNegativeFloat = Field(
        8.0, description="The penalty, in nats, for a word that is not in the language model's vocabulary."
    )


class CtcConfig(NeuralBaselineConfig, SpeechRecognitionConfig):
    """The config of `baseline ctc`."""

    baseline: Literal["ctc"] = Field("ctc", description=_BASELINE_DESCRIPTION)
    model: CtcModelConfig = Field(default_factory=CtcModelConfig, description="The settings of the acoustic model.")
    beam: CtcDecoderConfig = Field(default_factory=CtcDecoderConfig, description="The settings of the beam search.")
    lm: str | None = Field(
        None,
        description="The run directory of a `baseline ngram` model to decode with. If unset, a 3-gram model is fitted "
        "to the training transcripts.",
    )


class WaveNetModelConfig(Config):
    """The architecture of a WaveNet."""

    layers: int = Field(
        10, ge=1, le=14, description="The number of layers in each cycle. Their dilations double, starting from 1."
    )
    cycles: PositiveInt = Field(1, description="The number of times that the cycle of dilations is repeated.")
    hidden: int = Field(32, ge=2, description="The number of residual channels.")
    skip: int = Field(96, ge=2, description="The number of skip channels.")
    condition: Literal["mel", "speaker", "label", "none"] = Field(
        "mel",
        description="What generation is conditioned on: mel frames, the speaker, the transcript as a class label, or "
        "nothing.",
    )

    @property
    def dilations(self) -> list[int]:
        return [2**exponent for exponent in range(self.layers)] * self.cycles

    @property
    def receptive_field(self) -> int:
        """The number of previous samples that a prediction depends on."""
        return 1 + sum(self.dilations)


class WaveNetConfig(NeuralBaselineConfig, SpeechBaselineConfig):
    """The config of `baseline wavenet`."""

    baseline: Literal["wavenet"] = Field("wavenet", description=_BASELINE_DESCRIPTION)
    model: WaveNetModelConfig = Field(default_factory=WaveNetModelConfig, description="The settings of the WaveNet.")
    recogniser: str | None = Field(
        None,
        description="The run directory of a `baseline hmm` or `baseline ctc` model. It transcribes up to 300 "
        "resynthesized dev clips, and the result reports its scores as `understood`.",
    )
