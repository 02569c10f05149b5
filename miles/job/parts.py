"""Makes a plan's parts: its workers on a cluster, its sampler and its source of batches."""

import functools
import logging
import math
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.cluster.connect import hold_devices
from miles.cluster.handle import W, WorkerHandle
from miles.cluster.placement import Device, Placement
from miles.cluster.relay import Relay, in_shares
from miles.config.schema import Config
from miles.data import PromptOrder
from miles.data.order import Drawn
from miles.data.template import chat_template
from miles.devices.host import trainer_environment
from miles.engine.depot_client import DepotClient
from miles.engine.engine import Engine, EngineSetup
from miles.engine.pool import EnginePool
from miles.engine.request import Sampling
from miles.engine.router import Generator
from miles.plan.plan import Plan
from miles.rewards.grader import NoReward
from miles.rollout.batches import BatchSource
from miles.rollout.hooks import AllHooks
from miles.rollout.replay import replayed
from miles.rollout.sampler import Sampler
from miles.rollout.variance import Passing
from miles.rundir.chat_files import end_ids
from miles.rundir.sample_file import SampleWriter, Writers
from miles.sharing.joining import join_pool
from miles.trainer.group import Ranks
from miles.trainer.worker import TrainerWorker

log = logging.getLogger(__name__)


def passed_variables(plan: Plan) -> dict[str, str]:
    return {name: os.environ[name] for name in plan.config.run.env}


def holding_devices(plan: Plan, folder: Path, logs: Path) -> AbstractAsyncContextManager[Cluster]:
    config = plan.config
    if config.pool.is_used:
        return join_pool(config, plan.placement, folder, logs)
    return hold_devices(config.cluster, plan.placement, config.run.device, logs)


def running_agent(plan: Plan, cluster: Cluster, folder: Path, logs: Path) -> AbstractAsyncContextManager[None]:
    return plan.agent.running(cluster, folder, logs, passed_variables(plan)) if plan.agent else nullcontext()


def make_pool(plan: Plan, cluster: Cluster, logs: Path, version: int | None = None) -> EnginePool:
    """With a `version`, the engines read the model's folder. Without, they wait for a sync."""
    config, memory = plan.config.engine, plan.memory
    setup = EngineSetup(
        spec=replace(plan.engine_spec, version=version),
        logs=logs,
        env=passed_variables(plan),
        threads=plan.threads,
        weight_bytes=memory.engine_weight_bytes * plan.placement.engine_tp,
        cache_bytes_per_token=memory.cache_bytes_per_token * plan.placement.engine_tp,
        state_bytes=memory.state_slots * memory.state_bytes * plan.placement.engine_tp,
    )
    return EnginePool(
        [Engine(index, setup, cluster) for index in range(len(plan.placement.engines))], config.max_restarts
    )


def make_sampler(plan: Plan, router: Generator) -> Sampler:
    rollout = plan.config.rollout
    stops = tuple(sorted(end_ids(plan.model, plan.tokenizer, chat_template(plan.config.data, plan.tokenizer))))
    return Sampler(
        router=router,
        tokenizer=plan.tokenizer,
        grader=plan.grader,
        sampling=Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k, stops),
        salt=str(plan.config.run.seed),
        context_length=plan.memory.context,
        vocab_size=plan.model.vocab_size,
        timeout_s=math.inf if plan.agent or plan.openenv else rollout.timeout_s,  # These queue, and have their own.
        plugin=plan.agent.play if plan.agent else plan.plugins.episode,
        keeps_routing=plan.config.algorithm.replay_routing,
        chat=plan.chat,
        tools=plan.plugins.tools,
        tower=plan.model.tower,
        stores_replies=rollout.mode == "sync",  # An async run's checkpoints need the tokens of replies in flight.
    )


