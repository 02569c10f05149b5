"""Sizes the engines' caches and the micro-batch, and decides what must leave a shared device. Pure functions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from miles.cluster.placement import Placement
from miles.config.schema import Config
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.rollout.episodes import INPUT_MARGIN
from miles.rollout.evaluation import eval_settings
from miles.tracking.console import size
from miles.trainer import TrainerMemory, checkpoint_bytes
from miles.trainer.spec import DTYPE_BYTES
from miles.weights.buckets import bucket_limit

_GIB = 1 << 30
_TYPICAL_PROMPT = 512
_SMALLEST_MICROBATCH = 256


@dataclass(frozen=True)
class _Defaults:
    """The overheads are a process's imports on a CPU, and its context, kernels and graphs on a GPU."""

    microbatch: int
    longest_prompt: int
    max_running: int
    trainer_overhead: float
    engine_overhead: float


_DEFAULTS = {
    "cpu": _Defaults(1536, 8192, 128, 0.7 * _GIB, 1.0 * _GIB),
    "cuda": _Defaults(16384, 32768, 256, 2.0 * _GIB, 4.0 * _GIB),
}


@dataclass(frozen=True)
class Offload:
    cache: bool = False
    trainer: bool = False
    engine_weights: bool = False

    def __str__(self) -> str:
        names = {"the KV cache": self.cache, "the trainer": self.trainer, "the engine's weights": self.engine_weights}
        return ", ".join(name for name, moves in names.items() if moves) or "nothing"


