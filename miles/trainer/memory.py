"""What training will need, worked out from the shapes alone."""

import math
from dataclasses import dataclass

from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models import ModelSpec
from miles.trainer.layout import stage_layers
from miles.trainer.spec import DTYPE_BYTES

# The LM head keeps this many logits of a micro-batch for the backward pass, and computes the rest again.
KEPT_LOGITS = 2**26
# Freed blocks leave holes between the activations. This is what glibc needs for them.
_FRAGMENTATION = 1.4


@dataclass(frozen=True)
class TrainerMemory:
    """Bytes on the fullest rank. `host` is what `optim.cpu_offload` keeps off the device at all times."""

    parameters: int
    gradients: int
    optimizer: int
    host: int
    activations_per_token: int


def estimate_memory(
    model: ModelSpec,
    trainer: TrainerConfig,
    optim: OptimConfig,
    algorithm: AlgorithmConfig,
    dtype: str,
    world_size: int,
) -> TrainerMemory:
    width, stages = DTYPE_BYTES[dtype], stage_layers(model.num_layers, trainer.pp)
    held, updated = max(_stage_parameters(model, trainer, world_size, layers) for layers in stages)
    has_masters = dtype != "float32" or optim.cpu_offload
    state = math.ceil(updated * (12 if has_masters else 8))
    return TrainerMemory(
        parameters=math.ceil(held * width),
        gradients=math.ceil(held * 4),
        optimizer=0 if optim.cpu_offload else state,
        host=state if optim.cpu_offload else 0,
        activations_per_token=math.ceil(_activations(model, trainer, len(stages[0])) * width * _FRAGMENTATION),
    )


def checkpoint_bytes(model: ModelSpec, dtype: str) -> int:
    """The weights and Adam's two moments, which are saved in float32 whatever the model's type."""
    return 12 * model.num_parameters


def _stage_parameters(model: ModelSpec, trainer: TrainerConfig, world_size: int, layers: range) -> tuple[float, float]:
    """The parameters that one rank of a stage holds, and those that it updates."""
    held = updated = 0.0
    replicas = max(1, world_size // (trainer.tp * trainer.pp))
    for weight in model.weights(layers, range(model.num_experts // trainer.ep)):
        size = math.prod(weight.shape) / (1 if weight.split is None else trainer.tp)
        held += size
        updated += size / max(1, replicas // trainer.ep if weight.expert else replicas)
    return held, updated


def _activations(model: ModelSpec, trainer: TrainerConfig, layers: int) -> float:
    """Numbers kept for each token of a micro-batch on the first stage, which has `pp` micro-batches in flight."""
    attention = 4 * model.hidden_size + 4 * model.query_size + (2 + 2 * trainer.cp) * model.kv_size
    mlp = 3 * model.mlp_size
    if model.num_experts:
        mlp = model.experts_per_token * (4 * model.mlp_size + 3 * model.hidden_size * trainer.tp)
    layer = attention + mlp
    kept = trainer.pp * layers * (model.hidden_size if trainer.recompute else layer)
    working = 2 * layer + 4 * model.hidden_size * trainer.tp
    return (kept + working) / (trainer.tp * trainer.cp)
