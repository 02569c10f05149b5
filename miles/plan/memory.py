"""Sizes the engines' caches and the micro-batch, and decides what must leave a shared device. Pure functions."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from miles.algorithms.catalog import roles_of
from miles.cluster.placement import Placement
from miles.config.schema import Config
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.plan.assumed import ASSUMED
from miles.plan.lora import why_merged
from miles.plan.spaces import Space, find_spaces, ranks_by_node, trainer_overhead
from miles.plan.tokens import needs_together, token_needs
from miles.tracking.console import size
from miles.trainer import Layout, TrainerMemory, checkpoint_bytes
from miles.trainer.spec import DTYPE_BYTES
from miles.weights.buckets import bucket_limit
from miles.weights.transports import Delta, choose_transport, usable_setting

_GIB = 1 << 30
_FEWEST_RUNNING = 16  # That recurrent states are wanted for: an evaluation may have more samples than a step.


class DoesNotFit(ConfigError):
    """A device is short of `lacking` bytes. Another layout may fit."""

    def __init__(self, lacking: float, problem: str) -> None:
        super().__init__(problem)
        self.lacking = lacking


@dataclass(frozen=True)
class Offload:
    """What leaves a device that the trainer and an engine share, while the other works."""

    cache: bool = False
    trainer: bool = False
    engine_weights: bool = False

    def __str__(self) -> str:
        names = {"the KV cache": self.cache, "the trainer": self.trainer, "the engine's weights": self.engine_weights}
        return ", ".join(name for name, moves in names.items() if moves) or "nothing"


@dataclass(frozen=True)
class Company:
    """Jobs whose adapters share one base, so many at a time."""

    configs: tuple[Config, ...]
    slots: int


_EVERYTHING = Offload(True, True, True)
_CHEAPEST_FIRST = {
    "never": [Offload()],
    "auto": [Offload(), Offload(True), Offload(True, True), _EVERYTHING],
    "always": [_EVERYTHING],
}


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that a run is given. Bytes are for one device, except `host_bytes`, for the fullest node."""

    offload: Offload
    context: int
    cache_tokens: int
    max_running: int
    state_slots: int  # Of a model with recurrent layers. Each holds one sequence's states, and has `state_bytes`.
    state_bytes: int
    microbatch_tokens: int
    longest_sample: int  # That the trainer has been given room for.
    allowed_sample: int  # That it may be given, as far as the config says.
    trainer_bytes: int
    activation_bytes: int
    overhead_bytes: int  # Of a trainer rank's process and its collectives.
    engine_weight_bytes: int
    cache_bytes_per_token: int
    host_bytes: int


@dataclass(frozen=True)
class _Sizes:
    """What competes for one device, in bytes."""

    trainer: TrainerMemory
    engine_weights: int
    cache_per_token: int
    state_slot: int
    bucket: int
    host_copy: int  # Over all ranks.
    delta: int  # A bucket, if deltas are sent.
    patched_experts: int  # Then an engine also copies whole stacks of experts, of two layers beyond the bucket.

    def phases(self, spaces: Iterable[Space], offload: Offload, tokens: int) -> Iterator[tuple[float, int]]:
        """For training, syncing and generating in each space: the bytes left for caches, and how many there are."""
        trainer = self.trainer
        for space in spaces:
            awake, caches = space.apart + space.shared, space.apart + space.shared * (not offload.cache)
            # SGLang receives a broadcast in one bucket, and then cuts another out of it.
            # With a delta, there are also the delta, its indices, and the old values of the parameters.
            free = space.free - space.apart * (space.reserve + 2 * self.bucket + 2 * self.delta + self.patched_experts)
            training = space.ranks * (trainer.state + trainer.activations(tokens))
            training += self.engine_weights * (space.apart + space.shared * (not offload.engine_weights))
            # Two slots, and the pieces that a bucket is gathered from. Two deltas, each of half a bucket.
            syncing = 3 * self.bucket + self.delta + (trainer.parameters if offload.trainer else trainer.state)
            generating = space.ranks * trainer.state * (not offload.trainer) + space.shared * space.reserve
            yield free - training, caches
            yield free - space.ranks * syncing - awake * self.engine_weights, caches
            yield free - generating - awake * self.engine_weights, awake


