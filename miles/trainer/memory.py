"""What training will need, worked out from the shapes alone."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import assert_never

from miles.config.training import OptimConfig
from miles.models import ModelSpec
from miles.models.adapter import factor_weights, layer_factors
from miles.models.feed_forwards import Dense, Experts, FeedForward
from miles.models.layers import Layer
from miles.models.mixers import Attention, DeltaNet, LatentAttention, Mixer
from miles.models.spec import MEGATRON_HEAD
from miles.models.vision.tower import Tower
from miles.models.weights import Weight
from miles.trainer.layout import Layout, layout_for, stage_layers
from miles.trainer.spec import DTYPE_BYTES, Role, Roles

# The LM head keeps this many logits of a micro-batch for the backward pass, and computes the rest again.
KEPT_LOGITS = 2**26
HEAD_TILE = {"cpu": 2**21, "cuda": 2**27}  # Logits in one of its matrix products.
GATHERED_KEYS = 2  # One call of flash attention gathers at most this many keys for each node of the trie.
WAVE_CHAINS = 128  # The chains of a trie whose recurrent states exist at once.
_EXPERT_CHUNK = 2**30  # Numbers in the experts' buffers, for the tokens that go through them at once.
# While a wave runs again and is differentiated: bytes for each channel and token, and states for each chain.
_RECURRING = {"fused": 10, "plain": 40}
_CHAIN_STATES = 4
# Freed blocks leave holes between the activations. This is what glibc needs for them, and is assumed of CUDA's.
_FRAGMENTATION = {"cpu": 1.4, "cuda": 1.15}


@dataclass(frozen=True)
class TrainerMemory:
    """The bytes that the fullest rank needs. `host` is what `optim.cpu_offload` keeps off the device at all times."""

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

    def stages(role: Role) -> list[tuple[float, float, float]]:
        """The parameters that the role adds to a rank of each stage: those held, trained and updated there."""
        own = role.source or model
        settings = own, layout_for(own, layout), world_size
        if own.adapter:
            found = learning = _adapter_parameters(*settings)
        else:
            found = _stage_parameters(*settings, not role.value_head)
            learning = _stage_parameters(own.without_frozen_tower, *settings[1:], not role.value_head)
        pairs = zip(found, learning, strict=True)
        return [(held, trained * role.trained, updated * role.trained) for (held, _), (trained, updated) in pairs]

    shared = [(held * bool(model.adapter), 0.0, 0.0) for held, _ in _stage_parameters(model, layout, world_size)]
    by_stage = zip(shared, *map(stages, roles.values()), strict=True)
    held, trained, updated = max(tuple(map(sum, zip(*parts, strict=True))) for parts in by_stage)
    has_masters = dtype != "float32" or optim.cpu_offload
    state = math.ceil(updated * (12 if has_masters else 8))
    recurring = _RECURRING["fused" if (device, dtype) == ("cuda", "bfloat16") else "plain"] // width
    activations = _activations(model, layout, recurring, backward=True)
    buffers = [_logits(model, layout, device), *_layer_buffers(model, layout, width)]
    if model.tower:
        kept, passing = _tower_footprint(model.tower, layout)
        activations += kept
        buffers.append((passing, passing * model.tower.sizing.most_tokens))
    for other in filter(None, (role.source for role in roles.values())):
        activations = max(activations, _activations(other, layout_for(other, layout), recurring, backward=False))
        buffers += _layer_buffers(other, layout, width)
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
        own = (role.source or model).without_frozen_tower
        count = (
            own.num_adapter_parameters
            or (replace(own, tied_embeddings=True) if role.value_head else own).num_parameters
        )
        width = 12 if role.trained else DTYPE_BYTES[dtype] * (forked and not role.source)
        size += width * (count + own.hidden_size * role.value_head)
    return size


def _stage_parameters(
    model: ModelSpec, layout: Layout, world_size: int, with_head: bool = True
) -> list[tuple[float, float]]:
    """For each stage, the parameters that one of its ranks holds, and those that it updates."""
    stages = []
    for stage, layers in _stages(model, layout.pp).items():
        ends = *model.first_weights(stage), *model.last_weights(stage)
        common, experts = _share((each for each in ends if with_head or each.megatron != MEGATRON_HEAD), layout.tp), 0.0
        for layer, count in layers.items():
            outside, inside = _layer_parameters(layer, layout.tp, layout.ep)
            common, experts = common + count * outside, experts + count * inside
        stages.append(_held_and_updated(common, experts, layout, world_size))
    return stages


def _adapter_parameters(model: ModelSpec, layout: Layout, world_size: int) -> list[tuple[float, float]]:
    """The same for its adapter."""
    assert model.adapter
    rank, modules, stages = model.adapter.rank, model.adapter.modules, []
    for stage in stage_layers(model.num_layers, layout.pp):
        parts = [_layer_parameters(model.layers[i], layout.tp, layout.ep, modules[i], rank) for i in stage]
        stages.append(
            _held_and_updated(sum(part[0] for part in parts), sum(part[1] for part in parts), layout, world_size)
        )
    return stages


def _held_and_updated(common: float, experts: float, layout: Layout, world_size: int) -> tuple[float, float]:
    replicas = max(1, world_size // (layout.tp * layout.pp))
    return common + experts, common / replicas + experts / max(1, replicas // layout.ep)


@functools.cache
def _stages(model: ModelSpec, pp: int) -> dict[range, Counter[Layer]]:
    return {stage: Counter(model.layers[index] for index in stage) for stage in stage_layers(model.num_layers, pp)}


@functools.cache
def _layer_parameters(
    layer: Layer, tp: int, ep: int, modules: frozenset[str] = frozenset(), rank: int = 0
) -> tuple[float, float]:
    """What one rank holds outside the experts, and in them. With a `rank`, of an adapter on these modules."""
    weights = factor_weights(layer_factors(layer, modules, rank, ep, 0)) if rank else layer.weights(ep)
    return _share((w for w in weights if not w.expert), tp), _share((w for w in weights if w.expert), tp)


def _share(weights: Iterable[Weight], tp: int) -> float:
    return sum(weight.size / (1 if weight.split is None else tp) for weight in weights)


def _activations(model: ModelSpec, layout: Layout, recurring: int, backward: bool) -> float:
    """Numbers for each token of a micro-batch on the fullest stage. Stage `n` has `pp - n` micro-batches in flight."""
    kept, working = {}, 0
    for layer in model.layer_counts:
        mixer, feed_forward = (
            _footprint(layer.mixer, layout, recurring),
            _footprint(layer.feed_forward, layout, recurring),
        )
        around = model.hidden_size * (2 + sum(map(bool, layer.norms)))  # The input of each part and of each norm.
        saved, passing = around + mixer[0] + feed_forward[0], max(mixer[1], feed_forward[1])
        if backward and not layout.recompute:
            kept[layer], working = saved, max(working, passing)
        else:  # One layer's at a time. Recomputation keeps each layer's input, and a forward pass alone nothing.
            kept[layer], working = model.hidden_size * backward, max(working, saved + passing)
    most = max(
        (layout.pp - n) * sum(count * kept[layer] for layer, count in layers.items())
        for n, layers in enumerate(_stages(model, layout.pp).values())
    )
    return (most + working + 3 * model.hidden_size * layout.tp) / (layout.tp * layout.cp)


def _footprint(part: Mixer | FeedForward, layout: Layout, recurring: int) -> tuple[int, int]:
    """Numbers for each token: those saved for the backward pass, and those that it needs only while it is there."""
    match part:
        case Attention():
            queries, keys = part.query_size, part.kv_size
            each_head = queries + keys * (1 if part.gated else 2)  # With RoPE in one kernel, it keeps the values too.
            normed = {None: 0, "each head": each_head, "all heads": 5 * queries + 6 * keys}[part.qk_norm]
            return 2 * keys * layout.cp + (2 + 2 * part.gated) * queries + normed, _attending(queries, keys, layout.cp)
        case LatentAttention():
            size, narrow = part.heads * part.head_dim, (part.query_rank or 0) + part.latent_rank
            sliced = part.heads * part.value_dim * (part.value_dim < part.head_dim)
            return 2 * narrow + (2 + 2 * layout.cp) * size + sliced, 0  # The rest is in `_layer_buffers`.
        case DeltaNet():
            return part.projected_size + part.channels + 4 * part.value_size, recurring * part.channels
        case Dense():
            return 3 * part.units, 3 * part.units
        case Experts():
            sharers = layout.tp * layout.ep
            routing = 10 * part.per_token * sharers + (2 + 3 * part.bias) * part.count
            shared = 3 * part.shared.units + part.hidden_size * part.gates_shared if part.shared else 0
            return routing + shared + 2 * part.per_token * part.units * (layout.ep == 1), 3 * part.hidden_size * sharers
    assert_never(part)


def _tower_footprint(tower: Tower, layout: Layout) -> tuple[float, float]:
    """Numbers for each token if all are an image's: those that stay, and those of one image while it is computed."""
    block = tower.merge**2 * (16 * tower.width + 2 * len(tower.names.ups) * tower.units)
    outputs, saved = 3 * tower.output_size * (1 + len(tower.deep_blocks)), block * tower.depth * tower.trained
    kept = outputs + saved * (not layout.recompute)
    return layout.pp * kept / (layout.tp * layout.cp), block + saved * layout.recompute


