"""Quantization of samples in [-1, 1]: uniform (PCM), or with finer steps near zero (mu-law)."""

import numpy as np

MU_LAW_BITS = 8
MU_LAW_LEVELS = 1 << MU_LAW_BITS
_MU = MU_LAW_LEVELS - 1


def quantize_pcm(waveform: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return `waveform` rounded to the values that PCM of `bit_depth` can represent, still as floats."""
    scale = 1 << (bit_depth - 1)
    return np.rint(waveform * scale).clip(-scale, scale - 1) / scale


def encode_mu_law(waveform: np.ndarray) -> np.ndarray:
    """Return the integer code, from 0 to 255, of each sample of `waveform`."""
    companded = np.sign(waveform) * np.log1p(_MU * np.abs(waveform).clip(max=1)) / np.log(MU_LAW_LEVELS)
    return np.rint((companded + 1) * _MU / 2).astype(np.int64)


def decode_mu_law(codes: np.ndarray) -> np.ndarray:
    companded = 2 * codes / _MU - 1
    return np.sign(companded) * (MU_LAW_LEVELS ** np.abs(companded) - 1) / _MU
