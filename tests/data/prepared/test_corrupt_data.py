"""No command uses corrupt stored data."""

import shutil
from collections import Counter

import numpy as np
import pytest

from lexkiln import api
from lexkiln.baselines.speech.audio import AudioClip
from lexkiln.baselines.speech.config import FeatureExtractionConfig
from lexkiln.baselines.speech.features import spectra
from lexkiln.baselines.speech.features.extraction import extract_audio_features
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from support.runs import make_pretrain_kwargs
from support.sounds import write_synthetic_utterance


def corrupt_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("command", ["pretrain", "export", "evaluate"])
@pytest.mark.slow
def test_command_rejects_corrupt_shard(command, suffix, data_for, trained, tmp_path):
    data = shutil.copytree(data_for("gpt-tiny"), tmp_path / "data")
    for path in data.glob(f"shards/*{suffix}"):
        corrupt_second_half(path)
    commands = {
        "pretrain": lambda: api.pretrain(**make_pretrain_kwargs("gpt-tiny", data, tmp_path / "run")),
        "export": lambda: api.export(data, out=tmp_path / "exported"),
        "evaluate": lambda: api.evaluate("perplexity", model=trained("gpt-tiny"), data=data),
    }
    with pytest.raises(UserError, match=rf"the shard .*\{suffix} is damaged"):
        commands[command]()
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("corrupt_counts", [False, True])
@pytest.mark.parametrize("has_checksum", [False, True])
def test_corrupt_speech_features_are_extracted_again(corrupt_counts, has_checksum, tmp_path):
    write_synthetic_utterance(tmp_path / "clip.wav", "aiu")
    run = RunDirectory(tmp_path / "run")

    def extract_features():
        splits = {"train": [AudioClip("clip", tmp_path / "clip.wav")]}
        return (
            extract_audio_features(splits, spectra.compute_mel_spectrograms, FeatureExtractionConfig(), Counter(), run)
            .splits["train"][0][1]
            .copy()
        )

    expected = extract_features()
    (checksum_path,) = run.prepared_directory.glob("*.checksum")
    corrupt_second_half(checksum_path.with_suffix(".counts.npy" if corrupt_counts else ".npy"))
    if not has_checksum:
        checksum_path.unlink()
    np.testing.assert_array_equal(extract_features(), expected)
