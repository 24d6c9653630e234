"""A figure of each stage of speech analysis, from the waveform to formants and MFCCs."""

from pathlib import Path
from typing import Any

import numpy as np

from lexkiln.baselines import plots
from lexkiln.baselines.speech.config import AudioFeatureConfig
from lexkiln.baselines.speech.features import formants, spectra
from lexkiln.baselines.speech.features.quantization import MU_LAW_BITS, decode_mu_law, encode_mu_law, quantize_pcm

_EXCERPT_SAMPLE_COUNT = 48
_MIN_STD = 1e-6
_IMAGE_STYLE = {"origin": "lower", "aspect": "auto", "cmap": "magma"}


def plot_speech_features(path: Path, waveform: np.ndarray, feature_config: AudioFeatureConfig) -> None:
    """Write a six-panel figure of `waveform` to `path`."""
    sample_rate = feature_config.sample_rate
    seconds = len(waveform) / sample_rate
    frame_blocks = spectra.iter_windowed_frames([waveform], feature_config)
    powers = np.concatenate([spectra.compute_power_spectrum(frames, feature_config) for frames in frame_blocks])
    spectrogram_db = spectra.convert_power_to_db(powers)
    loudest_index = int(powers.sum(1).argmax())
    polynomials, residual_powers = formants.compute_lpc([waveform], feature_config)
    formant_tracks = formants.estimate_formants(polynomials, feature_config)
    envelopes = formants.compute_spectral_envelopes(polynomials, residual_powers, feature_config)
    envelope_db = spectra.convert_power_to_db(envelopes[loudest_index])
    excerpt_start = loudest_index * feature_config.hop_length // 2

    with plots.open_figure(path, 12, 10) as figure:
        axes = figure.subplots(3, 2)
        axes[0, 0].plot(np.arange(len(waveform)) / sample_rate, waveform, linewidth=0.6)
        axes[0, 0].set(title="Samples", xlabel="seconds")
        _plot_quantization(axes[0, 1], waveform[excerpt_start : excerpt_start + _EXCERPT_SAMPLE_COUNT])
        _plot_spectrogram(axes[1, 0], spectrogram_db, formant_tracks, seconds, feature_config)
        _plot_spectrum(
            axes[1, 1], spectrogram_db[loudest_index], envelope_db, formant_tracks[loudest_index], sample_rate
        )
        _plot_mels_and_mfccs(axes[2, 0], axes[2, 1], waveform, feature_config)


def _plot_quantization(axes: Any, excerpt: np.ndarray) -> None:
    axes.plot(excerpt, color="0.6", label="as recorded")
    axes.plot(quantize_pcm(excerpt, MU_LAW_BITS), drawstyle="steps-mid", label="8-bit PCM")
    axes.plot(decode_mu_law(encode_mu_law(excerpt)), drawstyle="steps-mid", label="8-bit mu-law")
    axes.set(title="Quantization", xlabel="samples")
    axes.legend()


def _plot_spectrogram(
    axes: Any, spectrogram_db: np.ndarray, formant_tracks: np.ndarray, seconds: float, config: AudioFeatureConfig
) -> None:
    min_db = spectrogram_db.max() - spectra.DYNAMIC_RANGE_DB
    axes.imshow(spectrogram_db.T, extent=(0, seconds, 0, config.sample_rate / 2), vmin=min_db, **_IMAGE_STYLE)
    frame_times = np.arange(len(formant_tracks)) * config.hop_length / config.sample_rate
    axes.plot(frame_times, formant_tracks, ".", color="cyan", markersize=4)
    axes.set(title="Spectrogram and formants", xlabel="seconds", ylabel="Hz")


def _plot_spectrum(
    axes: Any, spectrum_db: np.ndarray, envelope_db: np.ndarray, formants_hz: np.ndarray, sample_rate: int
) -> None:
    frequencies = np.linspace(0, sample_rate / 2, len(spectrum_db))
    axes.plot(frequencies, spectrum_db, color="0.6", label="FFT")
    axes.plot(frequencies, envelope_db, label="envelope")
    axes.plot(formants_hz, np.interp(formants_hz, frequencies, envelope_db), "o", label="formants")
    axes.set(title="The loudest frame", xlabel="Hz", ylabel="dB")
    axes.legend()


def _plot_mels_and_mfccs(mel_axes: Any, mfcc_axes: Any, waveform: np.ndarray, config: AudioFeatureConfig) -> None:
    seconds = len(waveform) / config.sample_rate
    (mels,) = spectra.compute_mel_spectrograms([waveform], config)
    mel_axes.imshow(mels.T, extent=(0, seconds, 0, config.mels), **_IMAGE_STYLE)
    mel_axes.set(title="Mel spectrogram", xlabel="seconds", ylabel="band")
    mfccs = spectra.compute_mfccs(mels, config)
    standardized = (mfccs - mfccs.mean(0)) / mfccs.std(0).clip(_MIN_STD)
    mfcc_axes.imshow(standardized.T, extent=(0, seconds, 0, mfccs.shape[1]), **_IMAGE_STYLE)
    mfcc_axes.set(title="MFCCs, deltas and delta-deltas, each standardized", xlabel="seconds")
