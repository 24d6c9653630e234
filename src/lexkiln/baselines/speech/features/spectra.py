"""Power spectra, mel spectrograms and MFCCs, with librosa's definitions but with frames on the first axis."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from lexkiln.baselines.speech.config import AudioFeatureConfig
from lexkiln.errors import UserError

DYNAMIC_RANGE_DB = 80
_FRAMES_PER_BLOCK = 512  # A block fits in the CPU cache.
_MIN_POWER = 1e-10
_DELTA_RADIUS = 2
# Slaney's mel scale is linear below 1 kHz, and logarithmic above.
_BREAK_HZ = 1000
_BREAK_MEL = 15
_MELS_PER_HZ = _BREAK_MEL / _BREAK_HZ
_LOG_STEP = np.log(6.4) / 27


def iter_windowed_frames(waveforms: Sequence[np.ndarray], config: AudioFeatureConfig) -> Iterator[np.ndarray]:
    """Yield the Hann-windowed frames of all `waveforms`, in blocks of shape [frame_count, window_length].

    Frame n of a waveform is centered on its sample n * hop_length, with zeros beyond the waveform's ends.
    """
    fft_size = config.fft_size
    window_length = config.window_length
    padding = np.zeros(fft_size // 2, np.float32)
    signal = np.concatenate([part for waveform in waveforms for part in (padding, waveform, padding)], dtype=np.float32)
    offsets = np.cumsum([(fft_size - window_length) // 2, *(len(waveform) + fft_size for waveform in waveforms[:-1])])
    frame_starts = np.concatenate(
        [
            offset + np.arange(0, len(waveform) + 1, config.hop_length)
            for offset, waveform in zip(offsets, waveforms, strict=True)
        ]
    )
    all_frames = sliding_window_view(signal, window_length)
    periodic_hann = np.hanning(window_length + 1)[:-1].astype(np.float32)
    for start in range(0, len(frame_starts), _FRAMES_PER_BLOCK):
        yield all_frames[frame_starts[start : start + _FRAMES_PER_BLOCK]] * periodic_hann


def compute_power_spectrum(frames: np.ndarray, config: AudioFeatureConfig) -> np.ndarray:
    """Return the squared FFT magnitudes of `frames`, of shape [..., fft_size / 2 + 1]."""
    spectrum = scipy.fft.rfft(frames, config.fft_size)
    return np.square(spectrum.real) + np.square(spectrum.imag)


def compute_mel_spectrograms(waveforms: Sequence[np.ndarray], config: AudioFeatureConfig) -> list[np.ndarray]:
    """Return each waveform's mel spectrogram in decibels, [frame_count, mels], floored at 80 dB below its maximum."""
    filterbank = build_mel_filterbank(config)
    mel_powers = np.concatenate(
        [compute_power_spectrum(frames, config) @ filterbank for frames in iter_windowed_frames(waveforms, config)]
    )
    split_indices = np.cumsum([1 + len(waveform) // config.hop_length for waveform in waveforms[:-1]], dtype=int)
    spectrograms = np.split(convert_power_to_db(mel_powers), split_indices)
    return [np.maximum(spectrogram, spectrogram.max() - DYNAMIC_RANGE_DB) for spectrogram in spectrograms]


def convert_power_to_db(powers: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(powers, _MIN_POWER))


@functools.cache
def build_mel_filterbank(config: AudioFeatureConfig) -> np.ndarray:
    """Return triangular filters of equal area, evenly spaced on Slaney's mel scale, of shape [bin_count, mels]."""
    nyquist_hz = config.sample_rate / 2
    if nyquist_hz < _BREAK_HZ:
        max_mel = nyquist_hz * _MELS_PER_HZ
    else:
        max_mel = _BREAK_MEL + np.log(nyquist_hz / _BREAK_HZ) / _LOG_STEP
    edges_mel = np.linspace(0, max_mel, config.mels + 2)
    edges_hz = np.where(
        edges_mel < _BREAK_MEL, edges_mel / _MELS_PER_HZ, _BREAK_HZ * np.exp(_LOG_STEP * (edges_mel - _BREAK_MEL))
    )
    bin_frequencies = np.fft.rfftfreq(config.fft_size, 1 / config.sample_rate)
    filters = [
        np.interp(bin_frequencies, [lower, center, upper], [0, 2 / (upper - lower), 0])
        for lower, center, upper in sliding_window_view(edges_hz, 3)
    ]
    if not all(weights.any() for weights in filters):
        raise UserError(
            f"features.mels={config.mels} leaves a band without an FFT bin; decrease it, or increase features.window_ms"
        )
    return np.stack(filters, 1).astype(np.float32)


def compute_mfccs(mels: np.ndarray, config: AudioFeatureConfig) -> np.ndarray:
    """Return the MFCCs, deltas and delta-deltas, [frame_count, 3 * mfccs], of one clip's mel spectrogram `mels`."""
    mfccs = scipy.fft.dct(mels, norm="ortho")[:, : config.mfccs]
    deltas = _compute_deltas(mfccs)
    return np.hstack([mfccs, deltas, _compute_deltas(deltas)])


def _compute_deltas(features: np.ndarray) -> np.ndarray:
    """Return the least-squares slope of `features` over five frames, repeating the first and the last frame."""
    offsets = np.arange(-_DELTA_RADIUS, _DELTA_RADIUS + 1)
    neighborhoods = features.take(np.arange(len(features))[:, None] + offsets, 0, mode="clip")
    return (offsets / (offsets @ offsets)).astype(features.dtype) @ neighborhoods
