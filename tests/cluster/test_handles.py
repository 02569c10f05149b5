"""Both backends keep the same contract."""

import asyncio
import functools
import os
import time

import pytest

from miles.cluster.base import local_node
from miles.cluster.connect import hold_devices
from miles.cluster.handle import gather
from miles.cluster.placement import plan_placement
from miles.config.schema import ClusterConfig, PlacementConfig
from miles.errors import BracketError, WorkerError, WorkerUnreachable


def worker_class():
    class Worker:  # Local, so that it travels by value.
        def __init__(self, base):
            self.base = 1 / base

        def add(self, number, *, more=0):
            return self.base + number + more

        def nap(self, seconds):
            time.sleep(seconds)

        def fail(self, error):
            raise error

        def exit(self):
            os._exit(1)

    return Worker


@pytest.mark.parametrize("backend", ["in_process", "ray"])
def test_calls_errors_deadlines_and_death(backend, tmp_path):
    Worker = worker_class()
    placement = plan_placement(PlacementConfig(), 1, 1, [local_node("cpu")])

    async def check():
        async with hold_devices(ClusterConfig(backend=backend), placement, "cpu", tmp_path) as cluster:

            def spawn(base):
                return cluster.spawn(
                    "w", functools.partial(Worker, base), placement.trainer[0], {}, tmp_path / "w.log", 60
                )

            with pytest.raises(WorkerError, match="ZeroDivisionError"):
                await spawn(0).wait_ready()
            handle = spawn(1)
            await handle.wait_ready()
            assert await handle.call(Worker.add, 2, more=4) == 7
            with pytest.raises(WorkerError, match=r"(?s)in fail.*KeyError: 'lost'"):
                await handle.call(Worker.fail, KeyError("lost"))
            with pytest.raises(BracketError):
                await handle.call(Worker.fail, BracketError("outside"))
            handle.deadline_s = 0.1
            with pytest.raises(WorkerUnreachable, match=r"run\.timeout_s"):
                await handle.call(Worker.nap, 2)
            assert not await handle.probe_is_dead()
            handle.deadline_s = 60
            await handle.kill()
            await handle.wait_dead(60)
            with pytest.raises(WorkerUnreachable):
                await handle.call(Worker.add, 1)
            if backend == "ray":
                with pytest.raises(WorkerUnreachable, match=r"w\.log"):
                    await spawn(1).call(Worker.exit)

    asyncio.run(check())


def test_gather_keeps_order_and_a_failure_awaits_its_cancelled_siblings():
    events = []

    async def after(seconds, value):
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            events.append("cleaned up")
            raise
        return 1 / value

    assert asyncio.run(gather([after(0.02, 1), after(0, 2)])) == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        asyncio.run(gather([after(60, 1), after(0, 0)]))
    assert events == ["cleaned up"]
