"""Speech baselines: feature extraction, recognition and synthesis."""
