"""What starts runs: on this machine, as a sweep, or under Slurm."""
