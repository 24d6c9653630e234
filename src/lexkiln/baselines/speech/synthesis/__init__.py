"""Speech synthesis with WaveNet."""
