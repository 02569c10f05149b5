"""The sweep's side: it keeps a `Base` running, and carries out each job's calls on that job's slot."""

import asyncio
import contextlib
import logging
import socket
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.engine.request import Request, RequestRefused
from miles.engine.slots import Slot
from miles.errors import BracketError, MilesError, WorkerError, WorkerUnreachable
from miles.plan.fit import Fit
from miles.plan.plan import Plan
from miles.shared_base.base import Base
from miles.shared_base.connection import Connection
from miles.shared_base.turns import Turn
from miles.trainer import TrainerSpec
from miles.trainer.group import TrainerLost

log = logging.getLogger(__name__)

# A job that wants to train lets others' requests finish, for up to this share of the time since it last trained.
_PATIENCE = 0.5
_CANCELLABLE = ("generate", "wait_for_base", "wait_for_turn")  # Any other call runs to its end, and they run in order.


class Server:
    """The shared workers of a sweep, and the connections to its jobs."""

    def __init__(self, plan: Plan, cluster: Cluster, logs: Path, scratch: Path) -> None:
        self._start = lambda: Base(plan, cluster, logs, scratch, self._notify)
        self._timeout_s, self._free = plan.config.pool.timeout_s, list(range(plan.fit.adapter_slots))
        self._connections: set[Connection] = set()
        self._base = self._start()
        self._replacing: asyncio.Task[None] | None = None

    async def stop(self) -> None:
        if self._replacing:
            await self._replacing
        await self._base.stop()

    @contextlib.asynccontextmanager
    async def serving(self, fit: Fit) -> AsyncIterator[socket.socket]:
        """Around a job's process, which gets this socket. Its slot is free again afterwards."""
        ours, theirs = socket.socketpair()
        connection, index = await Connection.open(ours), self._free.pop(0)
        self._connections.add(connection)
        connection.send(fit)
        session = asyncio.create_task(_Session(connection, index, self._running_base, self._timeout_s).serve())
        try:
            with theirs:
                yield theirs
        finally:
            self._connections.remove(connection)
            connection.close()  # What the job has started may hold its end open.
            await session
            self._free.append(index)

    async def _running_base(self) -> Base:
        """A lost trainer is replaced when a job asks for it, which each does up to its run.max_restarts."""
        if not self._replacing and self._base.ended.done() and isinstance(self._base.ended.result(), TrainerLost):
            self._replacing = asyncio.create_task(self._replace())
        if self._replacing:
            await asyncio.shield(self._replacing)
        base = self._base
        await base.unless_ended(asyncio.shield(base.started))
        return base

    async def _replace(self) -> None:
        await self._base.stop()
        self._base, self._replacing = self._start(), None

    def _notify(self, *notice: Any) -> None:
        for connection in self._connections:
            connection.send("notice", *notice)


class _Session:
    """One job's process. Its public methods are the calls that `Client` makes."""

    _base: Base

    def __init__(self, connection: Connection, index: int, running_base: Callable[[], Any], timeout_s: float) -> None:
        self._connection, self._index, self._running_base, self._timeout_s = connection, index, running_base, timeout_s
        self._slot: Slot | None = None
        self._turn: Turn | None = None
        self._last_turn: float | None = None
        self._has_published = self._has_broken_trainer = False
        self._calls: dict[int, tuple[str, asyncio.Task[None]]] = {}
        self._in_order = asyncio.Lock()
        self._silence: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        async for number, name, args in self._connection.messages():
            if name != "cancel":
                self._calls[number] = name, asyncio.create_task(self._answer(number, name, args))
                self._calls[number][1].add_done_callback(lambda _, number=number: self._calls.pop(number))  # type: ignore[misc]
            elif number in self._calls and self._calls[number][0] in _CANCELLABLE:
                self._calls[number][1].cancel()
        for name, task in self._calls.values():
            if name in _CANCELLABLE:
                task.cancel()
        await asyncio.gather(*(task for _, task in self._calls.values()), return_exceptions=True)
        await self.leave()
        self._watch_for_silence(False)

    async def wait_for_base(self) -> None:
        self._base = await self._running_base()

    async def admit(self, spec: TrainerSpec) -> None:
        assert spec.model.adapter
        self._slot, self._last_turn, self._has_published = Slot(self._index, spec.model.adapter.scale), None, False
        await self._base.unless_ended(self._base.admit(self._slot, spec))

    async def leave(self) -> None:
        """Before its turn ends, so that the next job finds the device free."""
        slot, self._slot = self._slot, None
        try:
            if slot and not self._base.ended.done():
                await self._base.unless_ended(self._base.dismiss(slot))
        except MilesError as error:  # Such as a save in the background that the job never finished.
            log.debug("Slot %d was left with an error: %s", self._index, error)
        await self.end_turn()

    async def generate(self, request: Request) -> Request:
        if not (self._slot and self._has_published):  # A plug-in's task may outlive the job's workers.
            raise RequestRefused("The job has no adapter in the engines now.")
        request.slot, request.done = self._slot, asyncio.Future()
        await self._base.generate(request)
        return request.detached()

    async def forget_cache(self) -> None:
        assert self._slot
        self._slot.forget_cache()

    async def ask_for_turn(self) -> None:
        self._turn = self._base.turns.ask(_PATIENCE * (time.monotonic() - self._last_turn) if self._last_turn else 0)

    async def wait_for_turn(self) -> None:
        async with self._in_order:  # After the calls before it, which ask for the turn.
            assert self._turn
        await self._base.unless_ended(asyncio.shield(self._turn.granted))

    async def end_turn(self) -> None:
        if turn := self._turn:
            self._turn, self._last_turn = None, time.monotonic()
            self._base.turns.end(turn)

    async def on_ranks(self, how: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """`how` is a method of `RankGroup`."""
        assert self._slot
        if self._has_broken_trainer:  # Not TrainerLost, on which the job would start again, and break the next.
            raise WorkerUnreachable("The trainer no longer answers.")
        try:
            return await self._base.unless_ended(getattr(self._base.ranks_of(self._slot), how)(*args, **options))
        except MilesError:
            if self._has_turn and not self._base.ended.done():
                self._has_broken_trainer = not await self._base.survives_error()
            raise

    async def publish(self, version: int) -> int:
        if not (self._slot and self._has_turn):
            raise BracketError("publish was called outside the job's turn.")
        sent = await self._base.unless_ended(self._base.publish(self._slot, version))
        self._has_published = True
        return sent

    @property
    def _has_turn(self) -> bool:
        return bool(self._turn and self._turn.granted.done())

    async def _answer(self, number: int, name: str, args: Sequence[Any]) -> None:
        try:
            if name in _CANCELLABLE:
                result = await getattr(self, name)(*args)
            else:
                async with self._in_order:
                    self._watch_for_silence(False)
                    result = await getattr(self, name)(*args)
            self._connection.send("result", number, result)
        except MilesError as error:
            self._connection.send("error", number, error)
        except Exception:
            self._connection.send("error", number, WorkerError(f"The sweep failed:\n{traceback.format_exc()}"))
        if name != "generate":
            self._watch_for_silence(self._has_turn and not self._in_order.locked())

    def _watch_for_silence(self, is_watched: bool) -> None:
        """A job that freezes in its turn would keep the trainer from all others."""
        if self._silence:
            self._silence.cancel()
        if is_watched:
            self._silence = asyncio.get_running_loop().call_later(self._timeout_s, self._connection.close)
