"""A job's side: the workers that it sees are a slot in those of its sweep."""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Concatenate

from miles.cluster.handle import P, R
from miles.engine.clock import ServingClock
from miles.engine.request import Request
from miles.errors import MilesError
from miles.job.workers import Workers
from miles.plan.fit import Fit
from miles.plan.plan import Plan
from miles.rundir.directory import RunDirectory
from miles.shared_base.connection import Connection, Message
from miles.sharing.lease import Lease
from miles.tracking.stopwatch import Stopwatch
from miles.trainer.group import A, RankGroup, TrainerLost
from miles.weights.sender import SendingWorker

log = logging.getLogger(__name__)

_PUT_OUT = "The sweep has put this job out, as it does if one holds the trainer and is silent for pool.timeout_s."


class Client:
    """Calls the methods of the job's session in the sweep. `fit` is how the job lies on the shared devices."""

    def __init__(self, connection: Connection, fit: Fit) -> None:
        self.fit, self._connection = fit, connection
        self.on_notice: Callable[..., None] = lambda *notice: None
        self.on_lost: Callable[[], None] = lambda: None
        self.is_closed = False
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def call(self, name: str, *args: Any) -> Any:
        if self.is_closed:
            self.on_lost()
            raise MilesError(_PUT_OUT)
        self._waiting[number := next(self._numbers)] = answer = asyncio.Future[Any]()
        self._connection.send(number, name, args)
        try:
            return await answer
        except asyncio.CancelledError:
            self._connection.send(number, "cancel", ())
            raise
        except MilesError as error:
            if self.is_closed or isinstance(error, TrainerLost):
                self.on_lost()
            raise
        finally:
            del self._waiting[number]

    def tell(self, name: str) -> None:
        """A call whose answer nobody needs. It leaves at once, since a hook may block the loop next."""
        self._connection.send(next(self._numbers), name, ())
        self._connection.flush()

    async def listen(self, messages: AsyncIterator[Message]) -> None:
        try:
            async for kind, *rest in messages:
                if kind == "notice":
                    self.on_notice(*rest)
                elif (answer := self._waiting.get(rest[0])) and not answer.done():
                    (answer.set_result if kind == "result" else answer.set_exception)(rest[1])
        finally:
            self.is_closed = True
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(MilesError(_PUT_OUT))


@contextlib.asynccontextmanager
async def joining_sweep(base: socket.socket | None) -> AsyncIterator[Client | None]:
    if not base:
        yield None
        return
    with contextlib.closing(await Connection.open(base)) as connection:
        messages = connection.messages()
        client = Client(connection, *await anext(messages))
        listening = asyncio.create_task(client.listen(messages))
        try:
            yield client
        finally:
            listening.cancel()
            await asyncio.wait([listening])


class SharedWorkers(Workers):
    """A job's slot in its sweep's trainer and engines."""

    router: "_Router"
    lease: "_Turns"

    def __init__(self, plan: Plan, directory: RunDirectory, client: Client) -> None:
        super().__init__(plan, directory)
        self._client, self._restarts, self._hooks_error = client, 0, list[Exception]()
        self.ranks = _Ranks(client, len(plan.placement.trainer))
        self.router = _Router(client, len(plan.placement.engines), lambda *work: self.on_work(*work))
        self.lease = _Turns(client, self.stopwatch)
        client.on_notice, client.on_lost = self._take_notice, lambda: setattr(self.ranks, "lost", True)

    @property
    def engine_restarts(self) -> int:
        return self._restarts

    async def start(self) -> None:
        log.info("Joining the sweep's trainer and engines")
        await self._client.call("wait_for_base")
        await self._client.call("admit", self.spec)

    async def stop(self) -> None:
        if not self._client.is_closed:
            await self._client.call("leave")

    async def publish(self, version: int) -> int:
        sent = int(await self._client.call("publish", version))
        if self._hooks_error:
            raise self._hooks_error.pop()
        return sent

    async def flush_caches(self) -> None:
        await self._client.call("forget_cache")

    def _take_notice(self, kind: str, *facts: Any) -> None:
        if kind == "engines":
            rate, self._restarts = facts
            self.router.clock.run(rate)
            self.lease.set_stalled(not rate)
            return
        try:
            self.on_preempt(*facts)
        except Exception as error:  # A user's hook. The loop raises it, as it does in a job that is alone.
            self._hooks_error = [error]


class _Turns(Lease):
    """The right to the shared trainer, for one turn at a time."""

    def __init__(self, client: Client, stopwatch: Stopwatch) -> None:
        self._client, self._stopwatch = client, stopwatch
        self._is_generating = self._is_stalled = False
        self._waiting = contextlib.ExitStack()

    @contextlib.asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        self._client.tell("ask_for_turn")
        try:
            with self._stopwatch.phase("wait"):
                await self._client.call("wait_for_turn")
            yield
        finally:
            self._client.tell("end_turn")

    @contextlib.contextmanager
    def generating(self, *, evaluation: bool = False) -> Iterator[None]:
        self._is_generating = not evaluation
        self.set_stalled(self._is_stalled)
        try:
            yield
        finally:
            self._is_generating = False
            self._waiting.close()

    def set_stalled(self, is_stalled: bool) -> None:
        """While other jobs train, the time in which this one would generate is a wait."""
        self._is_stalled = is_stalled
        self._waiting.close()
        if is_stalled and self._is_generating:
            self._waiting.enter_context(self._stopwatch.phase("wait"))


class _Router:
    """Has the sweep's router serve requests. Their tokens come back when they have all of them."""

    def __init__(self, client: Client, engine_count: int, on_work: Callable[[int, bool], None]) -> None:
        self.engine_count, self.clock = engine_count, ServingClock()
        self._client, self._on_work, self._count = client, on_work, 0

    async def generate(self, request: Request) -> None:
        self._add(1)
        try:
            sent = request.detached()
            sent.draws = None if request.draws is None else []
            served: Request = await self._client.call("generate", sent)
        finally:
            self._add(-1)
        known = len(request.ids)
        for name in "ids", "logprobs", "versions":  # In place, since they may be a sample's own.
            getattr(request, name).extend(getattr(served, name)[known:])
        if request.draws is not None:
            request.draws += served.draws or []
        request.text = served.text
        request.routing, request.stopped, request.route.engine = served.routing, served.stopped, served.route.engine

    def _add(self, change: int) -> None:
        was_busy, self._count = self._count > 0, self._count + change
        for index in range(self.engine_count) if was_busy != (self._count > 0) else ():
            self._on_work(index, not was_busy)


class _Ranks(RankGroup[SendingWorker]):
    """The job's workers on the shared ranks."""

    def __init__(self, client: Client, count: int) -> None:
        self._client, self._count = client, count

    def __len__(self) -> int:
        return self._count

    async def all(
        self, method: Callable[Concatenate[SendingWorker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return await self._client.call("on_ranks", "all", (method, *args), kwargs)

    async def each(self, method: Callable[[SendingWorker, A], R], arguments: Sequence[A]) -> list[R]:
        return await self._client.call("on_ranks", "each", (method, arguments), {})

    async def one(
        self, rank: int, method: Callable[Concatenate[SendingWorker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return await self._client.call("on_ranks", "one", (rank, method, *args), kwargs)
