"""Connects the driver to Ray: a private one that it starts and stops, or the user's, which it never stops."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster, InProcessCluster, local_node
from miles.cluster.link import Link
from miles.cluster.node import LOOPBACK, PRIVATE_AUTH, QUIET, reach, start_node
from miles.cluster.placement import Node, Placement
from miles.config.schema import ClusterConfig
from miles.devices.host import allocator_environment, socket_environment
from miles.errors import ConfigError, MilesError

log = logging.getLogger(__name__)


@asynccontextmanager
async def cluster_nodes(config: ClusterConfig, device: str) -> AsyncIterator[list[Node]]:
    """The nodes to plan for. The user's cluster stays joined inside; for this machine, nothing is started."""
    if not config.address:
        yield [local_node(device)]
        return
    # Otherwise Ray 2.61 needs a token, from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token.
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        log.warning("RAY_AUTH_MODE=disabled: this Ray cluster has no authentication. Whoever reaches it can run code.")
    own_address = await _wait_for_head(config.address, config.timeout_s)
    with _environment(QUIET), _connected(config.address, own_address):
        from miles.cluster.ray_cluster import find_nodes

        yield await find_nodes(device, config.nodes, config.timeout_s)


@asynccontextmanager
async def hold_devices(config: ClusterConfig, placement: Placement, device: str, logs: Path) -> AsyncIterator[Cluster]:
    if config.backend == "in_process":
        with _environment(socket_environment(LOOPBACK) | allocator_environment(os.environ)):
            yield InProcessCluster(placement)
        return
    async with AsyncExitStack() as stack:
        if not config.address:
            await stack.enter_async_context(_private_ray(len(placement.devices), device, logs, config.timeout_s))
        from miles.cluster.ray_cluster import reserve

        yield await stack.enter_async_context(reserve(placement, device, config.timeout_s))


@contextmanager
def borrow_devices(
    config: ClusterConfig, placement: Placement, terms: Mapping[str, Any], token: str | None, pool: Link
) -> Iterator[Cluster]:
    """Devices that a pool holds. `token` opens the pool's private Ray. The user's cluster is joined already."""
    with ExitStack() as stack:
        if token:
            stack.enter_context(_environment(QUIET | PRIVATE_AUTH | {"RAY_AUTH_TOKEN": token}))
            stack.enter_context(_connected(terms["address"], LOOPBACK))
        from miles.cluster.ray_pool import PooledCluster

        yield PooledCluster(placement, terms, pool, config.timeout_s)


@asynccontextmanager
async def _private_ray(devices: int, device: str, logs: Path, timeout_s: float) -> AsyncIterator[None]:
    with _environment(QUIET | PRIVATE_AUTH), (logs / "ray.log").open("ab") as output:
        arguments = [f"--ip={LOOPBACK}", "--port=0", f"--device={device}", f"--cpu-devices={devices}"]
        head, address_file = start_node(arguments, output)
        try:
            import ray  # noqa: F401  # Takes a second, which the head needs anyway.

            deadline = asyncio.get_running_loop().time() + timeout_s
            while not address_file.exists():
                if not head.is_running() or asyncio.get_running_loop().time() > deadline:
                    raise MilesError(f"Ray did not start. Its log: {output.name}")
                await asyncio.sleep(0.05)
            with _connected(address_file.read_text(), LOOPBACK):
                yield
        finally:
            head.stop()


@contextmanager
def _connected(address: str, own_address: str) -> Iterator[None]:
    import ray

    # Ray 2.61 reads these as it is imported, which the user's code may have done before QUIET was in force.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray._raylet.Config.initialize("")
    # Ray keeps the first token that it reads, and each pool has its own.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, _node_ip_address=own_address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConfigError(
            f"Cannot join Ray at {address}: {str(error).strip().splitlines()[0]}\n"
            "Run miles on one of the cluster's nodes, with the cluster's RAY_AUTH_TOKEN and Ray version."
        ) from None
    if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's own handler exits without a checkpoint.
        signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        ray.shutdown()


async def _wait_for_head(address: str, timeout_s: float) -> str:
    """Gives this machine's address on the way to it."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise ConfigError(f"cluster.address={address} must be host:port, such as 10.0.0.1:6379.")
    deadline = asyncio.get_running_loop().time() + timeout_s
    while True:
        try:
            return reach(address)
        except OSError as error:
            if isinstance(error, socket.gaierror) or asyncio.get_running_loop().time() > deadline:
                raise ConfigError(
                    f"cluster.address={address} does not answer ({error}). Start the head there."
                ) from None
            await asyncio.sleep(0.5)


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
