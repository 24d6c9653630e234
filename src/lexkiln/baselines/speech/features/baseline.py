"""`baseline features`: writes the mel spectrograms and MFCCs of a corpus, and analyzes individual clips."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import Field

from lexkiln.baselines import plots
from lexkiln.baselines.artifacts import NamedArrays, fit_or_load_result, load_baseline_model, save_baseline_model
from lexkiln.baselines.speech.audio import AudioClip
from lexkiln.baselines.speech.config import AudioFeatureConfig, ClipReadConfig, FeatureExtractionConfig
from lexkiln.baselines.speech.corpus import find_clips, find_input_clips
from lexkiln.baselines.speech.features import formants, spectra
from lexkiln.baselines.speech.features.extraction import extract_audio_features
from lexkiln.baselines.speech.features.plotting import plot_speech_features
from lexkiln.baselines.speech.features.quantization import MU_LAW_BITS, decode_mu_law, encode_mu_law, quantize_pcm
from lexkiln.config import build_config
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory

_CLIPS_PER_FILE = 2000


class _PredictConfig(ClipReadConfig):
    plot: str | None = Field(None, description="The path of a new image file for a figure of the first input clip.")


def train(data: str | Path, run: RunDirectory, config: FeatureExtractionConfig) -> dict[str, Any]:
    """Write the features of every clip in `data`, and a figure of the first clip, to `run`."""
    drop_counts = Counter[str]()
    clips = find_clips(data, config, drop_counts, run.directory)
    features = extract_audio_features({"train": clips}, spectra.compute_mel_spectrograms, config, drop_counts, run)
    feature_config = features.feature_config
    examples = features.splits["train"]
    if not examples:
        raise UserError(f"none of the clips in {data} can be read")

    def write_outputs() -> dict[str, Any]:
        save_baseline_model(run, {"framing": feature_config.model_dump()}, {})
        _write_feature_files(run.directory, examples, feature_config)
        first_clip, _ = examples[0]
        waveform = first_clip.read_waveform(feature_config.sample_rate, config.max_seconds)
        plot_speech_features(run.directory / "features.png", waveform, feature_config)
        metrics = {"frames": sum(len(mels) for _, mels in examples), "sample_rate": feature_config.sample_rate}
        return {"examples": len(examples), "metrics": metrics, "dropped": dict(drop_counts)}

    return fit_or_load_result(config, run, features.fingerprint, features.splits, write_outputs)


def _write_feature_files(
    directory: Path, examples: Sequence[tuple[AudioClip, np.ndarray]], feature_config: AudioFeatureConfig
) -> None:
    for file_index, start in enumerate(range(0, len(examples), _CLIPS_PER_FILE)):
        arrays: NamedArrays = {}
        for clip, mels in examples[start : start + _CLIPS_PER_FILE]:
            arrays[f"{clip.name}:mel"] = mels
            arrays[f"{clip.name}:mfcc"] = spectra.compute_mfccs(mels, feature_config)
        (directory / f"features-{file_index:05}.safetensors").write_bytes(safetensors.numpy.save(arrays))


def summarize_waveform(waveform: np.ndarray, feature_config: AudioFeatureConfig) -> dict[str, Any]:
    """Return the duration, the formants, and the signal-to-noise ratios after 8-bit quantization of `waveform`.

    Each formant is the median over the frames whose energy is within 10 dB of the loudest frame's.
    """
    frame_blocks = spectra.iter_windowed_frames([waveform], feature_config)
    energies = np.concatenate([np.square(frames).sum(1) for frames in frame_blocks])
    polynomials, _ = formants.compute_lpc([waveform], feature_config)
    formant_tracks = formants.estimate_formants(polynomials[energies > energies.max() / 10], feature_config)
    return {
        "seconds": len(waveform) / feature_config.sample_rate,
        "formants_hz": [float(np.nanmedian(track)) for track in formant_tracks.T if not np.isnan(track).all()],
        "pcm_snr_db": _compute_snr_db(waveform, quantize_pcm(waveform, MU_LAW_BITS)),
        "mu_law_snr_db": _compute_snr_db(waveform, decode_mu_law(encode_mu_law(waveform))),
    }


def _compute_snr_db(waveform: np.ndarray, quantized: np.ndarray) -> float:
    noise_db = spectra.convert_power_to_db(np.square(quantized - waveform).sum())
    return float(spectra.convert_power_to_db(waveform @ waveform) - noise_db)


def predict(run: RunDirectory, inputs: Sequence[str | Path], overrides: Sequence[str]) -> dict[str, Any]:
    """Return `summarize_waveform` of each clip in `inputs`, using the feature settings of `run`."""
    config = build_config(_PredictConfig, overrides)
    stored_metadata, _ = load_baseline_model(run)
    feature_config = AudioFeatureConfig(**stored_metadata["framing"])
    predictions = []
    for index, clip in enumerate(find_input_clips(inputs, config)):
        waveform = clip.read_waveform(feature_config.sample_rate, config.max_seconds)
        predictions.append({"input": clip.name, **summarize_waveform(waveform, feature_config)})
        if config.plot and index == 0:
            plot_speech_features(plots.require_new_plot_path(config.plot), waveform, feature_config)
    return {"predictions": predictions}
