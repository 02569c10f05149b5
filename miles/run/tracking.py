"""Follows a job for those who watch it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from miles.engine.pool import EnginePool
from miles.run.directory import RunDirectory
from miles.run.journal import Journal
from miles.run.plan import Plan
from miles.tracking.stopwatch import Stopwatch


@asynccontextmanager
async def tracked(
    plan: Plan, directory: RunDirectory, journal: Journal, stopwatch: Stopwatch, pool: EnginePool
) -> AsyncIterator[None]:
    yield
