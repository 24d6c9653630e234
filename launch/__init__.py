"""Launching and monitoring jobs: local ranks, Slurm submission, job status and environment checks."""
