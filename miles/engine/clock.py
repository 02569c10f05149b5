"""Deadlines that stop while no engine is serving."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ServingClock:
    def __init__(self) -> None:
        self._running = False
        self._left: dict[asyncio.Timeout, float] = {}

    def run(self, running: bool) -> None:
        if running == self._running:
            return
        self._running, now = running, asyncio.get_running_loop().time()
        for timeout, left in self._left.items():
            if timeout.expired():
                continue
            if not running:
                self._left[timeout] = (timeout.when() or now) - now
            timeout.reschedule(now + left if running else None)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(seconds if self._running else None) as timeout:
            self._left[timeout] = seconds
            try:
                yield timeout
            finally:
                del self._left[timeout]
