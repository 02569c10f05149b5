"""The model's API as agents see it, and the record of their calls."""
