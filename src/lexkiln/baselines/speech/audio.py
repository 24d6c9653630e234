"""Reads audio clips as mono waveforms at a requested sample rate, and writes WAV files."""

import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import xxhash

from lexkiln import storage
from lexkiln.errors import UserError

AUDIO_SUFFIXES = {".wav", ".flac"}
# Amplitudes are fractions of full scale.
_MIN_PEAK_TO_PEAK_AMPLITUDE = 1e-4
_NORMALIZED_PEAK_AMPLITUDE = 0.9
# libsndfile reads the available part of a truncated WAV file, and reports the declared size only in its log.
_SIZE_MISMATCH_PATTERN = re.compile(r"^data : (\d+) \(should be", re.MULTILINE)
_MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # A program that writes to a pipe cannot know the size, and declares this or more.


@dataclass(frozen=True)
class AudioClip:
    """A recording and its metadata. `source` is a path, or the content of a file from an archive."""

    name: str
    source: Path | bytes
    text: str | None = None
    speaker: str = ""
    split: str | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.source.stat().st_size

    def compute_checksum(self) -> str:
        if isinstance(self.source, Path):
            return storage.compute_file_checksum(self.source)
        return xxhash.xxh3_128_hexdigest(self.source)

    @contextlib.contextmanager
    def open_sound_file(self) -> Iterator[Any]:
        """Yield the open `soundfile.SoundFile`. A decoding error in the `with` block is raised as UserError."""
        if not self.size_bytes:
            raise UserError(f"{self.name} is empty")
        source = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
        try:
            with soundfile.SoundFile(source) as file:
                yield file
        except soundfile.LibsndfileError as error:
            raise UserError(f"{self.name} is truncated, corrupt, or not WAV or FLAC ({error.error_string})") from None

    def read_waveform(self, sample_rate: int, max_seconds: float) -> np.ndarray:
        """Return the mean of the channels, resampled to `sample_rate`, as float32 of shape [sample_count].

        Raise UserError if the clip is corrupt, empty, silent, or longer than `max_seconds`.
        """
        with self.open_sound_file() as file:
            source_rate = file.samplerate
            seconds = file.frames / source_rate
            if seconds > max_seconds:
                raise UserError(
                    f"{self.name} is {seconds:,.0f} seconds long, which exceeds max_seconds={max_seconds:g}"
                )
            size_mismatch = _SIZE_MISMATCH_PATTERN.search(file.extra_info)
            waveform = file.read(dtype="float32", always_2d=True).mean(1)
            if len(waveform) < file.frames or (size_mismatch and int(size_mismatch[1]) < _MIN_PLACEHOLDER_SIZE):
                raise UserError(f"{self.name} is truncated: it has fewer samples than its header declares")
        if not np.isfinite(waveform).all():
            raise UserError(f"{self.name} is corrupt: some samples are NaN or infinite")
        if source_rate != sample_rate:
            waveform = soxr.resample(waveform, source_rate, sample_rate)
        if not len(waveform):
            raise UserError(f"{self.name} is empty")
        if np.ptp(waveform) < _MIN_PEAK_TO_PEAK_AMPLITUDE:
            raise UserError(f"{self.name} is silent")
        return waveform


def normalize_peak(waveform: np.ndarray) -> np.ndarray:
    """Remove the DC offset of `waveform` and scale it to a fixed peak, so that microphone gain has no effect."""
    centered = waveform - waveform.mean()
    return centered * (_NORMALIZED_PEAK_AMPLITUDE / np.abs(centered).max())


def write_wav(path: Path, waveform: np.ndarray, sample_rate: int) -> None:
    """Write `waveform` as 16-bit PCM, creating the parent directories of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform, sample_rate, "PCM_16")