def plan_memory(
    config: Config,
    model: ModelSpec,
    placement: Placement,
    layout: Layout,
    trainer: TrainerMemory,
    for_the_longest: bool,
    company: Company | None = None,
) -> MemoryPlan:
    """The trainer gets room for the longest sample that the config allows, or else for a typical prompt's.

    Engines that can serve an adapter alone keep their weights if that fits at all, since no sync would bring them back.
    """
    is_shared = any(map(placement.is_shared, range(len(placement.engines))))
    options = _CHEAPEST_FIRST[config.placement.offload] if is_shared else [Offload()]
    options = [_EVERYTHING] if config.pool.is_used else options
    plan = functools.partial(_plan, config, model, placement, layout, trainer, for_the_longest, company)
    keeping = [each for each in options if not each.engine_weights]
    if not (company or (model.adapter and not why_merged(model, config, releases_weights=not keeping))):
        return plan(options, adapters=0)
    try:
        return plan(keeping, adapters=company.slots if company else 1)
    except DoesNotFit:
        if company or keeping == options:
            raise
    return plan([_EVERYTHING], adapters=0)


def _plan(
    config: Config,
    model: ModelSpec,
    placement: Placement,
    layout: Layout,
    trainer: TrainerMemory,
    for_the_longest: bool,
    company: Company | None,
    options: Sequence[Offload],
    adapters: int,
) -> MemoryPlan:
    """With the first of `options` that leaves room enough. The engines hold so many `adapters` beside their weights."""
    defaults = ASSUMED[config.run.device]
    sizes, needs = (
        _sizes(config, model, placement, trainer, adapters),
        token_needs(config, model, placement, for_the_longest),
    )
    if company:
        needs = needs_together(
            [token_needs(each, model, placement, for_the_longest) for each in company.configs], company.slots, defaults
        )
    host = _host_bytes(placement, sizes)
    overhead = trainer_overhead(defaults, placement, layout)
    spaces = find_spaces(defaults, placement, host, overhead, config.pool.jobs_per_device if config.pool.is_used else 1)
    # Recurrent states share the cache's room, and are counted here as the tokens that would take as much.
    states = defaults.states_per_request * sizes.state_slot / sizes.cache_per_token
    running = max(needs.running, _FEWEST_RUNNING) if states else defaults.max_running
    least, wanted = needs.least_cache + states, needs.wanted_cache + running * states

    def cache_room(offload: Offload, tokens: int) -> float:
        return min(
            left / (count * sizes.cache_per_token) if count else math.copysign(math.inf, left)
            for left, count in sizes.phases(spaces, offload, tokens)
        )

    tokens = needs.wanted_microbatch
    offload = next((each for each in options if cache_room(each, tokens) >= wanted), options[-1])
    fair_cache = min(wanted, 4 * least)
    while tokens > needs.least_microbatch and cache_room(offload, tokens) < fair_cache:
        tokens = max(needs.least_microbatch, tokens // 2)
    if (room := cache_room(offload, tokens)) < least:
        phases = sizes.phases(spaces, offload, tokens)
        lacking = max(count * least * sizes.cache_per_token - left for left, count in phases)
        raise DoesNotFit(lacking, _does_not_fit(config, model, lacking, sizes, trainer.activations(tokens)))
    # A save copies a rank's weights and moments to the host, where the pages of its offloads are kept all the while.
    roles = roles_of(config.algorithm)
    staged = checkpoint_bytes(model, config.model.dtype or "", roles) // max(1, len(placement.trainer))
    moved = staged * (config.checkpoint.background or not config.optim.cpu_offload)
    moved += (trainer.parameters + trainer.optimizer) * offload.trainer
    if defaults.has_own_memory:
        host = [kept + moved * ranks for kept, ranks in zip(host, ranks_by_node(placement), strict=True)]
    _check_hosts(config, placement, sizes, host)
    if states and room < wanted:  # Both shrink alike.
        running = max(1, int(min(running * room / wanted, (room - needs.least_cache) / states)))
    cache = int(min(room - running * states, needs.wanted_cache))
    return MemoryPlan(
        offload=offload,
        context=min(needs.context, cache),
        cache_tokens=cache,
        max_running=running,
        state_slots=running * defaults.states_per_request * bool(states),
        state_bytes=sizes.state_slot,
        microbatch_tokens=config.trainer.max_tokens_per_microbatch or min(tokens, defaults.microbatch),
        longest_sample=tokens,
        allowed_sample=needs.allowed_sample,
        trainer_bytes=trainer.state,
        activation_bytes=trainer.activations(tokens),
        overhead_bytes=int(overhead),
        engine_weight_bytes=sizes.engine_weights,
        cache_bytes_per_token=sizes.cache_per_token,
        host_bytes=max(host),
    )


def _sizes(config: Config, model: ModelSpec, placement: Placement, trainer: TrainerMemory, adapters: int) -> _Sizes:
    tp, width = placement.engine_tp, DTYPE_BYTES[config.model.dtype or ""]
    whole, adapter = model.num_parameters * width, model.num_adapter_parameters * width
    sent = (adapter if adapters else whole) * bool(placement.engines)
    bucket = min(sent, max(bucket_limit(config.weights.bucket_mib, sent), model.largest_tensor * width))
    # A fused layer's B has blocks of zeros, and one of the factors is whole on each rank.
    tower = model.tower.num_parameters * width if model.tower else 0  # Whole on each rank.
    held = (whole - tower) // tp + tower + 2 * adapters * adapter
    per_token = max(1, model.cache_per_token(tp) * width)
    setting = usable_setting(config.weights, config.model.dtype or "", config.engine.args, bool(adapters))
    last = len(placement.engines) - 1  # It is the farthest from the trainer.
    delta = bucket if placement.trainer and last >= 0 and choose_transport(setting, placement, last) is Delta else 0
    experts, states = 2 * model.largest_experts * width // tp * bool(delta), model.state_bytes(tp, width)
    return _Sizes(trainer, held, per_token, states, bucket, sent * max(1, adapters), delta, experts)


def _host_copy_bytes(placement: Placement, sizes: _Sizes) -> list[int]:
    """Each node's part."""
    return [sizes.host_copy * ranks // max(1, len(placement.trainer)) for ranks in ranks_by_node(placement)]


def _host_bytes(placement: Placement, sizes: _Sizes) -> list[int]:
    """What each node keeps in host memory whatever the device: its part of the host copy, and offloaded state."""
    parts = zip(_host_copy_bytes(placement, sizes), ranks_by_node(placement), strict=True)
    return [copy + sizes.trainer.host * ranks for copy, ranks in parts]


def _check_hosts(config: Config, placement: Placement, sizes: _Sizes, needs: Sequence[int]) -> None:
    for node, needed, shared in zip(placement.nodes, needs, _host_copy_bytes(placement, sizes), strict=True):
        if ASSUMED[config.run.device].has_own_memory and needed > node.host.free_bytes:
            raise DoesNotFit(
                0,  # Of all the layouts that miss, this comes nearest: it fits the GPUs.
                f"{node.host.name} needs {size(needed)} of host memory for offloaded state, a save and the weights' "
                f"host copy, and has {size(node.host.free_bytes)}. Use more nodes or placement.mode=split"
                f"{', or set optim.cpu_offload=false' * config.optim.cpu_offload}.",
            )
        if shared > node.host.shared_bytes:
            raise ConfigError(
                f"{node.host.name} needs {size(shared)} in /dev/shm for the weights, and has "
                f"{size(node.host.shared_bytes)}. Enlarge it; in Docker, pass "
                f"--shm-size={math.ceil(2 * shared / _GIB)}g."
            )


def _does_not_fit(config: Config, model: ModelSpec, lacking: float, sizes: _Sizes, activations: int) -> str:
    where = "a GPU" if ASSUMED[config.run.device].has_own_memory else "in memory"
    return (
        f"The model ({model.num_parameters / 1e9:.2f}B parameters) does not fit {where}: {size(lacking)} more is "
        f"needed. A trainer rank takes {size(sizes.trainer.state)} and {size(activations)} of activations, "
        f"and an engine rank {size(sizes.engine_weights)} and its cache."
    )