def make_source(plan: Plan, sampler: Sampler, hooks: AllHooks, drawn: Drawn | None) -> BatchSource:
    """Chooses where batches come from: rollouts, a data set that holds its replies, or another run's samples."""
    config, plugins = plan.config, plan.plugins
    assert plan.prompts.training
    if config.run.replay_from:
        plugins = replace(plugins, function=functools.partial(replayed, config.run.replay_from))
    if plan.algorithm.supervised:  # Its samples come complete, so they ask nothing of an engine.
        sampler = replace(sampler, grader=NoReward())
    order = PromptOrder(plan.prompts.training, config.run.seed, config.data.shuffle, drawn)
    needs_variance = plan.algorithm.compares_within_groups and not (plan.teacher or config.algorithm.advantage)
    threshold = 1.0 if config.eval.pass_threshold is None else config.eval.pass_threshold
    passing = Passing(config.eval.pass_part or config.rollout.filter_part, threshold)
    return BatchSource(config.rollout, config.run.steps, order, sampler, plugins, hooks, needs_variance, passing)


def spawn_trainer(plan: Plan, cluster: Cluster, make: Callable[[int, int], W], logs: Path) -> Ranks[W]:
    """`make` takes a rank and the number of ranks."""
    devices, handles = plan.placement.trainer, []
    for rank, device in enumerate(devices):
        neighbours = [each for each in devices if each.node == device.node]
        gpus = list(map(cluster.gpu_id, neighbours))
        env = trainer_environment(
            plan.config.run.device, gpus, neighbours.index(device), plan.threads
        ) | passed_variables(plan)
        create = functools.partial(make, rank, len(devices))
        name = f"trainer-{rank}"
        handles.append(cluster.spawn(name, create, device, env, logs / f"{name}.log", plan.config.run.timeout_s))
    relays = []
    if len(shares := in_shares(handles)) > 1 and not cluster.pool:  # A pool's handles hold this driver's link to it.
        for number, (share, [device, *_]) in enumerate(zip(shares, in_shares(devices), strict=True)):
            name, relay = f"relay-{number}", functools.partial(Relay, share)
            # A rank's own deadline comes first, and names it.
            relays.append(cluster.spawn(name, relay, device, {}, logs / f"{name}.log", 2 * plan.config.run.timeout_s))
    return Ranks(handles, relays)


def spawn_depots(plan: Plan, cluster: Cluster, engines: Sequence[Engine], logs: Path) -> Writers:
    """Gives each engine the one near it. A small job has none, since its driver has the time."""
    shares, depots = in_shares(plan.placement.devices), []

    def spawn(name: str, device: Device, key: str) -> WorkerHandle[SampleWriter]:
        create = functools.partial(SampleWriter, cluster.address(device), key)
        return cluster.spawn(name, create, device, {}, logs / f"{name}.log", plan.config.run.timeout_s)

    for number, devices in enumerate(shares if len(shares) > 1 and not cluster.pool else ()):
        depots.append(DepotClient(functools.partial(spawn, f"depot-{number}", devices[0]), cluster.address(devices[0])))
    nearest = {device: depot for devices, depot in zip(shares, depots, strict=False) for device in devices}
    for engine in engines:
        engine.depot = nearest.get(engine.devices[0])
    return depots


async def start_trainer(ranks: Ranks[Any], scratch: Path) -> None:
    await ranks.gather(handle.wait_ready() for handle in ranks.handles)
    await ranks.gather(handle.note_processes() for handle in ranks.handles)
    await ranks.all(TrainerWorker.start, scratch / f"store-{secrets.token_hex(4)}")


def announce_devices(config: Config) -> None:
    starts_ray = config.cluster.backend == "ray" and not (config.cluster.address or config.pool.is_used)
    log.info("Starting Ray" if starts_ray else "Taking devices")


def announce_start(placement: Placement) -> None:
    counts = {"trainer rank": len(placement.trainer), "engine": len(placement.engines)}
    log.info("Starting %s", " and ".join(f"{number} {noun}{'s' * (number != 1)}" for noun, number in counts.items()))
