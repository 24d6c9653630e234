"""Reading audio corpora, and extracting their features."""

import io
import tarfile
from collections import Counter

import librosa
import numpy as np
import pytest
import safetensors.numpy
import soundfile

from lexkiln import api
from lexkiln.baselines.speech.audio import AudioClip
from lexkiln.baselines.speech.config import AudioFeatureConfig, FeatureExtractionConfig, HmmConfig
from lexkiln.baselines.speech.corpus import find_clips, load_clip_splits
from lexkiln.baselines.speech.features import spectra
from lexkiln.baselines.speech.features.baseline import summarize_waveform
from lexkiln.baselines.speech.features.extraction import extract_audio_features
from lexkiln.baselines.speech.features.quantization import decode_mu_law, encode_mu_law
from lexkiln.baselines.speech.recognition.lexicon import read_lexicon
from lexkiln.config import build_config
from lexkiln.errors import UserError
from lexkiln.training.run_directory import RunDirectory
from support.sounds import VOWEL_FORMANTS, synthesize_vowel, write_synthetic_utterance
from support.toys import write_text_file


def encode_audio(waveform, sample_rate=8000, file_format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, waveform, sample_rate, subtype, format=file_format)
    return file.getvalue()


def generate_tone(frequency, sample_rate):
    """Return half a second of a sine wave with amplitude 0.4."""
    return 0.4 * np.sin(2 * np.pi * frequency * np.arange(sample_rate // 2) / sample_rate)


def load_texts_and_speakers(data, **settings):
    run = RunDirectory(data.with_name("run"))
    splits, _ = load_clip_splits(data, FeatureExtractionConfig(**settings), Counter(), run)
    return {split: [(clip.text, clip.speaker) for clip in clips] for split, clips in splits.items()}


@pytest.mark.slow
@pytest.mark.parametrize("sample_rate", [8000, 22_050])
def test_batched_mels_and_mfccs_match_librosa(sample_rate):
    config = AudioFeatureConfig(sample_rate=sample_rate)
    noise = np.random.default_rng(0).normal(0, 0.01, 50_000)
    vowel = synthesize_vowel("a", 0.3, sample_rate)
    waveforms = [np.float32(waveform) for waveform in (vowel + noise[: len(vowel)], noise / 100, noise[:1600])]
    frame_sizes = {"n_fft": config.fft_size, "win_length": config.window_length, "hop_length": config.hop_length}
    for waveform, mels in zip(waveforms, spectra.compute_mel_spectrograms(waveforms, config), strict=True):
        mel_powers = librosa.feature.melspectrogram(y=waveform, sr=sample_rate, n_mels=40, **frame_sizes)
        expected_mels = librosa.power_to_db(mel_powers)
        mfccs = librosa.feature.mfcc(S=expected_mels, n_mfcc=13)
        deltas = librosa.feature.delta(mfccs, width=5, mode="nearest")
        expected_mfccs = np.vstack([mfccs, deltas, librosa.feature.delta(deltas, width=5, mode="nearest")])
        assert mels == pytest.approx(expected_mels.T, abs=1e-3)
        assert spectra.compute_mfccs(mels, config) == pytest.approx(expected_mfccs.T, abs=1e-3)


@pytest.mark.parametrize("vowel", VOWEL_FORMANTS)
@pytest.mark.parametrize(("sample_rate", "pitch"), [(8000, 100), (16_000, 100), (16_000, 125)])
def test_formants_of_synthetic_vowels_are_within_5_percent(vowel, sample_rate, pitch):
    waveform = synthesize_vowel(vowel, 0.3, sample_rate, pitch)
    summary = summarize_waveform(waveform, AudioFeatureConfig(sample_rate=sample_rate))
    assert summary["formants_hz"] == pytest.approx(VOWEL_FORMANTS[vowel], rel=0.05)


@pytest.mark.slow
def test_mu_law_matches_librosa():
    samples = np.linspace(-1, 1, 2001)
    expected = 127.5 * (1 + librosa.mu_compress(samples, quantize=False))
    assert encode_mu_law(samples) == pytest.approx(expected, abs=0.5001)


def test_mu_law_codes_round_trip():
    assert encode_mu_law(decode_mu_law(np.arange(256))).tolist() == list(range(256))


def test_mu_law_has_higher_snr_than_pcm_for_quiet_audio():
    summary = summarize_waveform(generate_tone(437, 8000) / 8, AudioFeatureConfig(sample_rate=8000))
    assert summary["pcm_snr_db"] == pytest.approx(6.02 * 8 + 1.76 + 20 * np.log10(0.05), abs=1)
    assert summary["mu_law_snr_db"] > summary["pcm_snr_db"] + 10


@pytest.mark.parametrize(
    ("sample_rate", "file_format", "subtype"),
    [(44_100, "WAV", "PCM_U8"), (48_000, "FLAC", "PCM_24"), (22_050, "WAVEX", "FLOAT")],
)
def test_read_waveform_downmixes_and_resamples_without_aliasing(sample_rate, file_format, subtype):
    channels = np.stack([2 * generate_tone(440, sample_rate), generate_tone(6000, sample_rate)], 1)
    waveform = AudioClip("clip", encode_audio(channels, sample_rate, file_format, subtype)).read_waveform(8000, 1)
    assert waveform[100:-100] == pytest.approx(generate_tone(440, 8000)[100:-100], abs=0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (encode_audio(np.zeros(0)), "is empty"),
        (encode_audio(np.full(800, 0.1)), "is silent"),
        (encode_audio(generate_tone(440, 8000))[:5000], "is truncated"),
        (encode_audio(generate_tone(440, 8000), file_format="FLAC")[:-200], "is truncated"),
        (encode_audio(np.tile(generate_tone(440, 8000), 3)), "max_seconds"),
        (b"<html>", "not WAV or FLAC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_waveform_rejects_invalid_audio(content, message):
    with pytest.raises(UserError, match=f"^clip.* {message}"):
        AudioClip("clip", content).read_waveform(8000, 1)


@pytest.fixture
def digit_corpora(tmp_path):
    """Return a directory that has the same spoken digits as a subdirectory, a tar archive and a manifest."""
    for name in ("7_ann_4.wav", "2_ann_5.WAV", "2_bo_10.wav"):
        write_text_file(tmp_path / "digits" / name, name)
    with tarfile.open(tmp_path / "digits.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "digits", "recordings")
    lines = [
        "Clips",
        "Split;Path;Text;Speaker",
        "Valid;digits\\7_ann_4.wav;seven;ann",
        "train;digits/2_ann_5.WAV;two;ann",
        "",
        ";digits/2_bo_10.wav;two;bo",
        ";;;",
    ]
    write_text_file(tmp_path / "clips.csv", "\ufeff" + "\r\n".join(lines))
    return tmp_path


@pytest.mark.parametrize("name", ["digits", "digits.tar.gz", "clips.csv"])
def test_load_clip_splits_reads_digit_layouts(name, digit_corpora):
    expected = {"dev": [("seven", "ann")], "train": [("two", "ann"), ("two", "bo")]}
    assert load_texts_and_speakers(digit_corpora / name) == expected


def test_dev_speaker_replaces_dev_split(digit_corpora):
    expected = {"dev": [("two", "bo")], "train": [("two", "ann")]}
    assert load_texts_and_speakers(digit_corpora / "digits", dev_speaker="Bo") == expected


def test_load_clip_splits_reads_librispeech_layout(tmp_path):
    for subset, speaker in (("train-clean-100", 19), ("dev-other", 26)):
        chapter_directory = tmp_path / "books" / subset / str(speaker) / "1"
        write_text_file(chapter_directory / f"{speaker}-1-0.flac", subset)
        write_text_file(chapter_directory / f"{speaker}-1.trans.txt", f"{speaker}-1-0 DON'T GO\r\n")
    assert load_texts_and_speakers(tmp_path / "books") == {"dev": [("DON'T GO", "26")], "train": [("DON'T GO", "19")]}


@pytest.mark.parametrize(
    ("manifests", "settings"),
    [
        ({"a.csv": "ab", "b.csv": "b"}, {"dev_file": "b.csv"}),
        ({"train.csv": "a", "dev.csv": "b", "validated.csv": "abc"}, {}),
        ({"train/metadata.csv": "a", "validation/metadata.csv": "b"}, {}),
        ({"all.csv": "ab"}, {"train_file": "all.csv", "dev_speaker": "b"}),
    ],
)
def test_train_split_excludes_held_out_clips(manifests, settings, tmp_path):
    write_text_file(tmp_path / "settings.json", "{}")
    for manifest_name, clip_names in manifests.items():
        rows = (f"{write_text_file(tmp_path / f'{name}.wav', name)},{name},{name}\n" for name in clip_names)
        write_text_file(tmp_path / manifest_name, "path,text,speaker\n" + "".join(rows))
    assert load_texts_and_speakers(tmp_path, **settings) == {"train": [("a", "a")], "dev": [("b", "b")]}


def test_missing_audio_file_follows_bad_records_policy(tmp_path):
    write_text_file(tmp_path / "a.wav", "a")
    manifest = write_text_file(tmp_path / "clips.csv", "path,text\na.wav,a\nmissing.wav,b\n")
    drop_counts = Counter()
    with pytest.raises(UserError, match=r"missing\.wav does not exist.*bad_records=skip"):
        find_clips(manifest, FeatureExtractionConfig(), drop_counts)
    clips = find_clips(manifest, FeatureExtractionConfig(bad_records="skip"), drop_counts)
    assert ([clip.text for clip in clips], drop_counts) == (["a"], {"no_file": 1})


def test_read_lexicon_accepts_both_cmudict_styles(tmp_path):
    text = "\ufeff;;; notes\r\nREAD  R IY1 D\r\nREAD(1)  R EH1 D\r\n\r\nread(2)\tR IY0 D # the same but for stress\r\n"
    lexicon = read_lexicon(HmmConfig(lexicon=str(write_text_file(tmp_path / "words.txt", text))), "hmm")
    assert lexicon == {"read": ["R IY D", "R EH D"]}


@pytest.fixture
def audio_directory(tmp_path):
    """Return a directory of three valid clips and one truncated clip."""
    for seed in range(3):
        write_synthetic_utterance(tmp_path / "audio" / f"{seed}.wav", "aiu", seed)
    write_text_file(tmp_path / "audio" / "truncated.wav", "RIFF")
    return tmp_path / "audio"


def test_features_baseline_rejects_invalid_clip(audio_directory, tmp_path):
    with pytest.raises(UserError, match=r"truncated\.wav .*bad_records=skip"):
        api.baseline("features", data=audio_directory, out=tmp_path / "run")


@pytest.mark.slow
def test_features_on_ray_match_local_features_and_are_cached(audio_directory, tmp_path):
    def read_cache_timestamps():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "ray" / "prepared").iterdir()}

    features = {}
    for executor in ("local", "ray"):
        overrides = ["bad_records=skip", f"executor={executor}"]
        result = api.baseline("features", data=audio_directory, out=tmp_path / executor, set=overrides)
        assert (result["examples"], result["dropped"]) == (3, {"bad_audio": 1})
        features[executor] = safetensors.numpy.load_file(tmp_path / executor / "features-00000.safetensors")
    np.testing.assert_equal(features["ray"], features["local"])
    assert features["local"][f"{audio_directory}/1.wav:mfcc"].shape[1] == 39
    timestamps = read_cache_timestamps()
    api.baseline("features", data=audio_directory, out=tmp_path / "ray", set=["bad_records=skip"])
    assert read_cache_timestamps() == timestamps


def test_feature_cache_is_keyed_by_audio_and_settings(tmp_path):
    def extract_shape(phonemes, *overrides):
        write_synthetic_utterance(tmp_path / "clip.wav", phonemes)
        splits = {"train": [AudioClip("clip", tmp_path / "clip.wav")]}
        config = build_config(FeatureExtractionConfig, overrides)
        run = RunDirectory(tmp_path / "run")
        features = extract_audio_features(splits, spectra.compute_mel_spectrograms, config, Counter(), run)
        ((_, mels),) = features.splits["train"]
        return mels.shape

    frame_count, _ = extract_shape("a")
    assert extract_shape("a", "features.mels=20") == (frame_count, 20)
    assert extract_shape("aiu")[0] > frame_count
