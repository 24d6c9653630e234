"""Benchmarks on spoken digits: features against librosa, `baseline hmm` against hmmlearn, and WaveNet's cache."""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import librosa
import numpy as np
import torch
from harness import print_header, print_row, run_lexkiln, run_peer

from lexkiln.baselines import registry
from lexkiln.baselines.artifacts import load_baseline_model
from lexkiln.baselines.speech.audio import AudioClip
from lexkiln.baselines.speech.config import AudioFeatureConfig, ClipReadConfig
from lexkiln.baselines.speech.corpus import find_input_clips
from lexkiln.baselines.speech.features import spectra
from lexkiln.baselines.speech.features.extraction import compute_normalized_mel_spectrograms
from lexkiln.baselines.speech.recognition import hmm_model
from lexkiln.baselines.speech.synthesis.wavenet_model import WaveNet, WaveNetMetadata, sample_codes
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import create_weight_initializer, materialize_parameters
from lexkiln.training.device import configure_process
from lexkiln.training.run_directory import RunDirectory

FEATURE_CONFIG = AudioFeatureConfig(sample_rate=8000)
MAX_CLIP_SECONDS = 60
GENERATED_SAMPLE_COUNT = 400
MU_LAW_CODE_COUNT = 256


def measure_min_seconds(function: Callable[[], object], repeat_count: int) -> float:
    return min(timeit.repeat(function, number=1, repeat=repeat_count))


def benchmark_features(waveforms: list[np.ndarray]) -> None:
    """Time mel spectrograms and MFCCs in both libraries. Only lexkiln also computes the deltas."""
    mel_options = {
        "sr": FEATURE_CONFIG.sample_rate,
        "n_fft": FEATURE_CONFIG.fft_size,
        "win_length": FEATURE_CONFIG.window_length,
        "hop_length": FEATURE_CONFIG.hop_length,
        "n_mels": FEATURE_CONFIG.mels,
    }

    def compute_with_librosa() -> list[np.ndarray]:
        mels = [
            librosa.power_to_db(librosa.feature.melspectrogram(y=waveform, **mel_options)) for waveform in waveforms
        ]
        return [np.vstack([mel, librosa.feature.mfcc(S=mel, n_mfcc=FEATURE_CONFIG.mfccs)]).T for mel in mels]

    def compute_with_lexkiln() -> list[np.ndarray]:
        mels = spectra.compute_mel_spectrograms(waveforms, FEATURE_CONFIG)
        return [np.hstack([mel, spectra.compute_mfccs(mel, FEATURE_CONFIG)]) for mel in mels]

    expected = np.concatenate(compute_with_librosa())
    max_difference = np.abs(np.concatenate(compute_with_lexkiln())[:, : expected.shape[1]] - expected).max()
    print_header("mel and MFCC", "seconds", "largest difference")
    print_row("librosa", f"{measure_min_seconds(compute_with_librosa, 3):.3f}", "")
    print_row("lexkiln", f"{measure_min_seconds(compute_with_lexkiln, 3):.3f}", f"{max_difference:.1e}")


def benchmark_hmm(clips: list[AudioClip], waveforms: list[np.ndarray], options: argparse.Namespace) -> None:
    """Time both HMM recognizers. hmmlearn receives MFCCs, whereas lexkiln also reads the lexicon and the audio."""
    print_header("", "seconds to fit", "seconds in all", "accuracy")
    mels = list(compute_normalized_mel_spectrograms(waveforms, FEATURE_CONFIG))
    with tempfile.TemporaryDirectory() as directory:
        features = {
            f"{clip.split} {clip.text} {index}": spectra.compute_mfccs(mel, FEATURE_CONFIG)
            for index, (clip, mel) in enumerate(zip(clips, mels, strict=True))
        }
        features_path = Path(directory) / "features.npz"
        np.savez(features_path, **features)
        for gaussian_count in (1, 2):
            run = run_peer("peer_hmmlearn.py", features_path, gaussian_count, python=options.peers)
            cells = (f"{run.result['seconds']:.1f}", f"{run.seconds:.1f}", f"{run.result['accuracy']:.1%}")
            print_row(f"hmmlearn, {gaussian_count} Gaussian(s)", *cells)
        run_directory = Path(directory) / "run"
        run = run_lexkiln(
            "baseline", "hmm", "--data", options.digits, "--lexicon", options.lexicon, "--out", run_directory
        )
        metadata = hmm_model.HmmMetadata(**load_baseline_model(RunDirectory(run_directory))[0])
    train_mels = [mel for clip, mel in zip(clips, mels, strict=True) if clip.split == "train"]
    transcripts = [[clip.text] for clip in clips if clip.split == "train"]
    fit_seconds = measure_min_seconds(lambda: hmm_model.GmmHmmModel.fit(metadata, train_mels, transcripts), 1)
    cells = (f"{fit_seconds:.1f}", f"{run.seconds:.1f}", f"{run.result['metrics']['accuracy']:.1%}")
    print_row("lexkiln, compiling included", *cells)


def benchmark_wavenet() -> None:
    """Time the generation of an untrained WaveNet, without and with its cache."""
    device = torch.device("cpu")
    configure_process(device, DistributedEnvironment())
    config = registry.build_baseline_config("wavenet", ["model.condition=none"]).model
    metadata = WaveNetMetadata(model=config, framing=FEATURE_CONFIG, names=[""])
    model = WaveNet(metadata, SINGLE_RANK_GROUP, torch.float32)
    materialize_parameters(model, create_weight_initializer(0), SINGLE_RANK_GROUP, device)
    print_header("WaveNet, clips at once", "plain, samples/s", "cached")
    for batch_size in (1, 16):
        throughputs = measure_generation_throughputs(model, config.receptive_field, batch_size)
        print_row(batch_size, *(f"{throughput:,.0f}" for throughput in throughputs))


@torch.inference_mode()
def measure_generation_throughputs(model: WaveNet, receptive_field: int, batch_size: int) -> tuple[float, float]:
    """Return the samples per second without the cache, which recomputes the receptive field each time, and with it."""
    condition_ids = torch.zeros(batch_size, 1, dtype=torch.int64)
    uniform_samples = torch.rand(batch_size, GENERATED_SAMPLE_COUNT)
    codes = torch.randint(MU_LAW_CODE_COUNT, (batch_size, 1, receptive_field))
    conditioning = model.compute_conditioning(condition_ids)

    def generate_one_sample() -> object:
        return sample_codes(model.compute_logits(codes, conditioning)[:, 0, -1], uniform_samples[:, 0])

    uncached_seconds = measure_min_seconds(generate_one_sample, 8)
    cached_seconds = measure_min_seconds(lambda: model.generate(condition_ids, uniform_samples), 8)
    return batch_size / uncached_seconds, batch_size * GENERATED_SAMPLE_COUNT / cached_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits")
    parser.add_argument("lexicon")
    parser.add_argument("--peers", required=True, help="a Python interpreter that has hmmlearn installed")
    options = parser.parse_args()
    clips = find_input_clips([options.digits], ClipReadConfig())
    waveforms = [clip.read_waveform(FEATURE_CONFIG.sample_rate, MAX_CLIP_SECONDS) for clip in clips]
    benchmark_features(waveforms)
    benchmark_wavenet()
    benchmark_hmm(clips, waveforms, options)


if __name__ == "__main__":
    main()
