"""The trainer's ranks, as the driver sees them."""

import abc
import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Concatenate, Generic, TypeVar

from miles.cluster.handle import P, R, W, WorkerHandle, gather
from miles.cluster.relay import Relay, in_shares
from miles.errors import WorkerError, WorkerUnreachable

_NOTICE_DEATH_S = 1.0

A = TypeVar("A")


class TrainerLost(WorkerUnreachable):
    """A rank died or froze. The others cannot go on without it."""


class RankGroup(abc.ABC, Generic[W]):
    """What calls a method on the trainer's ranks: those of one job, or a job's slot in shared ones."""

    lost = False
    stuck = False  # After an error on one rank, the others may never leave a collective.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    async def all(self, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]: ...

    @abc.abstractmethod
    async def each(self, method: Callable[[W, A], R], arguments: Sequence[A]) -> list[R]:
        """With an argument for each rank."""

    @abc.abstractmethod
    async def one(
        self, rank: int, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...


class Ranks(RankGroup[W]):
    """Calls the trainer's workers together. If there are `relays`, they hold the handles as `in_shares` has them."""

    def __init__(self, handles: Sequence[WorkerHandle[W]], relays: Sequence[WorkerHandle[Relay[W]]] = ()) -> None:
        self.handles, self._relays = list(handles), relays

    def __len__(self) -> int:
        return len(self.handles)

    async def all(self, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        self._check_usable()
        if self._relays:
            parts = await self.gather(relay.call(Relay.call_all, method, args, kwargs) for relay in self._relays)
            return [result for part in parts for result in part]
        return await self.gather(handle.call(method, *args, **kwargs) for handle in self.handles)

    async def each(self, method: Callable[..., R], arguments: Sequence[A], **options: Any) -> list[R]:
        """An argument that several ranks get is stored once."""
        self._check_usable()
        distinct = {id(argument): argument for argument in arguments}
        stored = {key: self.handles[0].stored(argument) for key, argument in distinct.items()}
        own = [stored[id(argument)] for argument in arguments]
        if self._relays:
            shares = zip(self._relays, in_shares(own), strict=True)
            parts = await self.gather(relay.call(Relay.call_each, method, share, options) for relay, share in shares)
            return [result for part in parts for result in part]
        pairs = zip(self.handles, own, strict=True)
        return await self.gather(handle.call(method, argument, **options) for handle, argument in pairs)

    async def one(self, rank: int, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        self._check_usable()
        return (await self.gather([self.handles[rank].call(method, *args, **kwargs)]))[0]

    async def gather(self, calls: Iterable[Awaitable[R]]) -> list[R]:
        try:
            return await gather(calls)
        except WorkerUnreachable as error:
            self.lost = True
            raise TrainerLost(str(error)) from None
        except WorkerError as error:
            # A rank's death often reaches us first as a broken collective on another rank.
            if len(self) > 1 and (dead := await self._dead()):
                self.lost = True
                raise TrainerLost(f"{', '.join(dead)} died.") from error
            raise

    async def stop(self) -> None:
        """A rank that is in a relay's call looks idle, and so gets a few seconds to tidy up."""
        await gather([*(relay.kill() for relay in self._relays), *(handle.kill() for handle in self.handles)])

    def _check_usable(self) -> None:
        if self.lost or self.stuck:
            raise (TrainerLost if self.lost else WorkerUnreachable)("The trainer no longer answers.")

    async def _dead(self) -> list[str]:
        await asyncio.sleep(_NOTICE_DEATH_S)
        verdicts = await gather(handle.probe_is_dead() for handle in self.handles)
        return [handle.name for handle, dead in zip(self.handles, verdicts, strict=True) if dead]
