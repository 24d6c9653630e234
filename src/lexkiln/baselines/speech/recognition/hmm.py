"""`baseline hmm`: speech recognition and forced alignment with phoneme HMMs, which a lexicon joins into words."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from lexkiln import storage
from lexkiln.baselines.artifacts import fit_or_load_result, load_baseline_model, save_baseline_model
from lexkiln.baselines.speech.config import ClipReadConfig, HmmConfig
from lexkiln.baselines.speech.corpus import find_input_clips
from lexkiln.baselines.speech.recognition.dataset import (
    Recognizer,
    TranscribedCorpus,
    Utterance,
    compute_clip_mel_spectrogram,
    tokenize_transcript,
)
from lexkiln.baselines.speech.recognition.hmm_model import SILENCE, GmmHmmModel, HmmMetadata
from lexkiln.baselines.speech.recognition.lexicon import Lexicon, read_lexicon
from lexkiln.config import build_config
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory


class _PredictConfig(ClipReadConfig):
    single: bool = Field(False, description="If true, each clip is recognized as exactly one word.")
    vocabulary: str | None = Field(
        None, description="The comma-separated words to recognize. If unset, the words of the training clips are used."
    )
    align: bool = Field(
        False, description="If true, each clip is force-aligned to its transcript in the manifest, and not recognized."
    )
    text: str | None = Field(None, description="A transcript to force-align every clip to, instead of the manifest's.")


def train(data: str | Path, run: RunDirectory, config: HmmConfig) -> dict[str, Any]:
    """Fit a GMM-HMM to the corpus `data`, save it to `run`, and return its scores."""
    lexicon = read_lexicon(config, "hmm")
    corpus = TranscribedCorpus(data, run, config, lexicon)

    def has_too_few_frames(utterance: Utterance) -> bool:
        """Every state on the shortest path through the transcript must emit at least one frame."""
        phoneme_count = sum(
            min(len(pronunciation.split()) for pronunciation in lexicon[word]) for word in utterance.words
        )
        return len(utterance.mels) < config.model.states * phoneme_count

    def fit_and_score() -> dict[str, Any]:
        utterances = corpus.splits["train"]
        metadata = _build_metadata(config, corpus, lexicon)
        spectrograms = [utterance.mels for utterance in utterances]
        model = GmmHmmModel.fit(metadata, spectrograms, [utterance.words for utterance in utterances])
        save_baseline_model(run, metadata.model_dump(), model.to_arrays())
        recognize = _build_recognizer(model, is_connected=not corpus.has_isolated_words)
        return corpus.score(recognize, _build_recognizer(model, is_connected=True))

    corpus.drop_train_utterances(
        "transcript_too_long", "have a transcript that is too long for their audio", has_too_few_frames
    )
    fingerprint = storage.compute_fingerprint([corpus.fingerprint, lexicon])
    return fit_or_load_result(config, run, fingerprint, corpus.splits, fit_and_score, corpus.overlap)


def _build_metadata(config: HmmConfig, corpus: TranscribedCorpus, lexicon: Lexicon) -> HmmMetadata:
    """Collect the training words and their phonemes, and the entries of `lexicon` that use only those phonemes."""
    vocabulary = sorted({word for utterance in corpus.splits["train"] for word in utterance.words})
    phonemes = {phoneme for word in vocabulary for pronunciation in lexicon[word] for phoneme in pronunciation.split()}
    supported_lexicon: Lexicon = {}
    for word, pronunciations in lexicon.items():
        supported = [pronunciation for pronunciation in pronunciations if phonemes.issuperset(pronunciation.split())]
        if supported:
            supported_lexicon[word] = supported
    return HmmMetadata(
        model=config.model,
        framing=corpus.feature_config,
        words=config.words,
        phonemes=[SILENCE, *sorted(phonemes)],
        lexicon=supported_lexicon,
        vocabulary=vocabulary,
    )


def _build_recognizer(model: GmmHmmModel, is_connected: bool) -> Recognizer:
    graph = model.build_recognition_graph(model.metadata.vocabulary, is_connected)
    return lambda spectrograms: [[span["word"] for span in model.decode(graph, mels)] for mels in spectrograms]


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Recognize or force-align the clips in `inputs`, and return their words and phonemes with times."""
    config = build_config(_PredictConfig, overrides)
    stored_metadata, arrays = load_baseline_model(run)
    metadata = HmmMetadata(**stored_metadata)
    model = GmmHmmModel.from_arrays(metadata, arrays)
    vocabulary = _parse_words(config.vocabulary, "vocabulary", metadata) if config.vocabulary else metadata.vocabulary
    graph = model.build_recognition_graph(vocabulary, is_connected=not config.single)
    is_forced_alignment = config.align or config.text is not None
    predictions = []
    for clip in find_input_clips(inputs, config):
        if is_forced_alignment:
            graph = model.build_alignment_graph(_parse_words(config.text or clip.text or "", clip.name, metadata))
        word_spans = model.decode(graph, compute_clip_mel_spectrogram(clip, metadata.framing, config))
        if not word_spans:
            raise UserError(f"{clip.name} is too short for {'its transcript' if is_forced_alignment else 'any word'}")
        output = " ".join(span["word"] for span in word_spans)
        predictions.append({"input": clip.name, "output": output, "words": word_spans})
    return {"predictions": predictions}


def _parse_words(text: str, source_name: str, metadata: HmmMetadata) -> list[str]:
    """Return the words of `text`. Raise UserError, naming `source_name`, if it has none or has an unsupported one."""
    words = tokenize_transcript(text, metadata.words)
    if not words:
        raise UserError(f"{source_name} has no words; for forced alignment, use a manifest or set text")
    for word in words:
        if word not in metadata.lexicon:
            raise UserError(
                f"{source_name}: {word!r} is not in the lexicon, or has a phoneme that is not in the training data"
            )
    return words
