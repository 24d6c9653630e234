"""Task datasets and their evaluation, shared by fine-tuning and the baselines."""
