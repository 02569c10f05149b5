"""Trains with Megatron-Core. The names here run in the driver, and import neither torch nor Megatron."""

from miles.trainer.batch import pack
from miles.trainer.layout import Layout, layout_problems
from miles.trainer.memory import TrainerMemory, checkpoint_bytes, estimate_memory
from miles.trainer.spec import TrainerSpec

__all__ = ["Layout", "TrainerMemory", "TrainerSpec", "checkpoint_bytes", "estimate_memory", "layout_problems", "pack"]
