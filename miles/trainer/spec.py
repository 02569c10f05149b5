"""All that a trainer rank needs to know."""

from dataclasses import dataclass
from pathlib import Path

from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models import ModelSpec

DTYPE_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class TrainerSpec:
    model: ModelSpec
    dtype: str  # One of DTYPE_BYTES.
    device: str  # "cpu" or "cuda".
    trainer: TrainerConfig  # With `max_tokens_per_microbatch` set.
    optim: OptimConfig
    algorithm: AlgorithmConfig
    temperature: float
    seed: int
    total_steps: int
    max_new_tokens: int
    scratch: Path  # A folder on disk, where a CPU rank offloads to.
    teacher: ModelSpec | None = None
