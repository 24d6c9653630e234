"""Extracts the features of a corpus once, on Ray if it is large enough, and caches them in the run directory."""

import contextlib
import functools
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lexkiln import storage
from lexkiln.baselines.speech.audio import AudioClip, normalize_peak
from lexkiln.baselines.speech.config import AudioFeatureConfig, SpeechBaselineConfig
from lexkiln.baselines.speech.features.cache import is_shard_cached, read_feature_shard, write_feature_shard
from lexkiln.baselines.speech.features.spectra import compute_mel_spectrograms
from lexkiln.data.io.bad_records import BadRecordHandler
from lexkiln.data_prep.executor import PrepareOutputConfig, open_executor
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

# Maps waveforms to arrays of shape [frame_count, feature_count]. The function's name is part of the cache key.
FeatureExtractor = Callable[[Sequence[np.ndarray], AudioFeatureConfig], list[np.ndarray]]

_AUDIO_BYTES_PER_SHARD = 16 << 20
_AUDIO_BYTES_PER_SECOND = 30e6  # The estimated throughput of one worker.
_MAX_INFERRED_SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class ExtractedFeatures:
    """The readable clips of each split, with their memory-mapped features."""

    feature_config: AudioFeatureConfig  # With the sample rate resolved.
    splits: dict[str, list[tuple[AudioClip, np.ndarray]]]
    fingerprint: str


class _Shard(NamedTuple):
    path: Path
    clips: list[AudioClip]


def compute_normalized_mel_spectrograms(
    waveforms: Sequence[np.ndarray], feature_config: AudioFeatureConfig
) -> list[np.ndarray]:
    """Return the recognizers' input features: the mel spectrogram of each waveform after peak normalization."""
    return compute_mel_spectrograms([normalize_peak(waveform) for waveform in waveforms], feature_config)


def extract_audio_features(
    splits: Mapping[str, list[AudioClip]],
    extractor: FeatureExtractor,
    config: SpeechBaselineConfig,
    drop_counts: Counter[str],
    run: RunDirectory,
) -> ExtractedFeatures:
    """Apply `extractor` to the clips of `splits`, reusing cached shards, and count skipped clips in `drop_counts`.

    A shard's file name is a fingerprint of its audio and the settings, so stale features are never reused.
    """
    if run.baseline_name != config.baseline:  # Raises before the cache is written to a directory with other content.
        run.validate_resume(config, {})
    all_clips = [clip for clips in splits.values() for clip in clips]
    sample_rate = config.features.sample_rate or _infer_sample_rate(splits["train"])
    feature_config = config.features.model_copy(update={"sample_rate": sample_rate})
    cache_settings = [extractor.__name__, feature_config.model_dump(), config.bad_records, config.max_seconds]

    clips_by_shard = defaultdict(list)
    total_bytes = 0
    for clip in all_clips:
        total_bytes += clip.size_bytes
        clips_by_shard[total_bytes // _AUDIO_BYTES_PER_SHARD].append(clip)
    shards = []
    checksums_by_shard = []
    for clips in clips_by_shard.values():
        checksums = [clip.compute_checksum() for clip in clips]
        checksums_by_shard.append(checksums)
        file_name = f"{storage.compute_fingerprint([cache_settings, checksums])}.npy"
        shards.append(_Shard(run.prepared_directory.absolute() / file_name, clips))
    _extract_missing_shards(shards, total_bytes, extractor, feature_config, config)

    arrays = itertools.chain.from_iterable(read_feature_shard(shard.path) for shard in shards)
    readable_splits = {}
    for split, clips in splits.items():
        examples = [(clip, next(arrays)) for clip in clips]
        readable_splits[split] = [(clip, frames) for clip, frames in examples if len(frames)]
    drop_counts += Counter({"bad_audio": len(all_clips) - sum(map(len, readable_splits.values()))})
    labels = {split: [(clip.text, clip.speaker) for clip in clips] for split, clips in splits.items()}
    return ExtractedFeatures(feature_config, readable_splits, storage.compute_fingerprint([checksums_by_shard, labels]))


def _infer_sample_rate(clips: Sequence[AudioClip]) -> int:
    """Return the lowest rate of `clips`, up to 16 kHz. With a higher one, a model could classify by bandwidth."""
    sample_rate = _MAX_INFERRED_SAMPLE_RATE
    for clip in clips:
        # An unreadable clip is reported during extraction.
        with contextlib.suppress(UserError), clip.open_sound_file() as file:
            sample_rate = min(sample_rate, file.samplerate)
    return sample_rate


def _extract_missing_shards(
    shards: Sequence[_Shard],
    total_bytes: int,
    extractor: FeatureExtractor,
    feature_config: AudioFeatureConfig,
    config: SpeechBaselineConfig,
) -> None:
    pending_shards = [shard for shard in shards if not is_shard_cached(shard.path)]
    if not pending_shards:
        return
    # The ranks of a launcher divide the work: each starts at a different shard, and skips those that are finished.
    environment = DistributedEnvironment.from_environment()
    first_index = len(pending_shards) * environment.rank // environment.world_size
    pending_shards = pending_shards[first_index:] + pending_shards[:first_index]
    executor = "local" if environment.has_launcher else config.executor
    executor_config = PrepareOutputConfig(executor=executor, workers=config.workers)
    estimated_seconds = total_bytes * len(pending_shards) / len(shards) / _AUDIO_BYTES_PER_SECOND
    with open_executor(executor_config, len(pending_shards), estimated_seconds, None) as map_shards:
        list(map_shards(functools.partial(_extract_shard, extractor, feature_config, config), pending_shards))


def _extract_shard(
    extractor: FeatureExtractor, feature_config: AudioFeatureConfig, config: SpeechBaselineConfig, shard: _Shard
) -> None:
    """Extract and write `shard`, unless it is cached. A skipped clip is stored with 0 frames."""
    if is_shard_cached(shard.path):
        return
    bad_record_handler = BadRecordHandler(config.bad_records)
    waveforms = {}
    for index, clip in enumerate(shard.clips):
        try:
            waveforms[index] = clip.read_waveform(feature_config.sample_rate, config.max_seconds)
        except UserError as error:
            bad_record_handler.handle(UserError(f"{error}; set bad_records=skip to drop such clips"))
            log.warning(f"Dropped a clip: {error}")
    arrays = extractor(list(waveforms.values()), feature_config) if waveforms else []
    frame_counts = np.zeros(len(shard.clips), np.int64)
    frame_counts[list(waveforms)] = [len(frames) for frames in arrays]
    write_feature_shard(shard.path, np.concatenate(arrays or [np.zeros(0)]), frame_counts)
