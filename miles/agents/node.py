"""The driver's side of a node's runners."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from miles.agents.host import Identity, Order, RunnerHost
from miles.agents.sandbox.base import Outage, SandboxFailure
from miles.cluster.handle import WorkerHandle
from miles.errors import MilesError
from miles.plugins import shared_config

_WAIT_S = 0.02  # Calls to a worker run one at a time, so an order may wait this long behind the wait for results.


class Node:
    """A node's runners, as the driver calls them.

    Carries many attempts' calls over one handle. A worker that dies fails its calls, and the next gets a new one.
    """

    identity: Identity

    def __init__(self, spawn: Callable[[], WorkerHandle[RunnerHost]], gateway: str) -> None:
        self.attempts = 0
        self._spawn, self._gateway = spawn, gateway
        self._handle: WorkerHandle[RunnerHost] | None = None
        self._orders: list[Order] = []
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._carrier: asyncio.Task[None] | None = None

    async def start(self) -> WorkerHandle[RunnerHost]:
        if not self._handle:
            self._handle = self._spawn()
            await self._handle.wait_ready()
            self.identity = await self._handle.call(RunnerHost.identify, self._gateway, shared_config())
        return self._handle

    def call(self, attempt: str, method: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        """Calls a method of the attempt's `Runner`. Raises only SandboxFailure."""
        order = Order(attempt, method.__name__, args, next(self._numbers))
        self._orders.append(order)
        result = self._waiting[order.number] = asyncio.get_running_loop().create_future()
        if not self._carrier or self._carrier.done():
            self._carrier = asyncio.create_task(self._carry())
        return result

    async def stop(self) -> None:
        if self._carrier:
            self._carrier.cancel()
            await asyncio.wait([self._carrier])
        await self._kill()

    async def _carry(self) -> None:
        while self._orders or not all(result.done() for result in self._waiting.values()):
            try:
                handle = await self.start()
                orders, self._orders = self._orders, []
                results = await handle.call(RunnerHost.exchange, orders, _WAIT_S)
            except MilesError as error:
                await self._kill()
                results, self._orders = [(number, Outage(str(error))) for number in self._waiting], []
            for number, value in results:
                if (result := self._waiting.pop(number, None)) and not result.done():
                    (result.set_exception if isinstance(value, SandboxFailure) else result.set_result)(value)

    async def _kill(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            await handle.kill()
