"""A run's folder: its format, its lock, the journal, what a checkpoint holds, and exports."""
