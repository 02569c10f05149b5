"""Whose turn it is on a shared trainer, and when the engines make way for it."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Turn:
    """One job's time with the trainer. Until `deadline`, it lets other jobs' requests finish first."""

    deadline: float
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    """The queue for the trainer, in the order of asking.

    Jobs that wait are served in one `bracket`, so they go back to the engines together, and their requests are batched.
    `is_generating` is whether a bracket would interrupt a request. Call `changed` when that may have changed.
    """

    def __init__(
        self, bracket: Callable[[], AbstractAsyncContextManager[None]], is_generating: Callable[[], bool]
    ) -> None:
        self._bracket, self._is_generating = bracket, is_generating
        self._waiting: list[Turn] = []
        self._changed = asyncio.Event()

    def ask(self, patience_s: float) -> Turn:
        self._waiting.append(turn := Turn(asyncio.get_running_loop().time() + patience_s))
        self.changed()
        return turn

    def end(self, turn: Turn) -> None:
        """Granted or not."""
        if turn in self._waiting:
            self._waiting.remove(turn)
        turn.granted.cancel()
        turn.ended.set()

    def changed(self) -> None:
        self._changed.set()

    async def serve(self) -> None:
        while True:
            await self._until_due()
            async with self._bracket():
                while self._waiting:
                    if not (turn := self._waiting.pop(0)).granted.done():
                        turn.granted.set_result(None)
                    await turn.ended.wait()

    async def _until_due(self) -> None:
        while True:
            self._changed.clear()
            deadline = min((turn.deadline for turn in self._waiting), default=None)
            if deadline is not None and (deadline <= asyncio.get_running_loop().time() or not self._is_generating()):
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
