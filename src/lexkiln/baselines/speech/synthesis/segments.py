"""WaveNet's training examples: segments of clips, in which each frame has its mel bands and its mu-law codes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lexkiln.baselines.batching import pad_sequences
from lexkiln.baselines.speech.audio import AudioClip, normalize_peak
from lexkiln.baselines.speech.config import AudioFeatureConfig
from lexkiln.baselines.speech.corpus import MAX_SUGGESTED_NAMES
from lexkiln.baselines.speech.features.extraction import compute_normalized_mel_spectrograms
from lexkiln.baselines.speech.features.quantization import encode_mu_law
from lexkiln.baselines.speech.synthesis.wavenet_model import WaveNetMetadata
from lexkiln.config import format_suggestion
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name
from lexkiln.training.task import Batch


class AudioSegment(NamedTuple):
    """Consecutive frames of one clip."""

    frames: np.ndarray  # [frame_count, mels + hop_length]
    condition_id: int  # The index of the speaker or the label.
    context_frame_count: int = 0  # The number of leading frames that are inputs but have no loss.


def compute_mels_and_codes(waveforms: Sequence[np.ndarray], config: AudioFeatureConfig) -> list[np.ndarray]:
    """Return [frame_count, mels + hop_length] for each waveform: each complete frame's mel bands and mu-law codes."""
    hop_length = config.hop_length
    arrays = []
    for waveform, mels in zip(waveforms, compute_normalized_mel_spectrograms(waveforms, config), strict=True):
        frame_count = len(waveform) // hop_length
        codes = encode_mu_law(normalize_peak(waveform)[: frame_count * hop_length]).reshape(frame_count, hop_length)
        arrays.append(np.hstack([mels[:frame_count], codes], dtype=np.float32))
    return arrays


def get_condition_name(clip: AudioClip, condition: str) -> str:
    """Return the normalized speaker or transcript of `clip`, or "" if `condition` is neither speaker nor label."""
    return normalize_name({"speaker": clip.speaker, "label": clip.text or ""}.get(condition, ""))


def get_condition_id(name: str, metadata: WaveNetMetadata) -> int:
    """Return the index of the speaker or label `name`. Raise UserError if no training clip had it."""
    if name not in metadata.names:
        suggestion = format_suggestion(name, metadata.names[:MAX_SUGGESTED_NAMES])
        raise UserError(f"no training clip has the {metadata.model.condition} {name!r}; {suggestion}")
    return metadata.names.index(name)


def split_into_audio_segments(
    clip: AudioClip, frames: np.ndarray, metadata: WaveNetMetadata, seq_len: int
) -> list[AudioSegment]:
    """Split the `frames` of `clip` into segments of about `seq_len` samples.

    Each segment also has a full receptive field of context, so splitting does not change any sample's probability.
    """
    hop_length = metadata.framing.hop_length
    frame_count = max(seq_len // hop_length, 1)
    context_count = metadata.model.receptive_field // hop_length + 1
    condition_id = get_condition_id(get_condition_name(clip, metadata.model.condition), metadata)
    return [
        AudioSegment(
            frames[max(start - context_count, 0) : start + frame_count], condition_id, min(start, context_count)
        )
        for start in range(0, len(frames), frame_count)
    ]


def collate_audio_segments(segments: Sequence[AudioSegment], metadata: WaveNetMetadata) -> Batch:
    """Pad `segments` into the arguments of `WaveNet.forward`."""
    mel_count = metadata.framing.mels
    frames, frame_mask = pad_sequences([segment.frames for segment in segments])
    condition_ids = torch.tensor([[segment.condition_id] for segment in segments])
    context_counts = torch.tensor([[segment.context_frame_count] for segment in segments])
    loss_mask = frame_mask & (torch.arange(frame_mask.shape[1]) >= context_counts)
    inputs = {
        "codes": frames[:, :, mel_count:].long(),
        "conditioning_inputs": frames[:, :, :mel_count] if metadata.model.condition == "mel" else condition_ids,
        "loss_mask": loss_mask,
    }
    sample_count = int(loss_mask.sum()) * metadata.framing.hop_length
    return Batch(inputs, {"loss": sample_count, "tokens": sample_count})
