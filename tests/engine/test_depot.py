"""Replies that stay in a depot: what the driver sees of them, who can read them, and what a death does."""

import asyncio
import copy
import dataclasses
import pickle
import socket
from contextlib import asynccontextmanager

import aiohttp
import numpy as np
import pytest

from miles import Group, Status
from miles.config.inputs import RewardConfig
from miles.engine.client import EngineClient, EngineLost
from miles.engine.depot import Sorter
from miles.engine.pieces import Piece
from miles.engine.queue import oldest_in_flight
from miles.engine.request import Attempt, Request, Sampling
from miles.engine.worker import Keys
from miles.errors import MilesError
from miles.rewards import Grader
from miles.rollout.checks import check_groups
from miles.rollout.saving import save_group
from miles.rollout.summary import tally
from miles.sample import stored_reply
from miles.stored import DepotAddress, DepotLost, Ticket, fetch
from miles.trainer import pack
from miles.trainer.micro_batch import fetched
from tests.support.batches import make_sample, make_spec
from tests.support.depots import running_depot, store
from tests.support.models import write_model
from tests.support.tasks import PLUGINS


def two_replies():
    return Group(0, [make_sample([1, 2], [7, 8, 9, n], n / 10, n, version=n) for n in (3, 4)])


def with_depot(test):
    async def run():
        async with running_depot() as depot:
            group = two_replies()
            for sample in group.samples:
                store(depot, sample, f"{sample.index:012x}")
            del sample
            await test(depot, group)

    asyncio.run(run())


def test_the_driver_counts_and_packs_them_unread_and_a_rank_gets_the_same_tokens(tmp_path):
    spec = make_spec(write_model(tmp_path / "model"), algorithm={"name": "dapo"})

    async def test(_, group):
        assert (tally(group), group.oldest_version) == (tally(two_replies()), 3)
        [stored], [plain] = (pack(spec.batcher([each], 4), spec, 1) for each in (group, two_replies()))
        assert all(map(stored_reply, group.samples))
        [[one]], [[other]] = fetched(stored).updates, plain.updates
        np.testing.assert_equal((one.scored, vars(one.trie)), (other.scored, vars(other.trie)))
        assert one.types == other.types and one.widest >= len(one.trie)

    with_depot(test)


def test_a_plug_in_reads_changes_copies_and_pickles_them_as_any_others():
    async def test(depot, group):
        first, second = group.samples
        twin, pickled = copy.deepcopy(first), pickle.dumps(first)
        twin.response_ids.append(5)
        second.loss_mask = [0, 1, 1, 1]
        assert stored_reply(first) and not stored_reply(second)
        assert second == dataclasses.replace(two_replies().samples[1], loss_mask=[0, 1, 1, 1])
        assert first == two_replies().samples[0]
        await depot.stop()
        assert pickle.loads(pickled) == first and depot.address.key.encode() not in pickled

    with_depot(test)


def test_a_reward_fetches_them_itself_and_a_lost_reply_is_not_blamed():
    async def test(depot, group):
        del depot.shelf[f"{4:012x}"]
        expected = two_replies().samples[0]
        for sample in *group.samples, expected:
            sample.reward = None
        async with Grader(RewardConfig(function=f"{PLUGINS}:varied")) as grader:
            await grader.score([*group.samples, expected])
        kept, lost = group.samples
        assert kept.reward == expected.reward > 0 and stored_reply(kept)
        assert lost.status is Status.FAILED and not lost.penalized and save_group(group)["samples"] is None

    with_depot(test)


def test_a_rollout_functions_groups_are_checked_unread():
    async def test(_, group):
        check_groups([group], "rollout.function", 10)
        assert all(map(stored_reply, group.samples))
        with pytest.raises(MilesError, match="an id outside 0 to 1"):
            check_groups([group], "rollout.function", 2)

    with_depot(test)


def test_a_silent_depot_is_waited_for_once_and_not_for_each_reply():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        depot = DepotAddress(*silent.getsockname(), "key", timeout_s=0.05)
        for name in "abc":
            with pytest.raises(DepotLost, match="TimeoutError"):
                fetch([Ticket(depot, name, 1)])
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_depot_frees_only_what_the_driver_has_let_go_of_and_answers_only_to_its_key():
    async def test(depot, group):
        depot.shelf[arriving := f"{9:012x}"] = b"", b""
        del group.samples[0]
        await depot.tidy(arriving)
        assert sorted(depot.shelf) == [f"{4:012x}", arriving]
        async with aiohttp.ClientSession(depot.url) as session:
            assert {(await session.post(route)).status for route in ("/tokens", "/generate", "/controls")} == {401}

    with_depot(test)


def test_a_reply_that_is_cut_short_goes_on_to_the_driver():
    def piece(index, reason=None):
        return Piece(index, bytes(4), bytes(8), ["0"], reason and {"type": reason}, text=(2, "") if reason else None)

    sorter = Sorter("abcde", [2, 2, 3, 2, None], shelf := {})
    assert sorter.passed(map(piece, range(5))) == [piece(4)]
    assert sorter.passed([piece(1, "length")])[0].receipt.length == 2 and list(shelf) == ["b"]
    assert sorter.passed([piece(2, "length")]) == [piece(2), piece(2, "length")]  # The engine's cache was too small.
    assert sorter.passed([aborted := Piece(3, reason={"type": "abort"})]) == [piece(3), aborted]
    assert sorter.rest() == [piece(0)]


@asynccontextmanager
async def in_front_of(stack):
    async with running_depot() as depot:
        stack.engine.client.depot = depot
        try:
            yield depot
        finally:
            stack.engine.client.depot = None


def test_a_real_engine_gives_the_same_reply_through_a_depot(stack):
    async def both():
        plain, request = await stack.generate(16, temperature=0), stack.request(256, temperature=0)
        request.wants_text = request.may_be_stored = True
        async with in_front_of(stack) as depot:
            await stack.job.workers.router.generate(request)
            await depot.tidy(oldest_in_flight(stack.job.workers.router.queues))
            with pytest.raises(MilesError, match="answered /nowhere with 401"):
                await stack.engine.client.control("/nowhere")
            return plain, request, request.stored.read()

    plain, request, (ids, logprobs) = stack.run(both())
    assert not request.ids and len(ids) == 256 and list(ids[:16]) == plain.ids
    assert list(logprobs[:16]) == pytest.approx(plain.logprobs, abs=1e-5)


def test_an_engines_death_is_told_from_its_depots():
    async def test(depot, _):
        attempt = Attempt(Request([1], Sampling(300), 0, 999, may_be_stored=True), "r", 0)
        async with running_depot() as gone:
            client = EngineClient("engine", gone.url, Keys("a", "b"), 60, depot)
        for error in EngineLost, DepotLost:
            with pytest.raises(error):
                await client.control("/pause_generation")
            with pytest.raises(error):
                await anext(client.stream([attempt], urgent=False))
            await depot.handle.kill()
        await client.close()

    with_depot(test)
