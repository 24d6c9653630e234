"""Synthetic vowels, and a speech corpus of words that consist of them."""

import numpy as np
import soundfile
from scipy.signal import lfilter

from support.toys import write_text_file

# The mean formant frequencies of male speakers in Peterson and Barney (1952), in hertz.
VOWEL_FORMANTS = {
    "i": (270, 2290, 3010),
    "e": (530, 1840, 2480),
    "a": (730, 1090, 2440),
    "o": (570, 840, 2410),
    "u": (300, 870, 2240),
}
WORD_PRONUNCIATIONS = {"青": "a o", "家": "i e", "上": "u e", "愛": "a i"}
SAMPLE_RATE = 8000
FORMANT_BANDWIDTH_HZ = 80


def synthesize_vowel(vowel, seconds, sample_rate=SAMPLE_RATE, pitch=100):
    """Return a pulse train with a falling spectrum, filtered by a two-pole resonator for each formant of `vowel`."""
    pulses = np.arange(round(seconds * sample_rate)) % round(sample_rate / pitch) == 0
    waveform = lfilter([1], [1, -0.97], pulses)
    radius = np.exp(-np.pi * FORMANT_BANDWIDTH_HZ / sample_rate)
    for frequency in [*VOWEL_FORMANTS[vowel], *range(3500, sample_rate // 2, 1000)]:
        waveform = lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * frequency / sample_rate), radius**2], waveform)
    return (waveform - waveform.mean()) / np.ptp(waveform) / 2


def write_synthetic_utterance(path, phonemes, seed=0):
    """Write `phonemes`, in which `_` is silence, to `path`, and return the start time of each in seconds."""
    rng = np.random.default_rng(seed)
    pitch = rng.uniform(90, 130)
    durations = rng.uniform(0.1, 0.16, len(phonemes))
    segments = [
        np.zeros(round(seconds * SAMPLE_RATE)) if phoneme == "_" else synthesize_vowel(phoneme, seconds, pitch=pitch)
        for phoneme, seconds in zip(phonemes, durations, strict=True)
    ]
    waveform = np.concatenate(segments)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform + rng.normal(0, 1e-3, len(waveform)), SAMPLE_RATE)
    return np.cumsum([0, *durations[:-1]])


def write_speech_corpus(directory, take_count=12):
    """Write `take_count` clips of each word by speakers A and B, and return the paths of the manifest and lexicon."""
    rows = ["path,text,speaker"]
    for seed, (word, pronunciation) in enumerate(list(WORD_PRONUNCIATIONS.items()) * take_count):
        write_synthetic_utterance(directory / f"{seed}.wav", ["_", *pronunciation.split(), "_"], seed)
        speaker = "AB"[seed // len(WORD_PRONUNCIATIONS) % 2]
        rows.append(f"{seed}.wav,{word}。,{speaker}")
    # The lexicon has two words that are not in the clips, and the second has phonemes that are not in them either.
    pronunciations = WORD_PRONUNCIATIONS | {"魚": "u o", "猫": "n e k o"}
    lexicon = "".join(f"{word} {pronunciation}\n" for word, pronunciation in pronunciations.items())
    return write_text_file(directory / "clips.csv", "\n".join(rows)), write_text_file(directory / "words.dict", lexicon)
