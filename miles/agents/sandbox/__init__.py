"""The kinds of sandbox, their limits, and their removal."""
