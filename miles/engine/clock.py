"""Deadlines that stop while no engine is serving, and slow down while a pool holds some back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ServingClock:
    """A clock for deadlines, whose rate follows how far the engines are serving."""

    def __init__(self) -> None:
        self.rate = 0.0
        self._left: dict[asyncio.Timeout, float] = {}

    def run(self, rate: float) -> None:
        """So many of its seconds pass in a real one."""
        if rate == self.rate:
            return
        before, self.rate, now = self.rate, rate, asyncio.get_running_loop().time()
        for timeout, left in self._left.items():
            if timeout.expired():
                continue
            if before:
                self._left[timeout] = left = ((timeout.when() or now) - now) * before
            timeout.reschedule(now + left / rate if rate else None)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(seconds / self.rate if self.rate else None) as timeout:
            self._left[timeout] = seconds
            try:
                yield timeout
            finally:
                del self._left[timeout]
