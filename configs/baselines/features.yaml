# Mel spectrograms and MFCCs of every clip, and a plot of the first clip.
# Command:  lexkiln baseline features --data AUDIO --out RUN
# See docs/speech.md for its keys.
max_seconds: 3600
features:
  window_ms: 25
  hop_ms: 10
  mels: 40
  mfccs: 13
