"""All that a trainer rank needs to know."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models import ModelSpec
from miles.plugins import shared_config
from miles.trainer.layout import Layout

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
    run_config: dict[str, Any] = field(default_factory=shared_config)  # For plug-ins that run on a rank.

    @property
    def layout(self) -> Layout:
        return Layout.of(self.trainer)
