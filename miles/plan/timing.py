"""A rough estimate of a step's time on GPUs, from their peak rates. It ranks layouts, and no GPU has checked it."""

import math

from miles.cluster.placement import Placement
from miles.config.schema import Config
from miles.devices.cards import Card
from miles.models import ModelSpec
from miles.models.feed_forwards import Experts
from miles.models.mixers import DeltaNet, Mixer
from miles.plan.memory import MemoryPlan
from miles.plan.tokens import typical_prompt
from miles.trainer import Layout, TrainerMemory
from miles.trainer.layout import data_parallel_size
from miles.trainer.spec import DTYPE_BYTES

# Assumed: the shares of a card's peaks that kernels reach, and what the rest costs.
_COMPUTE_SHARE, _MEMORY_SHARE = 0.5, 0.7
_NETWORK_RATE = 40e9  # Bytes a second for each GPU, between nodes.
_HOST_RATE = 20e9  # Between a GPU and pinned memory.
_LAYER_S, _ALL_REDUCE_S = 50e-6, 20e-6  # In one step of decoding.
_TRAINER_LAYER_S, _COLLECTIVE_S = 500e-6, 50e-6  # The host's time to launch them, however small the micro-batch.


def training_seconds(
    config: Config,
    model: ModelSpec,
    card: Card,
    placement: Placement,
    layout: Layout,
    state: TrainerMemory,
    tokens: int,
) -> float:
    """If every reply is as long as it may be. `tokens` is the size of a micro-batch."""
    rollout, ranks = config.rollout, len(placement.trainer)
    if not ranks:
        return 0.0
    prompt, reply, width = typical_prompt(config, model), rollout.max_new_tokens, DTYPE_BYTES[config.model.dtype or ""]
    in_all = rollout.prompts_per_step * (prompt + rollout.samples_per_prompt * reply)
    head = 2 * model.hidden_size * model.vocab_size  # Every stage waits for the last one, which has it.
    forward = model.flops_per_token + model.attention_flops(prompt + reply / 2) + head * (layout.pp - 1)
    flops = forward * (3 + layout.recompute - bool(model.adapter))  # A frozen weight needs no gradient.
    micro_batches = math.ceil(in_all / data_parallel_size(layout, ranks) / tokens)

    def link(span: int) -> float:
        """The rate in a group that spans so many neighbouring ranks."""
        return card.link_rate if span <= placement.nodes[0].host.gpus else min(card.link_rate, _NETWORK_RATE)

    talk = launches = 0.0  # The links' seconds for each token in both passes, and the host's for each micro-batch.
    for layer, count in model.layer_counts.items():
        ep = layout.ep if isinstance(layer.feed_forward, Experts) else 1
        # The mixer and the feed-forward each gather and scatter hidden states, among the ranks that share them.
        hidden = sum(5 * model.hidden_size * (sharers - 1) / link(sharers) for sharers in (layout.tp, layout.tp * ep))
        keys = 2 * _context_traffic(layer.mixer, layout.cp) / link(layout.tp * layout.cp)
        talk += count * width * (hidden + keys)
        collectives = 10 * (layout.tp > 1) + 2 * (layout.cp > 1) + 5 * (ep > 1)
        launches += count * (_TRAINER_LAYER_S + collectives * _COLLECTIVE_S)
    passes = in_all / ranks * (flops / (card.flops * _COMPUTE_SHARE) + talk)
    if tower := model.tower:  # Every tensor-parallel rank may need the image, and only the first stage computes it.
        seen = rollout.prompts_per_step * tower.flops * (1 + tower.trained * (2 + layout.recompute))
        passes += seen / data_parallel_size(layout, ranks) / (card.flops * _COMPUTE_SHARE)
    passes += micro_batches * 2 * (state.parameters + state.gradients) / card.memory_rate
    passes = max(passes, micro_batches * launches / layout.pp)
    reduction = (state.parameters + state.gradients) / link(ranks // layout.pp) * (ranks > layout.tp * layout.pp)
    return passes * (1 + (layout.pp - 1) / micro_batches) + reduction


def _context_traffic(mixer: Mixer, cp: int) -> float:
    """The numbers that context parallelism moves for each token in a forward pass."""
    if isinstance(mixer, DeltaNet):
        return (mixer.channels + mixer.value_size) * (cp - 1) / cp
    return 2 * mixer.kv_heads * mixer.head_dim * (cp - 1)


def generation_seconds(config: Config, model: ModelSpec, card: Card, placement: Placement, memory: MemoryPlan) -> float:
    """If every reply is as long as it may be. Each token reads the weights, and the cache of each running reply."""
    rollout, engines = config.rollout, len(placement.engines)
    if not engines:
        return 0.0
    prompt, reply = typical_prompt(config, model), rollout.max_new_tokens
    samples = math.ceil(rollout.prompts_per_step * rollout.samples_per_prompt / engines)
    running = max(1, min(samples, memory.max_running, memory.cache_tokens / (prompt + reply / 2)))
    cache = running * (prompt + reply / 2) * memory.cache_bytes_per_token
    cache += running * 2 * memory.state_bytes  # Read and written.
    reading = (memory.engine_weight_bytes + cache) / (card.memory_rate * _MEMORY_SHARE)
    computing = running * model.flops_per_token / placement.engine_tp / (card.flops * _COMPUTE_SHARE)
    link = card.link_rate if placement.engine_tp <= placement.nodes[0].host.gpus else _NETWORK_RATE
    all_reduce = _ALL_REDUCE_S * _NETWORK_RATE / min(link, _NETWORK_RATE) + 4 * running * model.hidden_size / link
    waiting = model.num_layers * (_LAYER_S + 2 * all_reduce * (placement.engine_tp > 1))
    return samples / running * reply * (max(reading, computing) + waiting)


def switch_seconds(memory: MemoryPlan, state: TrainerMemory) -> float:
    """To the host and back. An engine's weights are not moved: the sync brings them anyway."""
    return 2 * (state.parameters + state.optimizer) * memory.offload.trainer / _HOST_RATE
