"""The transcribed corpus and the scoring that both recognizers share."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln.baselines.artifacts import PredictionRows, score_baseline_splits
from lexkiln.baselines.speech.audio import AudioClip
from lexkiln.baselines.speech.config import AudioFeatureConfig, ClipReadConfig, SpeechRecognitionConfig
from lexkiln.baselines.speech.corpus import load_clip_splits
from lexkiln.baselines.speech.features.extraction import compute_normalized_mel_spectrograms, extract_audio_features
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data.labeled.splits import require_nonempty_splits
from lexkiln.data.sampling import sample_evenly
from lexkiln.errors import UserError
from lexkiln.evaluation.metrics.error_rates import compute_transcript_metrics
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

Recognizer = Callable[[Sequence[np.ndarray]], Sequence[Sequence[str]]]  # Maps mel spectrograms to lists of words.

_SCORED_TRAIN_CLIP_COUNT = 100
_MAX_CONNECTED_EXAMPLES = 500
_MAX_CONNECTED_WORDS = 5
_MAX_LISTED_WORDS = 12
_MAX_LISTED_CLIPS = 5


@dataclass(frozen=True)
class Utterance:
    """A clip, its mel spectrogram of shape [frame_count, mels], and the words of its transcript."""

    clip: AudioClip
    mels: np.ndarray
    words: list[str]


def tokenize_transcript(text: str, word_tokenizer: WordTokenizerConfig) -> list[str]:
    """Return the words of `text` without its punctuation, which is not spoken."""
    return [word for word in word_tokenizer.tokenize(text) if re.search(r"\w", word)]


def compute_clip_mel_spectrogram(
    clip: AudioClip, feature_config: AudioFeatureConfig, config: ClipReadConfig
) -> np.ndarray:
    waveform = clip.read_waveform(feature_config.sample_rate, config.max_seconds)
    return compute_normalized_mel_spectrograms([waveform], feature_config)[0]


def group_utterances_by_speaker(utterances: Sequence[Utterance], max_size: int, seed: int) -> list[list[Utterance]]:
    """Return disjoint random groups of 2 to `max_size` utterances by one speaker. A single leftover is unused."""
    rng = np.random.default_rng(seed)
    utterances_by_speaker = defaultdict(list)
    for index in rng.permutation(len(utterances)):
        utterances_by_speaker[utterances[index].clip.speaker].append(utterances[index])
    groups = []
    for remaining in utterances_by_speaker.values():
        while len(remaining) > 1:
            group_size = min(int(rng.integers(2, max_size + 1)), len(remaining))
            groups.append([remaining.pop() for _ in range(group_size)])
    return groups


class TranscribedCorpus:
    """The utterances of each split of `data`. A training clip with a word outside `lexicon` is a bad record."""

    def __init__(
        self, data: str | Path, run: RunDirectory, config: SpeechRecognitionConfig, lexicon: Container[str] | None
    ) -> None:
        self._config = config
        self._run = run
        self._drop_counts = Counter[str]()
        clip_splits, self.overlap = load_clip_splits(data, config, self._drop_counts, run)
        words_by_text = {
            clip.text: tokenize_transcript(clip.text or "", config.words)
            for clips in clip_splits.values()
            for clip in clips
        }
        clip_splits = self._drop_untranscribed_clips(clip_splits, words_by_text)
        train_words = {word for clip in clip_splits["train"] for word in words_by_text[clip.text]}
        unknown_words = {word for word in train_words if lexicon and word not in lexicon}
        if unknown_words:  # Raises before the slow feature extraction. If skipped, the clips are counted below.
            listed_words = ", ".join(sorted(unknown_words)[:_MAX_LISTED_WORDS])
            BadRecordHandler(config.bad_records).handle(
                UserError(
                    f"the lexicon lacks {len(unknown_words):,} word(s): {listed_words}; "
                    "add them, or set bad_records=skip to drop their clips"
                )
            )

        features = extract_audio_features(
            clip_splits, compute_normalized_mel_spectrograms, config, self._drop_counts, run
        )
        self.feature_config = features.feature_config
        self.fingerprint = features.fingerprint
        self.splits = {
            split: [Utterance(clip, mels, words_by_text[clip.text]) for clip, mels in examples]
            for split, examples in features.splits.items()
        }
        require_nonempty_splits(self.splits, f"{data} has too few clips")
        self.drop_train_utterances(
            "unknown_word",
            "have a word that the lexicon lacks",
            lambda utterance: not unknown_words.isdisjoint(utterance.words),
        )
        self.has_isolated_words = all(
            len(utterance.words) == 1 for utterances in self.splits.values() for utterance in utterances
        )

    def _drop_untranscribed_clips(
        self, clip_splits: Mapping[str, list[AudioClip]], words_by_text: Mapping[str | None, list[str]]
    ) -> dict[str, list[AudioClip]]:
        """Return `clip_splits` without the clips that have no words, which are bad records."""
        untranscribed = [clip for clips in clip_splits.values() for clip in clips if not words_by_text[clip.text]]
        if untranscribed:
            error = UserError(
                f"{untranscribed[0].name} has no transcript; use a manifest with the columns path and text"
            )
            if not any(words_by_text.values()):
                raise error
            handler = BadRecordHandler(self._config.bad_records, self._drop_counts)
            handler.handle(error, "no_transcript", len(untranscribed))
        return {split: [clip for clip in clips if words_by_text[clip.text]] for split, clips in clip_splits.items()}

    def drop_train_utterances(self, reason: str, description: str, should_drop: Callable[[Utterance], bool]) -> None:
        """Remove the training utterances for which `should_drop` is True, and count them under `reason`.

        `description` completes the sentence "These clips ...". Other splits are unchanged, so that every score covers
        an entire split.
        """
        remaining_utterances = []
        dropped_names = []
        for utterance in self.splits["train"]:
            if should_drop(utterance):
                dropped_names.append(utterance.clip.name)
            else:
                remaining_utterances.append(utterance)
        if not dropped_names:
            return
        if not remaining_utterances:
            raise UserError(f"all training clips {description}")
        listed_names = ", ".join(dropped_names[:_MAX_LISTED_CLIPS])
        log.warning(f"Dropped {len(dropped_names):,} clip(s) that {description}: {listed_names}")
        self._drop_counts[reason] = len(dropped_names)
        self.splits["train"] = remaining_utterances

    def score(self, recognize: Recognizer, recognize_connected: Recognizer) -> dict[str, Any]:
        """Return the scores of `recognize` on the held-out splits, and on a sample of the training split.

        If every clip is one word, `recognize_connected` is also scored, on concatenations of two to five dev clips.
        """
        result = score_baseline_splits(
            self._run, self.splits, lambda utterances: score_utterances(utterances, recognize)
        )
        if self.has_isolated_words:
            groups = group_utterances_by_speaker(self.splits["dev"], _MAX_CONNECTED_WORDS, seed=0)
            if groups:
                connected = [self._concatenate_utterances(group) for group in groups[:_MAX_CONNECTED_EXAMPLES]]
                result["connected"], _ = score_utterances(connected, recognize_connected)
        train_result, _ = score_utterances(sample_evenly(self.splits["train"], _SCORED_TRAIN_CLIP_COUNT), recognize)
        return result | {"train": train_result, "dropped": dict(self._drop_counts)}

    def _concatenate_utterances(self, utterances: list[Utterance]) -> Utterance:
        """Concatenate the waveforms of `utterances`, and compute the features of the result."""
        sample_rate = self.feature_config.sample_rate
        waveforms = [utterance.clip.read_waveform(sample_rate, self._config.max_seconds) for utterance in utterances]
        (mels,) = compute_normalized_mel_spectrograms([np.concatenate(waveforms)], self.feature_config)
        return Utterance(utterances[0].clip, mels, [word for utterance in utterances for word in utterance.words])


def score_utterances(utterances: Sequence[Utterance], recognize: Recognizer) -> tuple[dict[str, Any], PredictionRows]:
    """Return the error rates of `recognize` on `utterances`, and a prediction row for each."""
    hypotheses = recognize([utterance.mels for utterance in utterances])
    rows = [
        {"input": utterance.clip.name, "output": " ".join(hypothesis), "true": " ".join(utterance.words)}
        for utterance, hypothesis in zip(utterances, hypotheses, strict=True)
    ]
    metrics = compute_transcript_metrics([utterance.words for utterance in utterances], hypotheses)
    return {"examples": len(rows), "metrics": metrics}, rows
