"""Both backends keep the same contract."""

import asyncio
import functools
import os
import time
from pathlib import Path

import numpy as np
import pytest

from miles.cluster.base import local_node
from miles.cluster.connect import hold_devices
from miles.cluster.handle import gather
from miles.cluster.placement import plan_placement
from miles.cluster.relay import Relay
from miles.config.schema import ClusterConfig, PlacementConfig
from miles.devices.host import worker_environment
from miles.errors import BracketError, WorkerError, WorkerUnreachable
from miles.trainer.group import Ranks, TrainerLost


async def until_dead(handle):
    async with asyncio.timeout(60):
        while not await handle.probe_is_dead():
            await asyncio.sleep(0.1)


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

        def inspect(self, array):
            """Its sum, and the file that its memory is mapped from."""
            for line in Path("/proc/self/maps").read_text().splitlines():
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                if start <= array.ctypes.data < end:
                    return int(array.sum()), line

        def share_of_the_cores(self):
            import torch

            return torch.get_num_threads(), os.nice(0), os.environ["PYTORCH_CUDA_ALLOC_CONF"]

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
            await until_dead(handle)
            with pytest.raises(WorkerUnreachable):
                await handle.call(Worker.add, 1)
            if backend == "ray":
                with pytest.raises(WorkerUnreachable, match=r"w\.log"):
                    await spawn(1).call(Worker.exit)

    asyncio.run(check())


@pytest.mark.parametrize("backend", ["in_process", "ray"])
def test_a_worker_has_its_planned_threads_the_drivers_priority_and_no_expandable_segments(
    backend, tmp_path, monkeypatch
):
    """On Intel's processors, a trainer with other threads gives other bits."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    placement, env = plan_placement(PlacementConfig(), 1, 1, [local_node("cpu")]), worker_environment("cpu", [], 1)

    async def ask():
        async with hold_devices(ClusterConfig(backend=backend), placement, "cpu", tmp_path) as cluster:
            create = functools.partial(Worker := worker_class(), 1)
            handle = cluster.spawn("w", create, placement.trainer[0], env, tmp_path / "w.log", 60)
            return await handle.call(Worker.share_of_the_cores)

    assert asyncio.run(ask()) == (1, os.nice(0), "")


def test_relays_keep_order_and_errors_and_arrays_come_through_the_object_store(tmp_path, monkeypatch):
    monkeypatch.setattr("miles.cluster.relay.FAN_OUT", 2)
    Worker = worker_class()
    placement = plan_placement(PlacementConfig(), 1, 1, [local_node("cpu")])

    async def check():
        async with hold_devices(ClusterConfig(), placement, "cpu", tmp_path) as cluster:

            def spawn(*create):
                return cluster.spawn("w", functools.partial(*create), placement.trainer[0], {}, tmp_path / "w.log", 60)

            handles = [spawn(Worker, base) for base in (1, 2, 4)]
            ranks = Ranks(handles, [spawn(Relay, handles[:2]), spawn(Relay, handles[2:])])
            assert await ranks.all(Worker.add, 1, more=1) == [3, 2.5, 2.25]
            with pytest.raises(BracketError):
                await ranks.all(Worker.fail, BracketError("outside"))

            shared, own = np.ones(1 << 16, np.int32), np.zeros(1 << 16, np.int32)
            totals, files = zip(*await ranks.each(Worker.inspect, [shared, own, shared]), strict=True)
            assert totals == (1 << 16, 0, 1 << 16) and all("plasma" in file for file in files)

            await handles[1].kill()
            await until_dead(handles[1])
            with pytest.raises(TrainerLost):
                await ranks.all(Worker.add, 1)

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