_EVERYTHING = Offload(True, True, True)
_CHEAPEST_FIRST = {
    "never": [Offload()],
    "auto": [Offload(), Offload(True), Offload(True, True), _EVERYTHING],
    "always": [_EVERYTHING],
}


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes are for one device, except `host_bytes`, which is for the fullest node."""

    offload: Offload
    context: int
    cache_tokens: int
    max_running: int
    microbatch_tokens: int
    trainer_bytes: int
    activation_bytes: int
    engine_weight_bytes: int
    cache_bytes_per_token: int
    host_bytes: int


@dataclass(frozen=True)
class _Space:
    """Memory that workers compete for: a GPU's, or on a CPU the whole node's."""

    free: float
    ranks: int
    shared: int  # Engine ranks that can make way for the trainer.
    apart: int


@dataclass(frozen=True)
class _Sizes:
    """Bytes on one device."""

    trainer: TrainerMemory
    engine_weights: int
    cache_per_token: int
    sync_buffers: int

    @property
    def trainer_state(self) -> int:
        return self.trainer.parameters + self.trainer.gradients + self.trainer.optimizer

    def phases(self, spaces: Sequence[_Space], offload: Offload, tokens: int) -> Iterator[tuple[float, int]]:
        """For training, syncing and generating in each space: the bytes left for caches, and how many there are."""
        for space in spaces:
            awake, caches = space.apart + space.shared, space.apart + space.shared * (not offload.cache)
            training = space.ranks * (self.trainer_state + tokens * self.trainer.activations_per_token)
            training += self.engine_weights * (space.apart + space.shared * (not offload.engine_weights))
            syncing = self.sync_buffers + (self.trainer.parameters if offload.trainer else self.trainer_state)
            generating = self.trainer_state * (not offload.trainer)
            yield space.free - training, caches
            yield space.free - space.ranks * syncing - awake * self.engine_weights, caches
            yield space.free - space.ranks * generating - awake * self.engine_weights, awake


@dataclass(frozen=True)
class _Tokens:
    """The least that a run can do with, and what it would use."""

    context: int
    least_cache: int
    wanted_cache: int
    least_microbatch: int
    wanted_microbatch: int


def plan_memory(
    config: Config, model: ModelSpec, placement: Placement, trainer: TrainerMemory, samples: int
) -> MemoryPlan:
    """`samples` is how many may be in flight at once."""
    defaults = _DEFAULTS[config.run.device]
    sizes, needs = _sizes(config, model, placement, trainer), _tokens(config, model, placement, samples)
    host = _host_bytes(config, model, placement, trainer)
    spaces = _spaces(placement, config.run.device, host, _neighbours(config))

    def cache_room(offload: Offload, tokens: int) -> float:
        return min(
            left / (count * sizes.cache_per_token) if count else math.copysign(math.inf, left)
            for left, count in sizes.phases(spaces, offload, tokens)
        )

    options = _CHEAPEST_FIRST[config.placement.offload] if any(space.shared for space in spaces) else [Offload()]
    options = [_EVERYTHING] if config.pool.is_used else options
    tokens = needs.wanted_microbatch
    offload = next((each for each in options if cache_room(each, tokens) >= needs.wanted_cache), options[-1])
    fair_cache = min(needs.wanted_cache, 4 * needs.least_cache)
    while tokens > needs.least_microbatch and cache_room(offload, tokens) < fair_cache:
        tokens = max(needs.least_microbatch, tokens // 2)
    if (room := cache_room(offload, tokens)) < needs.least_cache:
        phases = sizes.phases(spaces, offload, tokens)
        lacking = max(count * needs.least_cache * sizes.cache_per_token - left for left, count in phases)
        raise ConfigError(_does_not_fit(config, model, lacking, sizes, tokens * trainer.activations_per_token))
    # A save copies a rank's weights and moments to the host, and an offload its parameters and optimizer.
    staged = checkpoint_bytes(model, config.model.dtype or "", config.algorithm) // max(1, len(placement.trainer))
    moved = max(staged, (trainer.parameters + trainer.optimizer) * offload.trainer)
    _check_hosts(config, model, placement, [kept + moved * _ranks_on(placement, n) for n, kept in enumerate(host)])
    cache = int(min(room, needs.wanted_cache))
    return MemoryPlan(
        offload=offload,
        context=min(needs.context, cache),
        cache_tokens=cache,
        max_running=defaults.max_running,
        microbatch_tokens=config.trainer.max_tokens_per_microbatch or min(tokens, defaults.microbatch),
        trainer_bytes=sizes.trainer_state,
        activation_bytes=tokens * trainer.activations_per_token,
        engine_weight_bytes=sizes.engine_weights,
        cache_bytes_per_token=sizes.cache_per_token,
        host_bytes=max(host),
    )


def default_longest_prompt(config: Config) -> int | None:
    """Fixed, so that the same prompts are kept when a resume changes the layout or the evaluation."""
    return None if _is_open_ended(config) else _DEFAULTS[config.run.device].longest_prompt


def _is_open_ended(config: Config) -> bool:
    return bool(config.rollout.generate or config.rollout.function or config.agent.is_set)


def _sizes(config: Config, model: ModelSpec, placement: Placement, trainer: TrainerMemory) -> _Sizes:
    tp, width = config.engine.tp, DTYPE_BYTES[config.model.dtype or ""]
    whole = model.num_parameters * width
    bucket = min(
        whole, max(bucket_limit(config.weights.bucket_mib, whole), model.vocab_size * model.hidden_size * width)
    )
    per_token = 2 * model.num_layers * max(1, model.num_kv_heads // tp) * model.head_dim * width
    # Two slots, and the pieces that a bucket is gathered from.
    return _Sizes(trainer, whole // tp, per_token, 3 * bucket if placement.engines else 0)


def _tokens(config: Config, model: ModelSpec, placement: Placement, samples: int) -> _Tokens:
    defaults, rollout, limit = _DEFAULTS[config.run.device], config.rollout, config.data.max_prompt_tokens
    longest_prompt = limit or defaults.longest_prompt
    typical_prompt = min(longest_prompt, _TYPICAL_PROMPT)
    budgets = [each.max_new_tokens or 0 for each in eval_settings(config.eval, rollout.max_new_tokens).values()]
    after_prompt = max([rollout.max_new_tokens, *budgets]) + INPUT_MARGIN
    is_open_ended = _is_open_ended(config) or not placement.engines
    context = model.context_length if is_open_ended else min(model.context_length, longest_prompt + after_prompt)
    running = min(defaults.max_running, math.ceil(samples / max(1, len(placement.engines))))
    per_sample = min(context, rollout.max_new_tokens + typical_prompt // rollout.samples_per_prompt)
    chosen = config.trainer.max_tokens_per_microbatch
    # A sample longer than a micro-batch runs alone, so there must be room for one.
    least_microbatch = max(chosen or _SMALLEST_MICROBATCH, min(context, typical_prompt + rollout.max_new_tokens))
    return _Tokens(
        context=context,
        least_cache=min(context, (limit or _TYPICAL_PROMPT) + after_prompt),
        wanted_cache=max(context, running * per_sample),
        least_microbatch=least_microbatch,
        wanted_microbatch=max(least_microbatch, chosen or defaults.microbatch),
    )


def _ranks_on(placement: Placement, node: int) -> int:
    return sum(device.node == node for device in placement.trainer)


def _host_copy_bytes(config: Config, model: ModelSpec, placement: Placement, node: int) -> int:
    if not (placement.engines and placement.trainer):
        return 0
    whole = model.num_parameters * DTYPE_BYTES[config.model.dtype or ""]
    return whole * _ranks_on(placement, node) // len(placement.trainer)


def _host_bytes(config: Config, model: ModelSpec, placement: Placement, trainer: TrainerMemory) -> list[int]:
    """What each node keeps in host memory whatever the device: its part of the host copy, and offloaded state."""
    nodes = range(len(placement.nodes))
    return [_host_copy_bytes(config, model, placement, n) + trainer.host * _ranks_on(placement, n) for n in nodes]


def _neighbours(config: Config) -> int:
    """Other jobs that may keep their overheads on a GPU. On a CPU, the free memory already shows them."""
    return config.pool.jobs_per_device - 1 if config.pool.is_used and config.run.device == "cuda" else 0


def _spaces(placement: Placement, device: str, host: Sequence[int], neighbours: int) -> list[_Space]:
    defaults, trainer = _DEFAULTS[device], set(placement.trainer)
    engines = {each for devices in placement.engines for each in devices}
    by_node = [[each for each in placement.devices if each.node == node] for node in range(len(placement.nodes))]
    spaces = []
    for devices in filter(None, by_node) if device == "cpu" else ([each] for each in placement.devices):
        node = devices[0].node
        machine = placement.nodes[node].host
        ranks, serving = len(trainer.intersection(devices)), len(engines.intersection(devices))
        shared = len(trainer.intersection(engines, devices))
        free = machine.free_bytes - host[node] if device == "cpu" else machine.device_bytes
        overhead = ranks * defaults.trainer_overhead + serving * defaults.engine_overhead
        overhead += neighbours * (defaults.trainer_overhead + defaults.engine_overhead)
        spaces.append(_Space(free - overhead, ranks, shared, serving - shared))
    return spaces


def _check_hosts(config: Config, model: ModelSpec, placement: Placement, needs: Sequence[int]) -> None:
    for number, (node, needed) in enumerate(zip(placement.nodes, needs, strict=True)):
        if placement.engines and not node.host.can_build_kernels:
            raise ConfigError(
                f"{node.host.name} lacks nvcc or a C++ compiler, with which SGLang builds its kernels. "
                "Install the CUDA 13 toolkit and g++ and set CUDA_HOME, or use run.device=cpu."
            )
        if config.run.device == "cuda" and needed > node.host.free_bytes:
            raise ConfigError(
                f"{node.host.name} needs {size(needed)} of host memory for offloaded state and the weights' host copy, "
                f"and has {size(node.host.free_bytes)}. Use more nodes, placement.mode=split or "
                "optim.cpu_offload=false."
            )
        if (shared := _host_copy_bytes(config, model, placement, number)) > node.host.shared_bytes:
            raise ConfigError(
                f"{node.host.name} needs {size(shared)} in /dev/shm for the weights, and has "
                f"{size(node.host.shared_bytes)}. Enlarge it; in Docker, pass "
                f"--shm-size={math.ceil(2 * shared / _GIB)}g."
            )


def _does_not_fit(config: Config, model: ModelSpec, lacking: float, sizes: _Sizes, activations: int) -> str:
    static, weights = sizes.trainer_state, sizes.engine_weights
    on_gpu = config.run.device == "cuda"
    fixes = {
        "placement.offload=auto": config.placement.offload == "never",
        "a lower pool.jobs_per_device": _neighbours(config),
        "optim.cpu_offload=true": on_gpu and static and not config.optim.cpu_offload,
        "trainer.recompute=true": activations > lacking and not config.trainer.recompute,
        "a lower trainer.max_tokens_per_microbatch": config.trainer.max_tokens_per_microbatch,
        "a lower rollout.max_new_tokens": activations > lacking,
        "more devices with a higher trainer.tp, trainer.pp or engine.tp": on_gpu,
        "a smaller model.path": True,
    }
    return (
        f"The model ({model.num_parameters / 1e9:.2f}B parameters) does not fit {'a GPU' if on_gpu else 'in memory'}: "
        f"{size(lacking)} more is needed. A trainer rank takes {size(static)} and {size(activations)} of activations, "
        f"and an engine rank {size(weights)} and its cache. Try "
        f"{', '.join(fix for fix, helps in fixes.items() if helps)}."
    )
