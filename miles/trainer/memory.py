"""What training will need, worked out from the shapes alone."""

import functools
import math
from dataclasses import dataclass, replace

from miles.config.training import OptimConfig
from miles.models import ModelSpec
from miles.models.families import HEAD
from miles.trainer.layout import Layout, layout_for, stage_layers
from miles.trainer.spec import DTYPE_BYTES, Role, Roles

# The LM head keeps this many logits of a micro-batch for the backward pass, and computes the rest again.
KEPT_LOGITS = 2**26
HEAD_TILE = {"cpu": 2**21, "cuda": 2**27}  # Logits in one of its matrix products.
GATHERED_KEYS = 2  # One call of flash attention gathers at most this many keys for each node of the trie.
_EXPERT_CHUNK = 2**30  # Numbers in the experts' buffers, for the tokens that go through them at once.
# Freed blocks leave holes between the activations. This is what glibc needs for them, and is assumed of CUDA's.
_FRAGMENTATION = {"cpu": 1.4, "cuda": 1.15}


@dataclass(frozen=True)
class TrainerMemory:
    """Bytes on the fullest rank. `host` is what `optim.cpu_offload` keeps off the device at all times."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    host: int = 0
    per_token: float = 0
    buffers: tuple[tuple[float, float], ...] = ()  # Used one at a time: bytes for each token, and the most.

    @property
    def state(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    def activations(self, tokens: int) -> int:
        """The peak of a micro-batch."""
        return math.ceil(
            tokens * self.per_token + max((min(tokens * each, most) for each, most in self.buffers), default=0)
        )


def estimate_memory(
    model: ModelSpec,
    layout: Layout,
    optim: OptimConfig,
    roles: Roles,
    dtype: str,
    device: str,
    world_size: int,
) -> TrainerMemory:
    """Of all the models. They run in turn, so their activations do not add up."""
    width = DTYPE_BYTES[dtype]

    def stages(role: Role) -> list[tuple[float, float]]:
        own = role.source or model
        return _stage_parameters(own, layout_for(own, layout), world_size, with_head=not role.value_head)

    learners = [stages(role) for role in roles.values() if role.trained]
    frozen = [stages(role) for role in roles.values() if not role.trained]
    held, trained, updated = max(
        (sum(each[n][0] for each in learners + frozen), *(sum(each[n][i] for each in learners) for i in (0, 1)))
        for n in range(layout.pp)
    )
    has_masters = dtype != "float32" or optim.cpu_offload
    state = math.ceil(updated * (12 if has_masters else 8))
    activations = _activations(model, layout, len(stage_layers(model.num_layers, layout.pp)[0]))
    buffers = [_logits(model, layout, device), _expert_rows(model, layout)]
    for other in filter(None, (role.source for role in roles.values())):  # These keep no layer's activations.
        activations = max(activations, _activations(other, layout_for(other, layout), 0))
        buffers.append(_expert_rows(other, layout_for(other, layout)))
    scale = width * _FRAGMENTATION[device]
    return TrainerMemory(
        parameters=math.ceil(held * width),
        gradients=math.ceil(trained * 4),
        optimizer=0 if optim.cpu_offload else state,
        host=state if optim.cpu_offload else 0,
        per_token=activations * scale,
        buffers=tuple((each * scale, most * scale) for each, most in buffers),
    )


def expert_chunk_tokens(hidden_size: int, units: int, rows_per_token: int) -> int:
    return max(1, _EXPERT_CHUNK // (rows_per_token * (hidden_size + 3 * units)))


def checkpoint_bytes(model: ModelSpec, dtype: str, roles: Roles, forked: bool = False) -> int:
    """Weights and Adam's two moments are saved in float32 whatever the model's type. A fork saves its start too."""
    size = 0
    for role in roles.values():
        own = role.source or model
        count = (replace(own, tied_embeddings=True) if role.value_head else own).num_parameters
        width = 12 if role.trained else DTYPE_BYTES[dtype] * (forked and not role.source)
        size += width * (count + own.hidden_size * role.value_head)
    return size


def _stage_parameters(
    model: ModelSpec, layout: Layout, world_size: int, with_head: bool = True
) -> list[tuple[float, float]]:
    """For each stage, the parameters that one of its ranks holds, and those that it updates."""
    replicas, own_experts = max(1, world_size // (layout.tp * layout.pp)), model.num_experts // layout.ep
    return [
        (dense + own_experts * expert, dense / replicas + own_experts * expert / max(1, replicas // layout.ep))
        for dense, expert in _stage_sizes(model, layout.tp, layout.pp, with_head)
    ]


@functools.cache
def _stage_sizes(model: ModelSpec, tp: int, pp: int, with_head: bool) -> list[list[float]]:
    """For each stage, a rank's parameters outside the experts, and those for each expert that it has."""
    stages = []
    for layers in stage_layers(model.num_layers, pp):
        stages.append(sizes := [0.0, 0.0])
        for weight in model.weights(layers, range(min(1, model.num_experts))):
            if with_head or weight.megatron != HEAD.megatron:
                sizes[weight.expert] += math.prod(weight.shape) / (1 if weight.split is None else tp)
    return stages


def _activations(model: ModelSpec, layout: Layout, layers: int) -> float:
    """Numbers for each token of a micro-batch on the first stage, which has `pp` micro-batches in flight."""
    hidden, queries, keys = model.hidden_size, model.query_size, model.kv_size
    attention = 4 * hidden + 2 * queries + 2 * keys * layout.cp + (queries + 2 * keys) * model.has_qk_norm
    mlp = mlp_backward = 3 * model.mlp_size
    if model.num_experts:
        sharers, choices = layout.tp * layout.ep, model.experts_per_token
        routing = 10 * choices * sharers + 2 * model.num_experts
        mlp, mlp_backward = routing + 2 * choices * model.mlp_size * (layout.ep == 1), 3 * hidden * sharers
    attention_backward = 3 * queries + GATHERED_KEYS * (8 * keys + queries) * layout.cp
    kept = layout.pp * layers * (hidden if layout.recompute else attention + mlp)
    working = (attention + mlp) * (layout.recompute or not layers) + max(attention_backward, mlp_backward)
    return (kept + working + 3 * hidden * layout.tp) / (layout.tp * layout.cp)


def _logits(model: ModelSpec, layout: Layout, device: str) -> tuple[float, float]:
    """Numbers for each token, and the most."""
    return model.vocab_size / (layout.tp * layout.cp), KEPT_LOGITS + HEAD_TILE[device]


def _expert_rows(model: ModelSpec, layout: Layout) -> tuple[float, float]:
    """The buffers of one chunk in the backward pass: numbers for each token, and the most."""
    if not model.num_experts:
        return 0, 0
    units, rows = model.mlp_size // layout.tp, min(model.experts_per_token, model.num_experts // layout.ep)
    each = rows * max(2 * model.hidden_size + 3 * units, model.hidden_size + 5 * units)
    return each * layout.ep / layout.cp, each * expert_chunk_tokens(model.hidden_size, units, rows)