def _attending(queries: int, keys: int, cp: int) -> int:
    return 3 * queries + GATHERED_KEYS * (8 * keys + queries) * cp


def _layer_buffers(model: ModelSpec, layout: Layout, width: int) -> Iterator[tuple[float, float]]:
    """Numbers for each token, and the most."""
    yield from (_expert_rows(each, layout) for each in model.experts)
    for part in model.parts:
        if isinstance(part, DeltaNet):
            each = _CHAIN_STATES * part.state_bytes(layout.tp * layout.cp, width) / width
            yield each, each * WAVE_CHAINS
        elif isinstance(part, LatentAttention):  # Each head has its own keys, so gathering them rivals the experts.
            size = part.heads * part.head_dim
            yield _attending(size, size, layout.cp) / (layout.tp * layout.cp), math.inf


def _logits(model: ModelSpec, layout: Layout, device: str) -> tuple[float, float]:
    """Numbers for each token, and the most."""
    return model.vocab_size / (layout.tp * layout.cp), KEPT_LOGITS + HEAD_TILE[device]


def _expert_rows(experts: Experts, layout: Layout) -> tuple[float, float]:
    """The buffers of one chunk in the backward pass: numbers for each token, and the most."""
    hidden, units = experts.hidden_size, experts.units // layout.tp
    rows = min(experts.per_token, experts.count // layout.ep)
    each = rows * max(2 * hidden + 3 * units, hidden + 5 * units)
    return each * layout.ep / layout.cp, each * expert_chunk_tokens(hidden, units, rows)
