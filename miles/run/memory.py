"""Sizes the engines' caches and the micro-batch, and decides what must leave a shared device. Pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from miles.cluster.placement import Placement
from miles.config.schema import Config
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.rollout.episodes import INPUT_MARGIN
from miles.tracking.console import size
from miles.trainer import TrainerMemory
from miles.trainer.spec import DTYPE_BYTES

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
    "cpu": _Defaults(1024, 8192, 128, 0.7 * _GIB, 1.0 * _GIB),
    "cuda": _Defaults(16384, 32768, 256, 2.0 * _GIB, 3.0 * _GIB),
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


def plan_memory(
    config: Config, model: ModelSpec, placement: Placement, trainer: TrainerMemory, samples: int
) -> MemoryPlan:
    """`samples` is how many may be in flight at once."""
    device, tp, width = config.run.device, config.engine.tp, DTYPE_BYTES[config.model.dtype or ""]
    defaults, reply = _DEFAULTS[device], config.rollout.max_new_tokens
    weights = model.num_parameters * width // tp
    per_token = 2 * model.num_layers * max(1, model.num_kv_heads // tp) * model.head_dim * width
    static = trainer.parameters + trainer.gradients + trainer.optimizer
    prompt = config.data.max_prompt_tokens or defaults.longest_prompt
    is_open_ended = config.rollout.generate or config.rollout.function or not placement.engines
    longest_reply = max(reply, config.eval.max_new_tokens or 0)
    context = (
        model.context_length if is_open_ended else min(model.context_length, prompt + longest_reply + INPUT_MARGIN)
    )
    least_cache = min(context, (config.data.max_prompt_tokens or _TYPICAL_PROMPT) + longest_reply + INPUT_MARGIN)
    running = min(defaults.max_running, math.ceil(samples / max(1, len(placement.engines))))
    per_sample = reply + min(prompt, _TYPICAL_PROMPT) // config.rollout.samples_per_prompt
    wanted_cache = max(context, running * min(context, per_sample))
    chosen = config.trainer.max_tokens_per_microbatch
    # A sample longer than a micro-batch runs alone, so there must be room for one.
    least_tokens = max(chosen or _SMALLEST_MICROBATCH, min(context, min(prompt, _TYPICAL_PROMPT) + reply))
    wanted_tokens = max(least_tokens, chosen or defaults.microbatch)
    host = _host_bytes(config, model, placement, trainer)
    spaces = _spaces(placement, device, host)

    def room(offload: Offload, tokens: int) -> tuple[float, float]:
        """The most tokens that each cache can hold, and the most bytes that are lacking with an empty one."""
        limits = []
        for space in spaces:
            awake = space.apart + space.shared
            caches = space.apart + space.shared * (not offload.cache)
            training = space.ranks * (static + tokens * trainer.activations_per_token)
            training += weights * (space.apart + space.shared * (not offload.engine_weights))
            syncing = space.ranks * (trainer.parameters if offload.trainer else static) + weights * awake
            generating = space.ranks * static * (not offload.trainer) + weights * awake
            limits += [
                (space.free - training, caches),
                (space.free - syncing, caches),
                (space.free - generating, awake),
            ]
        most = min(left / (count * per_token) if count else math.copysign(math.inf, left) for left, count in limits)
        return most, max(count * least_cache * per_token - left for left, count in limits)

    options = _CHEAPEST_FIRST[config.placement.offload] if any(s.shared and s.ranks for s in spaces) else [Offload()]
    offload = next((each for each in options if room(each, wanted_tokens)[0] >= wanted_cache), options[-1])
    tokens = wanted_tokens
    while tokens > least_tokens and room(offload, tokens)[0] < min(wanted_cache, 4 * least_cache):
        tokens = max(least_tokens, tokens // 2)
    most, lacking = room(offload, tokens)
    if most < least_cache:
        raise ConfigError(
            _does_not_fit(config, model, lacking, static, tokens * trainer.activations_per_token, weights)
        )
    _check_hosts(
        config, model, placement, [n + static * offload.trainer * _ranks_on(placement, i) for i, n in enumerate(host)]
    )
    cache = int(min(most, wanted_cache))
    return MemoryPlan(
        offload=offload,
        context=min(context, cache),
        cache_tokens=cache,
        max_running=defaults.max_running,
        microbatch_tokens=chosen or min(tokens, defaults.microbatch),
        trainer_bytes=static,
        activation_bytes=tokens * trainer.activations_per_token,
        engine_weight_bytes=weights,
        cache_bytes_per_token=per_token,
        host_bytes=max(host),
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


def _spaces(placement: Placement, device: str, host: Sequence[int]) -> list[_Space]:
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
        spaces.append(_Space(free - overhead, ranks, shared, serving - shared))
    return spaces


def _check_hosts(config: Config, model: ModelSpec, placement: Placement, needs: Sequence[int]) -> None:
    for number, (node, needed) in enumerate(zip(placement.nodes, needs, strict=True)):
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


def _does_not_fit(config: Config, model: ModelSpec, lacking: float, static: int, activations: int, weights: int) -> str:
    on_gpu = config.run.device == "cuda"
    fixes = {
        "placement.offload=auto": config.placement.offload == "never",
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
