"""The pool's process. It owns Ray and the placement group, and ends when nobody is connected to it any more.

Its settings come on standard input, which whoever started it keeps open until they have connected.
"""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from miles.cluster.connect import cluster_nodes, hold_devices
from miles.cluster.guard import Guarded
from miles.cluster.link import FOLDER_PREFIX, LONGEST_LINE, SOCKETS, Link, Message
from miles.cluster.node import PRIVATE_AUTH
from miles.cluster.placement import Device, Placement
from miles.config.pool import PoolConfig
from miles.config.schema import ClusterConfig
from miles.devices.host import collect_garbage_rarely
from miles.errors import MilesError
from miles.sharing.nodes import INSTALL, pooled
from miles.sharing.scheduler import Scheduler

log = logging.getLogger("miles.pool")

_POLL_S = 0.05


class _Pool:
    """The server that a pool's users connect to. It holds the devices, and runs the scheduler."""

    def __init__(self, settings: Message) -> None:
        self._config, self._cluster = PoolConfig(**settings["pool"]), ClusterConfig(**settings["cluster"])
        self._device, self._logs = settings["device"], Path(settings["logs"])
        self._opened: asyncio.Future[tuple[Scheduler, Message]] = asyncio.get_running_loop().create_future()
        self._users = 1
        self._unused = asyncio.Event()
        self._last_user: Link | None = None  # Left open, so that they learn when all of the pool is gone.

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(0, self._starter_has_let_go)
        with socket.socket(socket.AF_UNIX) as claim:
            while not _claim_name(claim, self._config.name or ""):  # Another pool has it, or is ending.
                if self._unused.is_set():
                    return
                await asyncio.sleep(_POLL_S)
            async with self._listening() as server:
                serving = asyncio.create_task(self._serve())
                unused = asyncio.create_task(self._unused.wait())
                await asyncio.wait([serving, unused], return_when=asyncio.FIRST_COMPLETED)
                server.close()
                serving.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await serving
        log.info("Pool %s has ended.", self._config.name)

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[asyncio.Server]:
        folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=SOCKETS))
        janitor = Guarded(["sleep", "infinity"], folder, os.environ, subprocess.DEVNULL)  # For after a SIGKILL.
        try:
            yield await asyncio.start_unix_server(self._talk, folder / (self._config.name or ""), limit=LONGEST_LINE)
        finally:
            janitor.stop()
            shutil.rmtree(folder, ignore_errors=True)

    async def _serve(self) -> None:
        cluster_config = self._cluster
        async with contextlib.AsyncExitStack() as stack:
            try:
                found = await stack.enter_async_context(cluster_nodes(cluster_config, self._device))
                nodes = pooled(found, self._config.devices)
                devices = tuple(Device(n, index) for n, node in enumerate(nodes) for index in range(node.pooled))
                holding = hold_devices(cluster_config, Placement(tuple(nodes), devices, ()), self._device, self._logs)
                cluster = await stack.enter_async_context(holding)
            except MilesError as error:
                log.error("%s", error)
                self._opened.set_exception(error)
                await self._unused.wait()
                return
            from miles.cluster.ray_cluster import RayCluster
            from miles.cluster.ray_pool import end_workers_on, is_alive

            assert isinstance(cluster, RayCluster)
            end_workers = functools.partial(end_workers_on, timeout_s=self._config.timeout_s)
            scheduler = Scheduler(self._config, nodes, cluster.lend, end_workers, is_alive)
            welcome = {
                "pool": dataclasses.asdict(self._config),
                "install": INSTALL,
                "device": self._device,
                "address": cluster_config.address,
                "nodes": list(map(dataclasses.asdict, nodes)),
                "token": None if cluster_config.address else PRIVATE_AUTH["RAY_AUTH_TOKEN"],
            }
            self._opened.set_result((scheduler, welcome))
            log.info("Pool %s is process %d, with %d devices.", self._config.name, os.getpid(), len(devices))
            await scheduler.run()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        if self._unused.is_set():
            return link.close()
        self._users += 1
        try:
            while (message := await link.receive()) and message["kind"] != "leave":
                if not (opened := await self._once_open(reader)):
                    break
                scheduler, welcome = opened
                if message["kind"] == "hello":
                    link.send("welcome", **welcome)
                elif message["kind"] == "status":
                    link.send("status", **scheduler.status())
                else:
                    scheduler.hear(link, message)
        except MilesError as error:
            link.send_error(error)
        finally:
            try:
                if self._opened.done() and not self._opened.exception():
                    await self._opened.result()[0].part(link)
            finally:
                self._user_has_left(link)

    async def _once_open(self, reader: asyncio.StreamReader) -> tuple[Scheduler, Message] | None:
        """None if the user goes first: a pool that nobody waits for stops waiting for Ray."""
        while not self._opened.done():
            if reader.at_eof():
                return None
            await asyncio.wait([self._opened], timeout=_POLL_S)
        return self._opened.result()

    def _starter_has_let_go(self) -> None:
        asyncio.get_running_loop().remove_reader(0)
        self._user_has_left(None)

    def _user_has_left(self, link: Link | None) -> None:
        self._users -= 1
        if not self._users:
            self._last_user = link
            self._unused.set()
        elif link:
            link.close()


def _claim_name(claim: socket.socket, name: str) -> bool:
    """An abstract address is a lock that ends with its owner and leaves no file. Nothing listens on it."""
    try:
        claim.bind(f"\0{FOLDER_PREFIX}{os.getuid()}-{name}")
    except OSError:
        return False
    return True


async def _main() -> None:
    await _Pool(json.loads(sys.stdin.readline())).run()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("miles").setLevel(logging.INFO)
    collect_garbage_rarely()
    asyncio.run(_main())
