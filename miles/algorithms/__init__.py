"""Advantages and losses, as pure functions. Only the losses import torch."""
