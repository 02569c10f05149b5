"""Runs a job under Slurm: the batch script, its submission, and the task that it starts on each node."""
