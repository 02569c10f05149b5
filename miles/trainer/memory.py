"""What training will need, worked out from the shapes alone."""

import math
from dataclasses import dataclass, replace

from miles.algorithms.catalog import algorithm_of, has_reference
from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models import ModelSpec
from miles.models.families import HEAD
from miles.trainer.layout import layout_for, stage_layers
from miles.trainer.spec import DTYPE_BYTES

# The LM head keeps this many logits of a micro-batch for the backward pass, and computes the rest again.
KEPT_LOGITS = 2**26
HEAD_TILE = {"cpu": 2**21, "cuda": 2**27}  # Logits in one of its matrix products.
GATHERED_KEYS = 2  # One call of flash attention gathers at most this many keys for each node of the trie.
_EXPERT_CHUNK = 2**30  # Numbers in the experts' buffers, for the tokens that go through them at once.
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
    teacher: ModelSpec | None = None,
) -> TrainerMemory:
    """With the reference model, the teacher and the critic. They run in turn, so their activations do not add up."""
    width, frozen_models = DTYPE_BYTES[dtype], filter(None, [model if has_reference(algorithm) else None, teacher])
    learners = [_stage_parameters(model, trainer, world_size)]
    if algorithm_of(algorithm).critic:
        learners.append(_stage_parameters(model, trainer, world_size, with_head=False))
    frozen = [_stage_parameters(each, layout_for(each, trainer), world_size) for each in frozen_models]
    held, trained, updated = max(
        (sum(each[n][0] for each in learners + frozen), *(sum(each[n][i] for each in learners) for i in (0, 1)))
        for n in range(trainer.pp)
    )
    has_masters = dtype != "float32" or optim.cpu_offload
    state = math.ceil(updated * (12 if has_masters else 8))
    activations = _activations(model, trainer, len(stage_layers(model.num_layers, trainer.pp)[0]))
    if teacher:  # A forward pass keeps no layer's activations.
        activations = max(activations, _activations(teacher, trainer, 0))
    return TrainerMemory(
        parameters=math.ceil(held * width),
        gradients=math.ceil(trained * 4),
        optimizer=0 if optim.cpu_offload else state,
        host=state if optim.cpu_offload else 0,
        activations_per_token=math.ceil(activations * width * _FRAGMENTATION),
    )


def expert_chunk_tokens(hidden_size: int, units: int, rows_per_token: int) -> int:
    return max(1, _EXPERT_CHUNK // (rows_per_token * (hidden_size + 3 * units)))


def checkpoint_bytes(
    model: ModelSpec, dtype: str, algorithm: AlgorithmConfig | None = None, forked: bool = False
) -> int:
    """Weights and Adam's two moments are saved in float32 whatever the model's type. A fork saves its reference too."""
    size = 12 * model.num_parameters
    if algorithm and algorithm_of(algorithm).critic:
        size += 12 * (replace(model, tied_embeddings=True).num_parameters + model.hidden_size)
    if algorithm and forked and has_reference(algorithm):
        size += DTYPE_BYTES[dtype] * model.num_parameters
    return size


def _stage_parameters(
    model: ModelSpec, trainer: TrainerConfig, world_size: int, with_head: bool = True
) -> list[tuple[float, float]]:
    """For each stage, the parameters that one of its ranks holds, and those that it updates."""
    stages, replicas = [], max(1, world_size // (trainer.tp * trainer.pp))
    for layers in stage_layers(model.num_layers, trainer.pp):
        held = updated = 0.0
        for weight in model.weights(layers, range(model.num_experts // trainer.ep)):
            if with_head or weight.megatron != HEAD.megatron:
                size = math.prod(weight.shape) / (1 if weight.split is None else trainer.tp)
                held += size
                updated += size / max(1, replicas // trainer.ep if weight.expert else replicas)
        stages.append((held, updated))
    return stages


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
