"""A user's side of a pool: finding it, starting it, and being one of its jobs."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import secrets
import select
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from miles.cluster.base import Cluster
from miles.cluster.connect import borrow_devices
from miles.cluster.guard import outlasting_signals
from miles.cluster.handle import gather
from miles.cluster.link import Link, Message, PoolLost, connect
from miles.cluster.placement import Node, Placement
from miles.config.pool import PoolConfig
from miles.config.schema import Config
from miles.devices.host import Host
from miles.errors import ConfigError, MilesError
from miles.sharing.nodes import INSTALL, pooled

log = logging.getLogger(__name__)

_POLL_S = 0.05
_BEAT_S = 0.5
_LEAVE_S = 30.0


async def pool_nodes(config: Config, nodes: Sequence[Node]) -> tuple[PoolConfig, list[Node]]:
    """The settings and the nodes to plan for: the running pool's, or those that it would have."""
    welcome = None
    if config.pool.name and (link := await connect(config.pool.name)):
        with contextlib.closing(link):
            welcome = await _greet(link, config)
    if not welcome:
        return config.pool, pooled(nodes, config.pool.devices)
    # The pool saw its GPUs empty. The hosts' memory is as its jobs have left it.
    now = {node.id: node.host for node in nodes}
    return running_pool(welcome), [
        replace(node, host=replace(now.get(node.id, node.host), device_bytes=node.host.device_bytes))
        for node in map(_node, welcome["nodes"])
    ]


@contextlib.asynccontextmanager
async def using_pool(config: Config, devices: int | None, logs: Path) -> AsyncIterator[tuple[Link, Message]]:
    """Keeps the pool alive inside. If there is none, starts it with so many devices and its logs in `logs`."""
    name = config.pool.name or f"pool-{secrets.token_hex(3)}"
    settings = {
        "pool": dataclasses.asdict(replace(config.pool, name=name, devices=devices)),
        "cluster": dataclasses.asdict(config.cluster),
        "device": config.run.device,
        "logs": str(logs),
    }
    with contextlib.ExitStack() as links:
        with contextlib.ExitStack() as starting:
            starter, welcome = None, None
            deadline = asyncio.get_running_loop().time() + config.cluster.timeout_s
            while not welcome:
                if link := await connect(name):
                    welcome = await _greet(links.enter_context(contextlib.closing(link)), config)
                elif not starter:
                    log.info("Starting pool %s", name)
                    starter = starting.enter_context(_start(settings, logs / "pool.log"))
                elif select.select([starter], [], [], 0)[0] or asyncio.get_running_loop().time() > deadline:
                    raise MilesError(f"Pool {name} did not start. Its log: {logs / 'pool.log'}")
                else:
                    await asyncio.sleep(_POLL_S)
        assert link
        try:
            yield link, welcome
        finally:
            await _leave(link)


@contextlib.asynccontextmanager
async def join_pool(config: Config, placement: Placement, folder: Path, logs: Path) -> AsyncIterator[Cluster]:
    """The placement's devices, somewhere in the pool. Raises PoolLost in the caller's task if the pool ends."""
    async with using_pool(config, devices_for(config, [placement]), logs) as (link, welcome):
        pool = PoolConfig(**welcome["pool"])
        trainer, *engines = (
            [dataclasses.astuple(device) for device in own] for own in [placement.trainer, *placement.engines]
        )
        facts = {"pid": os.getpid(), "folder": str(folder), "steps": config.run.steps}
        link.send("join", name=folder.name, facts=facts, trainer=trainer, engines=engines)
        async with _following(link, pool) as assigned:
            assignment = await assigned
            log.info("Joined pool %s. `miles status` shows it.", pool.name)
            placement = replace(placement, nodes=tuple(map(_node, assignment["nodes"])))
            with borrow_devices(config.cluster, placement, assignment["terms"], welcome["token"], link) as cluster:
                yield cluster


def devices_for(config: Config, placements: Sequence[Placement]) -> int | None:
    """For a new pool. One machine's CPU has no number of its own."""
    is_open_ended = placements[0].nodes[0].devices is None
    return config.pool.devices or (max(len(each.devices) for each in placements) if is_open_ended else None)


