"""Slurm jobs: cluster settings, sbatch scripts, pipelines, and the process that runs on each node."""
