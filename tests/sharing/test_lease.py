"""Real leases and a real scheduler, over sockets, with engines that have faults on demand."""

import asyncio
import functools
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from miles.cluster.handle import gather
from miles.cluster.link import Link, PoolLost
from miles.cluster.placement import Node
from miles.config.pool import PoolConfig
from miles.devices.host import Host
from miles.engine.pool import EnginePool
from miles.engine.request import Request, Sampling
from miles.errors import ConfigError, MilesError
from miles.sharing.joining import _following
from miles.sharing.lease import PoolLease
from miles.sharing.scheduler import Scheduler
from miles.sharing.status import describe_status
from miles.tracking.stopwatch import Stopwatch
from tests.support.fake_engine import FakeEngine


class Engine(FakeEngine):
    """Fails the test if it takes a device whose memory another worker has not freed."""

    def __init__(self, index, job):
        super().__init__(index, shared=True)
        self.job, self.faults, self.wakes = job, {}, 0

    async def start(self):
        self.job.world.fill(self.index, self)
        await super().start()

    async def stop(self, for_good=False):
        self.job.world.empty(self)
        await super().stop()

    async def release(self, weights, to_lend):
        await self.faults.pop("release", self.nothing)()
        self.version = None
        self.job.world.empty(self)

    async def resume(self):
        self.job.world.fill(self.index, self)
        self.wakes += 1
        await self.faults.pop("resume", self.nothing)()


class Job:
    def __init__(self, world, name, link):
        self.world, self.name, self.link, self.version, self.stopwatch = world, name, link, 0, Stopwatch()
        self.engines = [Engine(index, self) for index in range(world.devices)]
        self.pool = EnginePool(self.engines, 3)
        self.lease = PoolLease(link, self.pool, self.reload, self.stopwatch, timeout_s=0.3)

    async def reload(self, engine):
        engine.version = engine.weights = self.version

    async def restore(self, engine):
        await self.reload(engine)
        engine.alive = True

    @asynccontextmanager
    async def training(self):
        async with self.lease.training():
            for device in range(self.world.devices):
                self.world.fill(device, self)
            yield
            self.version += 1
            self.world.empty(self)

    async def train(self):
        async with self.training():
            pass

    async def generate(self, tokens=3):
        await self.pool.router.generate(request := Request([1], Sampling(tokens), 0, 1 << 30))
        return request

    async def begin(self, tokens):
        request = Request([1], Sampling(tokens), 0, 1 << 30)
        task = asyncio.create_task(self.pool.router.generate(request))
        await until(lambda: request.ids)
        return request, task