def _start(settings: Message, log_file: Path) -> socket.socket:
    """Not as our child, since it outlives us. The socket is its standard input, and closes if it dies."""
    ours, theirs = socket.socketpair()
    with theirs, log_file.open("ab") as output, outlasting_signals():
        command = ["setsid", "--fork", sys.executable, "-P", "-m", "miles.sharing.process"]
        subprocess.run(command, stdin=theirs.fileno(), stdout=output, stderr=output, check=True, start_new_session=True)
    ours.sendall(json.dumps(settings).encode() + b"\n")
    return ours


async def _greet(link: Link, config: Config) -> Message | None:
    """None if the pool is just ending."""
    link.send("hello")
    try:
        welcome = await asyncio.wait_for(link.receive(), 3 * config.cluster.timeout_s)  # Ray, its nodes, its devices.
    except TimeoutError:
        raise MilesError(f"Pool {config.pool.name} does not answer. See `miles status`.") from None
    if welcome:
        _check_agrees(config, welcome)
    return welcome


def running_pool(welcome: Message) -> PoolConfig:
    return PoolConfig(**welcome["pool"] | {"devices": sum(node["pooled"] for node in welcome["nodes"])})


def _check_agrees(config: Config, welcome: Message) -> None:
    pool = running_pool(welcome)
    if welcome["install"] != INSTALL:
        raise ConfigError(f"Pool {pool.name} runs {welcome['install']}, and this is {INSTALL}. Use another pool.name.")
    theirs = {"run.device": welcome["device"], "cluster.address": welcome["address"]}
    ours = {"run.device": config.run.device, "cluster.address": config.cluster.address}
    if differing := [f"{key}={value or 'null'}" for key, value in theirs.items() if value != ours[key]]:
        raise ConfigError(f"Pool {pool.name} runs with {' '.join(differing)}. Set the same, or use another pool.name.")
    for key, value in dataclasses.asdict(pool).items():
        if (own := getattr(config.pool, key)) not in (value, getattr(PoolConfig(), key)):
            log.warning("Pool %s is running with pool.%s=%s, so %s is not used.", pool.name, key, value, own)


async def _leave(link: Link) -> None:
    """The pool closes the link once it has cleared up: after the last to leave, when it has ended."""
    link.send("leave")
    with contextlib.suppress(TimeoutError, MilesError):
        async with asyncio.timeout(_LEAVE_S):
            while not link.is_broken:
                await link.receive()


@contextlib.asynccontextmanager
async def _following(link: Link, pool: PoolConfig) -> AsyncIterator[asyncio.Future[Message]]:
    """Listens to the pool, and keeps telling it that this job lives. Gives the job's assignment, once there is one."""
    owner, assigned = asyncio.current_task(), asyncio.get_running_loop().create_future()
    assert owner
    unanswered, failures = 0, list[Exception]()

    async def listen() -> None:
        nonlocal unanswered
        while message := await link.receive():
            unanswered = 0
            if message["kind"] == "queued":
                log.info("Waiting for a place in pool %s (pool.jobs_per_device=%d).", pool.name, pool.jobs_per_device)
            elif message["kind"] == "assigned" and not assigned.done():
                assigned.set_result(message)
            elif message["kind"] == "orders" and link.listener:
                link.listener(message)
        raise PoolLost(f"Pool {pool.name} has ended, and this job's workers with it.")

    async def beat() -> None:
        nonlocal unanswered
        while (unanswered := unanswered + 1) * _BEAT_S <= pool.timeout_s + _BEAT_S:  # Our own stall does not count.
            link.send("beat")
            await asyncio.sleep(_BEAT_S)
        raise PoolLost(f"Pool {pool.name} has been silent for pool.timeout_s={pool.timeout_s:g}.")

    async def follow() -> None:
        try:
            await gather([listen(), beat()])
        except Exception as error:
            link.is_broken = True
            failures.append(error)
        while True:  # Python 3.11's wait_for drops a cancellation that arrives together with its result.
            owner.cancel()
            await asyncio.sleep(_LEAVE_S)

    following = asyncio.create_task(follow())
    try:
        yield assigned
    except (asyncio.CancelledError, MilesError):
        if not failures:
            raise
        owner.uncancel()
        raise failures[0] from None
    finally:
        following.cancel()
        await asyncio.wait([following])


def _node(values: Message) -> Node:
    return replace(Node(**values), host=Host(**values["host"]))
