"""The reference model for WaveNet: linear prediction of each sample, with a Laplace error of adaptive scale."""

from collections.abc import Sequence

import numpy as np
import scipy.signal
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view

from lexkiln.baselines.speech.features.quantization import MU_LAW_LEVELS, decode_mu_law

_ORDER = 32
_REWEIGHTING_ITERATIONS = 3
_SCALE_DECAY = 0.9
_MIN_SCALE = 1e-4
_UNIFORM_WEIGHT = 0.001  # Mixing in a uniform distribution bounds the cost of a sudden sound.


def compute_linear_predictor_bits(train_clips: Sequence[np.ndarray], dev_clips: Sequence[np.ndarray]) -> float:
    """Return the bits per sample on `dev_clips` of a predictor fitted to `train_clips`. Clips are mu-law codes."""
    coefficients = _fit_coefficients(train_clips)
    bin_edges = np.array([-np.inf, *decode_mu_law(np.arange(MU_LAW_LEVELS - 1) + 0.5), np.inf])
    total_bits = 0.0
    for codes in dev_clips:
        _, means, scales = _predict_samples(codes, coefficients)
        lower_cdf = scipy.stats.laplace.cdf(bin_edges[codes], means, scales)
        upper_cdf = scipy.stats.laplace.cdf(bin_edges[codes + 1], means, scales)
        probabilities = (1 - _UNIFORM_WEIGHT) * (upper_cdf - lower_cdf) + _UNIFORM_WEIGHT / MU_LAW_LEVELS
        total_bits -= np.log2(probabilities).sum()
    return float(total_bits / sum(map(len, dev_clips)))


def _fit_coefficients(clips: Sequence[np.ndarray]) -> np.ndarray:
    """Fit by iteratively reweighted least squares, which divides each error by its predicted scale."""
    coefficients = np.zeros(_ORDER)
    for _ in range(_REWEIGHTING_ITERATIONS):
        gram = np.zeros((_ORDER + 1, _ORDER + 1))
        for codes in clips:
            windows, _, scales = _predict_samples(codes, coefficients)
            weighted_windows = windows / scales[:, None]
            gram += weighted_windows.T @ weighted_windows
        coefficients = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0]
    return coefficients


def _predict_samples(codes: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the window that ends at each sample, [sample_count, order + 1], and its predicted mean and scale.

    The scale is an exponential moving average of the previous absolute errors.
    """
    windows = sliding_window_view(np.pad(decode_mu_law(codes), (_ORDER, 0)), _ORDER + 1)
    means = windows[:, :-1] @ coefficients
    absolute_errors = np.abs(windows[:, -1] - means)
    scales = scipy.signal.lfilter([0, 1 - _SCALE_DECAY], [1, -_SCALE_DECAY], absolute_errors) + _MIN_SCALE
    return windows, means, scales
