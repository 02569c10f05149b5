import asyncio
import functools
import math
from types import SimpleNamespace

import pytest

from miles.cluster.handle import gather
from miles.engine.pieces import Unpacker
from miles.engine.queue import shared_prefixes
from miles.engine.request import Attempt, Request, Route, Sampling
from miles.errors import MilesError
from miles.models.vision.places import Placed
from miles.models.vision.sizing import Grid
from tests.support.fake_engine import FakeEngine, fake_pool


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def request(tokens=5, route=None, urgent=False):
    return Request([1], Sampling(tokens), 0, 10_000, route or Route(), urgent)


async def begun(pool, tokens=40):
    own = request(tokens)
    task = asyncio.create_task(pool.router.generate(own))
    while not own.ids:
        await asyncio.sleep(0.001)
    return own, task


def is_whole(own):
    return own.ids == [10 + position % 50 for position in range(1, 1 + own.sampling.max_new_tokens)]


@in_loop
async def test_a_group_stays_on_one_engine_and_groups_spread_by_load():
    engines, routes = [FakeEngine(0), FakeEngine(1)], [Route() for _ in range(4)]
    async with fake_pool(*engines) as pool:
        await gather(pool.router.generate(request(route=route)) for route in routes for _ in range(3))
    assert [[routes.index(each.route) for each in engine.served] for engine in engines] == [
        [0, 0, 0, 2, 2, 2],
        [1, 1, 1, 3, 3, 3],
    ]


@in_loop
async def test_a_sleeping_engines_requests_go_on_elsewhere_with_their_tokens():
    async with fake_pool(FakeEngine(0, shared=True), FakeEngine(1)) as pool:
        preempted = []
        pool.on_preempt = lambda index, url: preempted.append(index)
        own, task = await begun(pool)
        async with pool.asleep(cache=True, weights=True):
            await task
    assert is_whole(own) and own.route.engine == 1 and preempted == [0]


@in_loop
async def test_evaluation_goes_first_when_the_engines_wake():
    async with fake_pool(engine := FakeEngine(0, shared=True)) as pool:
        async with pool.asleep(cache=False, weights=False):
            waiting = asyncio.ensure_future(
                gather(pool.router.generate(request(urgent=urgent)) for urgent in (False, True))
            )
            await asyncio.sleep(0.02)
            assert not engine.served
        await waiting
    assert [each.urgent for each in engine.served] == [True, False]


@in_loop
async def test_a_dead_engines_requests_go_on_and_it_is_replaced():
    async with fake_pool(engine := FakeEngine(0)) as pool:
        own, task = await begun(pool)
        engine.running = False
        await task
    assert is_whole(own) and (engine.starts, pool.restarts) == (2, 1)


@in_loop
async def test_no_engine_starts_on_a_device_that_the_trainer_holds():
    async with fake_pool(engine := FakeEngine(0, shared=True)) as pool:
        async with pool.asleep(cache=False, weights=False):
            engine.running = False
            await asyncio.sleep(1.3)
            assert not engine.alive and engine.starts == 1
        await pool.router.generate(request())
    assert engine.starts == 2


@pytest.mark.parametrize(("timeout_s", "starts"), [(30, 1), (0.1, 2)], ids=["slow", "hung"])
@in_loop
async def test_a_slow_first_reply_is_not_death_but_silence_is(timeout_s, starts):
    async with fake_pool(engine := FakeEngine(0, timeout_s=timeout_s, delay=1.5)) as pool:
        await pool.router.generate(request(1))
    assert engine.starts == starts


@in_loop
async def test_an_ignored_abort_is_a_bounded_wait_that_names_the_request():
    async with fake_pool(engine := FakeEngine(0, shared=True, timeout_s=0.3), max_restarts=0) as pool:
        engine.ignores_aborts = True
        _, task = await begun(pool, 9000)
        [rid] = engine.active
        async with pool.asleep(cache=True, weights=True):
            assert not engine.running
        with pytest.raises(MilesError, match=f"ignored the abort of request {rid}"):
            await task


@in_loop
async def test_an_engine_that_cannot_start_again_ends_the_waiting_requests():
    async with fake_pool(engine := FakeEngine(0)) as pool:
        _, task = await begun(pool)
        engine.running, engine.fails_to_start = False, True
        with pytest.raises(MilesError, match=r"engine\.max_restarts=3\. The log's end"):
            await task
    assert engine.starts == 4


@in_loop
async def test_tokens_from_an_unconfirmed_version_end_the_run():
    async with fake_pool(engine := FakeEngine(0)) as pool:
        _, task = await begun(pool)
        engine.weights = 7
        with pytest.raises(MilesError, match="confirmed at version 0 sampled from 7"):
            await task


def prefixes(*prompts):
    return shared_prefixes([SimpleNamespace(prompt_ids=ids, images=images) for ids, images in prompts])


def test_a_system_prompt_and_then_each_groups_prompt_are_prefilled():
    system = list(range(60))
    first, second = ([*system, 1, 9], ()), ([*system, 2, 9], ())
    assert prefixes(first, first, second) == [[(tuple(system), ())], [((*system, 1), ())]]
    assert prefixes(([1, 2, 9], ()), ([1, 3, 9], ())) == prefixes(([1], ()), ([1], ())) == []


def test_equal_ids_with_other_images_share_only_the_text_before_those():
    ids = [*range(60), 7, 7, 8, 9]
    red, blue = ((ids, (Placed(name, Grid(1, 1, 2), (60,)),)) for name in ("red", "blue"))
    assert prefixes(red, red, blue) == [[(tuple(range(60)), ())], [(tuple(ids[:-1]), red[1])]]


@in_loop
async def test_a_log_probability_that_json_cannot_hold_is_kept_as_nan():
    attempt = Attempt(request(), "rid", 0)
    meta = {"finish_reason": None, "weight_version": "0", "completion_tokens": 1}
    meta["output_token_logprobs"] = [[None, 7, None]]
    attempt.receive(Unpacker().piece({"index": 0, "output_ids": [7], "meta_info": meta}))
    assert attempt.request.ids == [7] and math.isnan(attempt.request.logprobs[0])
