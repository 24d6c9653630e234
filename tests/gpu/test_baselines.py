"""The neural baselines train on a GPU as they do on a CPU."""

import pytest

from support import sounds, toys
from support.runs import assert_same_training, run_cli_json

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
COMMON_OVERRIDES = (
    "train.steps=4",
    "train.global_batch=8",
    "model.hidden=32",
    "optimizer.kind=adamw",
    "optimizer.lr=0.001",
)
NO_AUGMENTATION = ("model.dropout=0", "model.time_masking=0", "model.band_masking=0", "model.gain_db=0")


@pytest.mark.parametrize(
    ("name", "write_data", "overrides"),
    [
        ("rnn-lm", toys.write_long_range_corpus, ["model.dropout=0"]),
        ("elmo", toys.write_long_range_corpus, ["model.cell=gru"]),
        (
            "rnn-tag",
            lambda path: toys.write_tagged_corpus(path.with_suffix(".jsonl")),
            ["model.dropout=0", "model.word_dropout=0"],
        ),
        ("forecast", toys.write_seasonal_series, []),
        ("seq2seq", toys.write_number_translation_corpus, ["model.dropout=0"]),
        ("transformer", toys.write_number_translation_corpus, ["model.dropout=0"]),
        ("ctc", lambda path: sounds.write_speech_corpus(path)[0], NO_AUGMENTATION),
        ("wavenet", lambda path: sounds.write_speech_corpus(path, 2)[0], []),
    ],
)
def test_baseline_on_gpu_matches_cpu(name, write_data, overrides, tmp_path, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    data = write_data(tmp_path / "data")
    for device in ("cpu", "cuda"):
        all_overrides = [*COMMON_OVERRIDES, *overrides, f"train.device={device}"]
        run_cli_json("baseline", name, "--data", data, "--out", tmp_path / device, "--set", *all_overrides)
    assert_same_training(tmp_path / "cuda", tmp_path / "cpu", 5e-3)  # cuDNN's RNNs multiply in TF32.