class World:
    def __init__(self, stack, devices=1, **settings):
        self.stack, self.devices, self.config = stack, devices, PoolConfig(name="test", **settings)
        self.memory, self.clashes, self.ending = {}, [], asyncio.Event()
        node = Node("local", "", Host("here", 1, 1, 1), None, devices)
        self.scheduler = Scheduler(
            self.config, [node], lambda devices: {}, self._end_workers, lambda _: [self.is_alive]
        )
        self.ending.set()
        self.can_end = self.is_alive = True
        self.spawn(self.scheduler.run())

    def spawn(self, work):
        task = asyncio.create_task(work)
        self.stack.callback(task.cancel)
        return task

    def fill(self, device, worker):
        if self.memory.setdefault(device, worker) is not worker:
            self.clashes.append((device, worker))

    def empty(self, *workers):
        self.memory = {device: each for device, each in self.memory.items() if each not in workers}

    async def _end_workers(self, node, workers):
        await self.ending.wait()
        if not self.can_end:
            raise MilesError("They were killed, and have not ended.")
        [[name]] = workers
        self.empty(*(each for each in self.memory.values() if getattr(each, "job", each).name == name))

    async def connect(self, name, devices=None):
        ours, theirs = [Link(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]

        async def serve():
            try:
                while message := await theirs.receive():
                    self.scheduler.hear(theirs, message)
            except MilesError as error:
                theirs.send_error(error)
            await self.scheduler.part(theirs)

        self.spawn(serve())
        for link in (ours, theirs):
            self.stack.callback(link.close)
        own = [[0, index] for index in range(devices or self.devices)]
        facts = {"pid": 1, "folder": f"/runs/{name}", "steps": 9}
        ours.send("join", name=name, facts=facts, trainer=own, engines=[[each] for each in own])
        ours.send("worker", name="all", node="local", processes=[name])
        return ours

    async def join(self, name):
        """A job whose engines have started. Its `life` ends with the error that ends it."""
        job, ready = Job(self, name, await self.connect(name)), asyncio.Event()

        async def live():
            async with _following(job.link, self.config) as assigned:
                await assigned
                async with job.lease.kept():
                    try:
                        await job.pool.start(job.restore)
                        await job.train()
                        ready.set()
                        await asyncio.Future()
                    finally:
                        for keeper in job.pool._keepers:
                            keeper.cancel()

        job.life = self.spawn(live())
        await ready.wait()
        return job


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def in_world(**settings):
    def decorate(test):
        async def main(parameters):
            async with AsyncExitStack() as stack:
                await asyncio.wait_for(test(world := World(stack, **settings), **parameters), 60)
                assert not world.clashes

        @functools.wraps(test)
        def run(world, **parameters):
            asyncio.run(main(parameters))

        return run

    return decorate


@pytest.fixture
def world():
    """Stands for the one that `in_world` makes inside the event loop."""


def is_whole(request):
    return request.ids == [10 + position % 50 for position in range(1, 1 + request.sampling.max_new_tokens)]


@in_world()
async def test_a_preempted_reply_keeps_its_tokens_and_goes_on_with_the_latest_weights(world):
    a, b = await world.join("a"), await world.join("b")
    request, task = await a.begin(200)
    async with b.training():
        kept = len(request.ids)
        a.version = 7
    await task
    assert 0 < kept < 200 and is_whole(request) and request.versions == [1] * kept + [7] * (200 - kept)


@in_world(devices=3)
async def test_only_the_engines_that_are_needed_are_woken(world):
    a = await world.join("a")
    await a.generate()
    assert sorted(engine.version or 0 for engine in a.engines) == [0, 0, 1]


@in_world(devices=2)
async def test_an_engine_that_wakes_later_takes_over_half_of_the_groups(world):
    a, b = await world.join("a"), await world.join("b")
    _, occupying = await b.begin(1 << 20)
    requests = [Request([1], Sampling(1 << 20), 0, 1 << 30) for _ in range(6)]
    world.spawn(gather(map(a.pool.router.generate, requests)))
    await until(lambda: all(request.ids for request in requests))
    assert len({request.route.engine for request in requests}) == 1
    occupying.cancel()
    await until(lambda: [len(queue.attempts) for queue in a.pool.router.queues] == [3, 3])
    assert all(each.ids == [10 + n % 50 for n in range(1, 1 + len(each.ids))] for each in requests)


@in_world()
async def test_a_deadline_runs_while_the_engine_is_lent_for_want_of_requests_and_stops_while_one_waits(world):
    a, b = await world.join("a"), await world.join("b")
    await a.generate()

    async def call():
        with a.lease.generating():
            async with a.pool.router.clock.timeout(0.3):
                await a.generate(1)

    async with b.training():
        with pytest.raises(TimeoutError):
            async with a.pool.router.clock.timeout(0.05):
                await asyncio.Future()  # A tool that hangs.
        waiting = asyncio.create_task(call())
        await asyncio.sleep(0.6)
        assert not waiting.done()
    await waiting
    assert a.stopwatch.lap()["time/wait"] > 0.3


@in_world(devices=4)
async def test_a_deadline_runs_slower_while_the_job_has_part_of_the_engines_that_it_could_use(world):
    a, b = await world.join("a"), await world.join("b")
    for _ in range(3):
        await b.begin(1 << 20)
    await until(lambda: sum(bool(queue.attempts) for queue in b.pool.router.queues) == 3)
    world.spawn(gather(a.generate(1 << 20) for _ in range(4)))
    await until(lambda: a.pool.router.clock.rate == 0.25)
    async with a.pool.router.clock.timeout(100) as deadline:
        assert deadline.when() - asyncio.get_running_loop().time() > 399
        b.link.close()
        await until(lambda: deadline.when() - asyncio.get_running_loop().time() <= 100)


async def hang():
    await asyncio.Future()


async def refuse():
    raise MilesError("engine-0 answered with 500.")


@pytest.mark.parametrize("fault", [hang, refuse])
@in_world()
async def test_an_engine_that_fails_to_sleep_is_stopped_before_its_device_is_lent(world, fault):
    a, b = await world.join("a"), await world.join("b")
    request, task = await a.begin(200)
    a.engines[0].faults["release"] = fault
    async with b.training():
        await asyncio.sleep(0.05)
        assert not a.engines[0].running
    await task
    assert is_whole(request) and a.engines[0].starts == 2


@pytest.mark.parametrize("fault", [hang, refuse])
@in_world()
async def test_an_engine_that_fails_to_wake_gives_its_device_back_and_is_replaced(world, fault):
    a, b = await world.join("a"), await world.join("b")
    a.engines[0].faults["resume"] = fault
    waiting = asyncio.create_task(a.generate())
    await until(lambda: a.engines[0].wakes)
    await b.train()
    assert is_whole(await waiting) and a.engines[0].starts == 2


@in_world()
async def test_an_engine_that_dies_while_it_is_lent_starts_again_only_when_the_device_is_free(world):
    a, b = await world.join("a"), await world.join("b")
    async with b.training():
        a.engines[0].running = False
        await until(lambda: not a.engines[0].alive)
        await asyncio.sleep(0.05)
        assert a.engines[0].starts == 1
    assert is_whole(await a.generate())


@in_world()
async def test_a_dead_jobs_device_comes_back_only_once_its_workers_are_gone(world):
    a, b = await world.join("a"), await world.join("b")
    async with a.training():
        world.ending.clear()
        a.link.close()
        waiting = asyncio.create_task(b.generate())
        await asyncio.sleep(0.2)
        assert not waiting.done() and "ending" in describe_status(world.scheduler.status())
        world.ending.set()
        await waiting
    assert [job["name"] for job in world.scheduler.status()["jobs"]] == ["b"]


@in_world()
async def test_a_job_whose_device_cannot_be_freed_is_told_and_does_not_wait_for_ever(world):
    a, b = await world.join("a"), await world.join("b")
    await a.generate()
    world.can_end = False
    a.link.close()
    with pytest.raises(PoolLost, match="a has ended, and its devices cannot be freed"):
        await b.life
    with pytest.raises(PoolLost, match="cannot be freed"):
        await (await world.connect("c")).receive()


@in_world()
async def test_no_job_is_put_on_a_dead_node(world):
    world.is_alive = False
    with pytest.raises(PoolLost, match="on a dead node"):
        await (await world.connect("a")).receive()


@in_world(timeout_s=1.0)
async def test_a_frozen_job_is_put_out_and_its_neighbour_goes_on(world):
    a, b = await world.join("a"), await world.join("b")
    await a.generate()
    a.link.send = lambda kind, **fields: None
    await b.train()
    with pytest.raises(PoolLost, match=r"silent for pool\.timeout_s=1"):
        await a.life
    assert not b.life.done()


@in_world(jobs_per_device=1)
async def test_a_job_waits_for_a_place_and_one_that_can_never_fit_is_refused(world):
    a, joining = await world.join("a"), asyncio.create_task(world.join("b"))
    await until(lambda: [job["phase"] for job in world.scheduler.status()["jobs"]][1:] == ["queued"])
    with pytest.raises(ConfigError, match="takes 2 devices, and pool test has 1"):
        await (await world.connect("c", devices=2)).receive()
    a.link.close()
    await (await joining).generate()


@in_world(devices=2)
async def test_status_shows_jobs_phases_progress_and_holders(world):
    a, b = await world.join("a"), await world.join("b")
    a.lease.begin_progress_batch(3, 8, 2)
    a.lease.bump_completed(target_weight_version=3)
    with a.lease.generating():
        async with b.training():
            world.spawn(a.generate())
            await asyncio.sleep(0.1)
            await until(lambda: world.scheduler.status()["jobs"][0]["phase"] == "waiting for an engine")
            assert describe_status(world.scheduler.status()).splitlines()[2:] == [
                "JOB  PID  STEP  GROUPS  PHASE                  FOLDER",
                "a    1    4/9   3/8     waiting for an engine  /runs/a",
                "b    1    -     -       training               /runs/b",
                "",
                "DEVICE  NODE  HELD BY  FOR",
                "0-1     here  b        trainer",
            ]
