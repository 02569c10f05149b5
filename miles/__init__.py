"""miles: reinforcement-learning post-training for language models.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from miles.sample import Group, Sample, Status

__all__ = ["Group", "Sample", "Status"]
