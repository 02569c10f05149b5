"""The driver's end of a depot."""

import asyncio
import secrets
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import aiohttp
import msgspec

from miles.cluster.handle import WorkerHandle
from miles.engine.call import Answer, Call
from miles.engine.depot import Depot
from miles.engine.pieces import Receipt
from miles.errors import WorkerUnreachable
from miles.stored import DepotAddress, Stored, Ticket

D = TypeVar("D", bound=Depot)


class DepotClient(Generic[D]):
    """One depot. `spawn` starts its worker with a key."""

    address: DepotAddress
    _session: aiohttp.ClientSession | None = None

    def __init__(self, spawn: Callable[[str], WorkerHandle[D]], host: str) -> None:
        self._host, self._key = host, secrets.token_hex(24)
        self.handle = spawn(self._key)
        self._in_use: weakref.WeakValueDictionary[str, Stored] = weakref.WeakValueDictionary()
        self._waiting: list[tuple[Call, asyncio.Future[Answer]]] = []
        self._posts: set[asyncio.Task[None]] = set()

    @property
    def url(self) -> str:
        return f"http://{self._host}:{self.address.port}"

    async def start(self) -> None:
        await self.handle.wait_ready()
        self.address = DepotAddress(self._host, await self.handle.call(Depot.port), self._key, self.handle.deadline_s)
        self._session = aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(limit=0))

    async def stop(self) -> None:
        for post in self._posts:
            post.cancel()
        if self._session:
            await self._session.close()
        await self.handle.kill()

    def stored(self, name: str, version: int, receipt: Receipt) -> Stored:
        ticket = Ticket(self.address, name, receipt.length)
        self._in_use[name] = reply = Stored(ticket, version, receipt.surprise, receipt.opening)
        return reply

    async def tidy(self, oldest_in_flight: str) -> None:
        """Frees the replies that the driver has let go of."""
        with self.lost_on_failure():
            await self.handle.call(Depot.forget, oldest_in_flight, frozenset(self._in_use))

    async def control(self, call: Call) -> Answer:
        """Calls that are made in the same turn of the event loop travel together, and come back together."""
        if not self._waiting:
            self._posts.add(post := asyncio.create_task(self._post()))
            post.add_done_callback(self._posts.discard)
        self._waiting.append((call, answer := asyncio.Future[Answer]()))
        return await answer

    @contextmanager
    def lost_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (WorkerUnreachable, aiohttp.ClientError, TimeoutError) as error:
            raise self.address.lost(str(error) or type(error).__name__) from None

    async def _post(self) -> None:
        assert self._session
        batch, self._waiting = self._waiting, []
        body = msgspec.json.encode([call for call, _ in batch])
        timeout = aiohttp.ClientTimeout(total=2 * (batch[0][0].timeout_s or 0))  # An engine's own deadline comes first.
        try:
            with self.lost_on_failure():
                async with self._session.post(
                    "/controls", data=body, headers=self.address.headers, timeout=timeout
                ) as reply:
                    reply.raise_for_status()
                    answers = msgspec.json.decode(await reply.read(), type=list[Answer])
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.done():
                    future.set_result(answer)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
