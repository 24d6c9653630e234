"""`baseline ctc`: speech recognition with connectionist temporal classification (CTC; Graves et al., 2006).

The CTC loss sums over all alignments of a transcript to the frames, so training needs no frame-level labels. The
output units are characters or phonemes.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field

from lexkiln import storage
from lexkiln.baselines.artifacts import NamedArrays, load_baseline_model, require_finished_run
from lexkiln.baselines.batching import LengthBucketedTask, map_in_batches, pad_sequences
from lexkiln.baselines.config import NeuralPredictConfig
from lexkiln.baselines.speech.config import ClipReadConfig, CtcConfig, CtcDecoderConfig
from lexkiln.baselines.speech.corpus import find_input_clips
from lexkiln.baselines.speech.recognition.ctc_decoder import WORD_DELIMITER_ID, CtcDecoder, UnitIds
from lexkiln.baselines.speech.recognition.ctc_model import CtcAcousticModel, CtcMetadata
from lexkiln.baselines.speech.recognition.dataset import (
    Recognizer,
    TranscribedCorpus,
    Utterance,
    compute_clip_mel_spectrogram,
    group_utterances_by_speaker,
    score_utterances,
)
from lexkiln.baselines.speech.recognition.lexicon import Lexicon, read_lexicon
from lexkiln.baselines.text.corpus import SPECIAL_TOKENS, WordVocabulary, WordVocabularyConfig
from lexkiln.baselines.text.language_modeling.kneser_ney import KneserNeyModel
from lexkiln.baselines.training import BaselineJob, init_prediction_device, restore_baseline_model
from lexkiln.config import build_config
from lexkiln.data.sampling import sample_evenly
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from lexkiln.training.task import Batch

_LM_ARRAY_PREFIX = "lm."
_LM_ORDER = 3
_UNLIMITED_VOCAB_SIZE = 1 << 30
_NORMALIZATION_CLIP_COUNT = 2000
_CONCATENATION_ROUNDS = 2
_MAX_CONCATENATED_CLIPS = 3

_Example = list[Utterance]  # Utterances that are concatenated in time.


class _PredictConfig(ClipReadConfig, NeuralPredictConfig):
    beam: CtcDecoderConfig = Field(
        default_factory=CtcDecoderConfig, description="The settings of the beam search. They default to the run's."
    )


class _ExampleEncoder:
    """Converts examples to CTC inputs and labels. The units are phonemes with a `lexicon`, or else characters."""

    def __init__(self, train_utterances: Sequence[Utterance], lexicon: Lexicon | None, stride: int) -> None:
        self._lexicon = lexicon
        self._stride = stride
        train_words = {word for utterance in train_utterances for word in utterance.words}
        train_units = {unit for word in train_words for unit in self._get_unit_sequences(word)[0]}
        self.units = ["", " ", *sorted(train_units)]  # The blank and the word delimiter come first.
        self._unit_ids = {unit: unit_id for unit_id, unit in enumerate(self.units)}

    def _get_unit_sequences(self, word: str) -> list[Sequence[str]]:
        if self._lexicon is None:
            return [word]
        return [pronunciation.split() for pronunciation in self._lexicon.get(word, [])]

    def get_spellings(self, word: str) -> list[UnitIds]:
        """Return the unit ids of each spelling or pronunciation of `word` that has only known units."""
        return [
            tuple(self._unit_ids[unit] for unit in units)
            for units in self._get_unit_sequences(word)
            if set(units) <= self._unit_ids.keys()
        ]

    def encode_labels(self, example: _Example) -> list[int]:
        """Return the first spelling of each word of `example`, each followed by the word delimiter."""
        return [
            unit_id for word in _get_words(example) for unit_id in (*self.get_spellings(word)[0], WORD_DELIMITER_ID)
        ]

    def can_align(self, example: _Example) -> bool:
        """Return True if `example` has an encoder step for each label, and for a blank between repeated labels."""
        labels = self.encode_labels(example)
        repeat_count = sum(previous == current for previous, current in itertools.pairwise(labels))
        return len(labels) + repeat_count <= math.ceil(_count_frames(example) / self._stride)

    def collate(self, examples: list[_Example]) -> Batch:
        spectrograms = [np.concatenate([utterance.mels for utterance in example]) for example in examples]
        mels, attention_mask = pad_sequences(spectrograms, self._stride)
        labels, label_mask = pad_sequences([self.encode_labels(example) for example in examples])
        inputs = {"mels": mels, "attention_mask": attention_mask, "labels": labels, "label_lengths": label_mask.sum(1)}
        return Batch(inputs, {"loss": int(label_mask.sum()), "tokens": int(attention_mask.sum())})


def _count_frames(example: _Example) -> int:
    return sum(len(utterance.mels) for utterance in example)


def _get_words(example: _Example) -> list[str]:
    return [word for utterance in example for word in utterance.words]


def plan(data: str | Path, run: RunDirectory, config: CtcConfig) -> BaselineJob[CtcAcousticModel]:
    """Load and validate the corpus `data`, and return the job that trains and scores the acoustic model."""
    uses_phonemes = config.model.units == "phonemes"
    if config.lexicon and not uses_phonemes:
        raise UserError(f"--lexicon is unused with model.units={config.model.units}; set model.units=phonemes")
    lexicon = read_lexicon(config, "model.units=phonemes") if uses_phonemes else None
    corpus = TranscribedCorpus(data, run, config, lexicon)
    encoder = _ExampleEncoder(corpus.splits["train"], lexicon, config.model.stride)
    corpus.drop_train_utterances(
        "transcript_too_long",
        f"have a transcript that is too long for their audio at model.stride={config.model.stride}",
        lambda utterance: not encoder.can_align([utterance]),
    )
    train_examples = _build_train_examples(corpus, encoder, config.train.seed)
    # An utterance that cannot be spelled or aligned has an infinite loss. It still counts in the error rates.
    dev_examples = [
        [utterance]
        for utterance in corpus.splits["dev"]
        if all(map(encoder.get_spellings, utterance.words)) and encoder.can_align([utterance])
    ]
    vocabulary, lm_arrays = _build_language_model(config, train_examples)
    metadata = _build_metadata(config, corpus, encoder, vocabulary)

    def score_model(model: CtcAcousticModel) -> dict[str, Any]:
        recognize = _build_recognizer(model, lm_arrays, config.beam)
        result = corpus.score(recognize, recognize)
        recognize_greedily = _build_recognizer(model, lm_arrays, CtcDecoderConfig(width=0))
        greedy_result, _ = score_utterances(corpus.splits["dev"], recognize_greedily)
        return result | {"greedy": greedy_result["metrics"]}

    return BaselineJob(
        config=config.resolve_train_steps(len(train_examples)),
        splits=corpus.splits,
        fingerprint=storage.compute_fingerprint([corpus.fingerprint, metadata.spellings]),
        model_class=CtcAcousticModel,
        metadata=metadata,
        task=LengthBucketedTask(train_examples, dev_examples, _count_frames, encoder.collate, config.train),
        score_fn=score_model,
        frozen_weights=lm_arrays,
        overlap=corpus.overlap,
    )


def _build_train_examples(corpus: TranscribedCorpus, encoder: _ExampleEncoder, seed: int) -> list[_Example]:
    """Return each training utterance and, for a corpus of isolated words, random concatenations of them.

    Without the concatenations, the model would learn that every clip ends after one word.
    """
    utterances = corpus.splits["train"]
    examples = [[utterance] for utterance in utterances]
    if corpus.has_isolated_words:
        for round_index in range(_CONCATENATION_ROUNDS):
            groups = group_utterances_by_speaker(utterances, _MAX_CONCATENATED_CLIPS, seed + round_index)
            examples += filter(encoder.can_align, groups)
    return examples


def _build_language_model(config: CtcConfig, train_examples: Sequence[_Example]) -> tuple[list[str], NamedArrays]:
    """Return the vocabulary and the arrays of the n-gram model in `config.lm`, or of one fitted to the transcripts."""
    if config.lm:
        lm_metadata, arrays = load_baseline_model(require_finished_run("lm", config.lm, "ngram"))
        words = lm_metadata["vocabulary"]
    else:
        sentences = [_get_words(example) for example in train_examples]
        vocabulary_config = WordVocabularyConfig(size=_UNLIMITED_VOCAB_SIZE, min_count=1)
        vocabulary = WordVocabulary.from_sentences(sentences, vocabulary_config)
        words = vocabulary.words
        arrays = KneserNeyModel.fit(vocabulary.encode(sentences), len(words), _LM_ORDER).to_arrays()
    return words, {_LM_ARRAY_PREFIX + name: array for name, array in arrays.items()}


def _build_metadata(
    config: CtcConfig, corpus: TranscribedCorpus, encoder: _ExampleEncoder, vocabulary: list[str]
) -> CtcMetadata:
    sampled_utterances = sample_evenly(corpus.splits["train"], _NORMALIZATION_CLIP_COUNT)
    sampled_frames = np.concatenate([utterance.mels for utterance in sampled_utterances])
    spellings_by_word = {word: encoder.get_spellings(word) for word in vocabulary[len(SPECIAL_TOKENS) :]}
    return CtcMetadata(
        model=config.model,
        framing=corpus.feature_config,
        mean=sampled_frames.mean(0, float).tolist(),
        spread=np.sqrt(sampled_frames.var(0, float).mean()),
        units=encoder.units,
        vocabulary=vocabulary,
        spellings={word: spellings for word, spellings in spellings_by_word.items() if spellings},
    )


def _build_recognizer(model: CtcAcousticModel, arrays: NamedArrays, beam_config: CtcDecoderConfig) -> Recognizer:
    """Return a function that runs `model`, and decodes its output with the language model in `arrays`."""
    metadata: CtcMetadata = model.metadata
    stride = metadata.model.stride
    vocabulary = WordVocabulary(metadata.vocabulary)
    lm_arrays = {
        name.removeprefix(_LM_ARRAY_PREFIX): array
        for name, array in arrays.items()
        if name.startswith(_LM_ARRAY_PREFIX)
    }
    language_model = KneserNeyModel.from_arrays(lm_arrays, len(vocabulary.words))
    unit_separator = "-" if metadata.model.units == "phonemes" else ""

    def format_unknown_word(unit_ids: UnitIds) -> str:
        return unit_separator.join(metadata.units[unit_id] for unit_id in unit_ids)

    decoder = CtcDecoder(metadata.spellings, format_unknown_word, vocabulary, language_model, beam_config)

    def decode_batch(spectrograms: list[np.ndarray]) -> list[Sequence[str]]:
        mels, attention_mask = pad_sequences(spectrograms, stride)
        batch_log_probs = model.compute_log_probs(mels.to(model.device), attention_mask.to(model.device)).cpu()
        return [
            decoder(log_probs[step_mask].numpy())
            for log_probs, step_mask in zip(batch_log_probs, attention_mask[:, ::stride], strict=True)
        ]

    return lambda spectrograms: map_in_batches(spectrograms, len, decode_batch, model.device)


@torch.no_grad()
def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Transcribe the clips in `inputs` with the model of `run`."""
    config = build_config(_PredictConfig, overrides, run.read_settings("beam."))
    stored_metadata, arrays = load_baseline_model(run)
    metadata = CtcMetadata(**stored_metadata)
    clips = find_input_clips(inputs, config)
    model = restore_baseline_model(CtcAcousticModel, metadata, arrays, init_prediction_device(config))
    recognize = _build_recognizer(model, arrays, config.beam)
    transcripts = recognize([compute_clip_mel_spectrogram(clip, metadata.framing, config) for clip in clips])
    predictions = [
        {"input": clip.name, "output": " ".join(words)} for clip, words in zip(clips, transcripts, strict=True)
    ]
    return {"predictions": predictions}
