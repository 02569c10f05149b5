"""All that a trainer rank needs to know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from miles.config.training import OptimConfig, TrainerConfig
from miles.models import ModelSpec
from miles.plugins import shared_config
from miles.trainer.layout import Layout
from miles.trainer.verbs import Step

DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
POLICY = "policy"  # The model that is published and exported.


@dataclass(frozen=True)
class Role:
    """One of the models that the trainer holds. All have the policy's layout."""

    source: ModelSpec | None = None  # By default it starts as the policy does.
    trained: bool = False
    value_head: bool = False  # Which starts at 0, in place of the LM head.
    lr: float | None = None  # By default the policy's.


Roles = Mapping[str, Role]  # By the name that the verbs take. The first is POLICY.


@dataclass(frozen=True)
class TrainerSpec:
    """The models, how they are laid out and updated, and the step that runs on them."""

    model: ModelSpec
    dtype: str  # One of DTYPE_BYTES.
    device: str  # "cpu" or "cuda".
    trainer: TrainerConfig  # With `max_tokens_per_microbatch` set.
    optim: OptimConfig
    roles: Roles
    load_step: Callable[[], Step]  # Each rank calls it once, so that it can import the user's code.
    temperature: float
    seed: int
    total_steps: int
    scratch: Path  # A folder on disk, where a CPU rank offloads to.
    run_config: dict[str, Any] = field(default_factory=shared_config)  # For plug-ins that run on a rank.

    @property
    def layout(self) -> Layout:
        return Layout.of(self.trainer)
