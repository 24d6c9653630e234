"""Linear predictive coding (LPC), which models a frame as a source filtered by the resonances of the vocal tract."""

from collections.abc import Sequence

import numpy as np

from lexkiln.baselines.speech.config import AudioFeatureConfig
from lexkiln.baselines.speech.features.spectra import compute_power_spectrum, iter_windowed_frames

_PRE_EMPHASIS_FILTER = np.array([1, -0.97])  # Removes the spectral tilt of the source.
# Diagonal loading, without which the equations of a silent frame are singular.
_RELATIVE_REGULARIZATION = 1e-6
_ABSOLUTE_REGULARIZATION = 1e-20
_MIN_FORMANT_HZ = 90
_MAX_BANDWIDTH_HZ = 400
_FORMANT_COUNT = 3


def compute_lpc(waveforms: Sequence[np.ndarray], config: AudioFeatureConfig) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear predictor to each frame of `waveforms` by the autocorrelation method.

    Return the coefficients of 1 - a₁z⁻¹ - a₂z⁻² - ..., of shape [frame_count, order + 1], and the power of the
    prediction residual, of shape [frame_count].
    """
    order = 2 + config.sample_rate // 1000  # Two poles per resonance, with one resonance per kilohertz.
    toeplitz_lags = np.abs(np.arange(order) - np.arange(order)[:, None])
    emphasized = [np.convolve(waveform, _PRE_EMPHASIS_FILTER)[:-1] for waveform in waveforms]
    polynomial_blocks = []
    residual_blocks = []
    for frames in iter_windowed_frames(emphasized, config):
        lagged_products = [
            np.vecdot(frames[:, lag:], frames[:, : config.window_length - lag], dtype=float) for lag in range(order + 1)
        ]
        autocorrelation = np.stack(lagged_products, 1)
        autocorrelation[:, 0] += _RELATIVE_REGULARIZATION * lagged_products[0] + _ABSOLUTE_REGULARIZATION
        coefficients = np.linalg.solve(autocorrelation[:, toeplitz_lags], autocorrelation[:, 1:, None])[..., 0]
        polynomials = np.insert(-coefficients, 0, 1, axis=1)
        polynomial_blocks.append(polynomials)
        residual_blocks.append(np.vecdot(polynomials, autocorrelation))
    return np.concatenate(polynomial_blocks), np.concatenate(residual_blocks)


def compute_spectral_envelopes(
    polynomials: np.ndarray, residual_powers: np.ndarray, config: AudioFeatureConfig
) -> np.ndarray:
    """Return the smooth power spectra, [frame_count, bin_count], of `compute_lpc`'s output, without pre-emphasis."""
    emphasized_envelopes = residual_powers[:, None] / compute_power_spectrum(polynomials, config)
    return emphasized_envelopes / compute_power_spectrum(_PRE_EMPHASIS_FILTER, config)


def estimate_formants(polynomials: np.ndarray, config: AudioFeatureConfig) -> np.ndarray:
    """Return the three lowest narrow resonances of each frame in hertz, [frame_count, 3], or NaN for missing ones.

    A root's angle is its frequency, and its distance from the unit circle determines its bandwidth. The roots are
    computed as the eigenvalues of companion matrices, because `np.roots` is not batched.
    """
    companion_matrices = np.tile(np.eye(polynomials.shape[1] - 1, k=-1), (len(polynomials), 1, 1))
    companion_matrices[:, 0] = -polynomials[:, 1:]
    roots = np.linalg.eigvals(companion_matrices)
    hz_per_radian = config.sample_rate / (2 * np.pi)
    frequencies = np.angle(roots) * hz_per_radian
    min_radius = np.exp(-_MAX_BANDWIDTH_HZ / 2 / hz_per_radian)
    is_formant = (roots.imag > 0) & (frequencies > _MIN_FORMANT_HZ) & (np.abs(roots) > min_radius)
    return np.sort(np.where(is_formant, frequencies, np.nan))[:, :_FORMANT_COUNT]
