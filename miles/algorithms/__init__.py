"""Advantages and losses, as pure functions. Only `losses` and `returns` import torch."""
