"""What a run shows and measures."""
