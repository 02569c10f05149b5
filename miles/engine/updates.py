"""Keeps a weight update apart from the engines' comings and goings, which may overlap each other."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class UpdateLock:
    """A lock that one weight update holds alone, or any number of sleeping and waking engines together."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._moving = 0
        self._still = asyncio.Event()
        self._still.set()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        async with self._turn:
            await self._still.wait()
            yield

    @asynccontextmanager
    async def held_off(self) -> AsyncIterator[None]:
        async with self._turn:
            self._moving += 1
            self._still.clear()
        try:
            yield
        finally:
            self._moving -= 1
            if not self._moving:
                self._still.set()
