"""The real dispatcher and rollout function, with episodes that only wait."""

import asyncio
import pickle
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles import Group, RolloutContext, RolloutHooks, Sample, Status, generate_rollout_fully_async
from miles.errors import MilesError
from miles.rollout.dispatcher import Dispatcher
from miles.rollout.pacing import Pace
from miles.rollout.saving import save_group
from miles.rollout.summary import staleness


class World:
    """Time is turns of the event loop, so a run is quick, and a deadlock is a wait with nothing in flight."""

    def __init__(self, pace, seed=0, failing=0.0, filtered=0.0, delays=(0, 1, 3, 200), max_dropped=10**6):
        self.pace, self.random, self.version = pace, random.Random(seed), 0
        self.failing, self.filtered, self.delays, self.max_dropped = failing, filtered, delays, max_dropped
        self.ledger, self.stalenesses, self.playing = [], [], 0
        self.restart(None)

    def restart(self, state):
        def keep(group):
            return self.random.random() >= self.filtered

        self.dispatcher = Dispatcher(
            self.pace, lambda n: Group(n, [Sample("", row=n)]), self.play, keep, self.max_dropped
        )
        if state:
            self.dispatcher.restore(pickle.loads(state))

    async def play(self, group):
        [sample] = group.samples
        if sample.status is Status.PENDING:
            sample.append_sampled([1], [0.0], [self.version])
            await self.wait(self.random.choice(self.delays))
            sample.status, sample.reward = Status.COMPLETED, 0.0
            if self.random.random() < self.failing:
                sample.fail("It broke.")

    async def wait(self, turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def step(self, step, hooks=None):
        context = RolloutContext(None, dispatcher=self.dispatcher)
        taking = asyncio.ensure_future(generate_rollout_fully_async(context, step, hooks=hooks or RolloutHooks()))
        idle = 0
        while not taking.done():
            await asyncio.sleep(0)
            idle = 0 if self.dispatcher._running else idle + 1
            assert idle < 10, "deadlock"
            in_hand = len(self.dispatcher._running) + len(self.dispatcher._finished)
            assert in_hand <= (1 + self.pace.lag) * self.pace.groups_per_step + self.pace.over_sampling
        groups = taking.result()
        assert len(groups) == self.pace.groups_per_step
        self.dispatcher.commit(step, groups)
        self.stalenesses += [staleness(group, step) for group in groups]
        self.ledger += [entry | {"step": step} for entry in self.dispatcher.take_entries()]
        await self.wait(self.random.choice((0, 5)))
        self.version = step

    async def train(self, crashes=0.0):
        step, saved = 0, (0, None)
        while step < self.pace.total_steps:
            await self.step(step := step + 1)
            if self.random.random() < crashes:  # The batch is not trained, and the run saves the step before.
                await self.dispatcher.close()
                self.dispatcher.take_back(step := step - 1)
                self.version, saved = step, (step, pickle.dumps(self.dispatcher.state()))
                self.ledger = [entry for entry in self.ledger if entry["step"] <= step]
                self.restart(saved[1])
            elif self.random.random() < 0.5:
                saved = step, pickle.dumps(self.dispatcher.state())
            if self.random.random() < crashes:
                await self.dispatcher.close()
                step = self.version = saved[0]
                self.ledger = [entry for entry in self.ledger if entry["step"] <= step]
                self.restart(saved[1])
        await self.dispatcher.close()


@st.composite
def paces(draw, over_sampling=(0, 0, 3)):
    lag = draw(st.integers(0, 3))
    return Pace(
        draw(st.integers(1, 4)),
        draw(st.integers(1, 10)),
        lag,
        lag + draw(st.integers(0, 2)),
        draw(st.sampled_from(over_sampling)),
    )


@given(paces(), st.integers(0, 10**6), st.sampled_from([0, 0.4]), st.sampled_from([0, 0.5]), st.sampled_from([0, 0.2]))
def test_the_gate_never_deadlocks_and_every_prompt_is_accounted_for(pace, seed, failing, filtered, crashes):
    world = World(pace, seed, failing, filtered)
    asyncio.run(world.train(crashes))
    state = world.dispatcher.state()
    left = [group["number"] for group in state["unfinished"] + state["finished"]]
    settled = [entry["group"] for entry in world.ledger + state["unwritten"]]
    assert sorted(settled + left) == list(range(state["cursor"]))
    # A dropped group that is taken back may pass the second time, and leave its replacement waiting.
    assert len(left) - len(world.dispatcher._waiting) * bool(crashes and (failing or filtered)) <= pace.over_sampling
    assert Counter(entry["outcome"] for entry in world.ledger)["trained"] == pace.total_steps * pace.groups_per_step
    assert max(world.stalenesses) <= pace.max_staleness


@given(paces(over_sampling=[0]), st.integers(0, 10**6), st.sampled_from([0, 0.4]), st.sampled_from([0, 0.2]))
def test_a_slow_prompt_is_waited_for_and_never_goes_stale(pace, seed, filtered, crashes):
    world = World(pace, seed, filtered=filtered)
    asyncio.run(world.train(crashes))
    assert "stale" not in {entry["outcome"] for entry in world.ledger}
    assert pace.lag or set(world.stalenesses) == {0}


def test_quick_groups_overtake_a_slow_one_up_to_the_bound():
    world = World(Pace(2, 8, 1, 3), delays=[0])
    play = world.play

    async def first_is_slow(group):
        group.samples[0].append_sampled([1], [0.0], [world.version])
        await world.wait(5000 * (group.number == 0))
        await play(group)

    world.play = first_is_slow
    world.restart(None)
    asyncio.run(world.train())
    assert next(entry["step"] for entry in world.ledger if entry["group"] == 0) == 4


@pytest.mark.parametrize(("fault", "message"), [({"filtered": 1}, "The filter refused"), ({"failing": 1}, "It broke")])
def test_a_batch_that_cannot_fill_ends_with_the_cause(fault, message):
    with pytest.raises(MilesError, match=f"(?s)20 groups in a row.*{message}"):
        asyncio.run(World(Pace(2, 3, 0, 0), max_dropped=20, **fault).train())


def test_a_producers_error_reaches_the_step_and_the_hooks_get_their_end():
    class Ends(RolloutHooks):
        count = 0

        def end_progress_batch(self):
            self.count += 1

    async def broken(group):
        raise KeyError("in the plug-in")

    world, hooks = World(Pace(2, 3, 1, 1)), Ends()
    world.play = broken
    world.restart(None)
    with pytest.raises(KeyError, match="in the plug-in"):
        asyncio.run(world.step(1, hooks))
    assert hooks.count == 1


def test_a_saved_group_with_no_sampled_token_is_not_stale_after_a_resume():
    group = save_group(Group(20, [Sample("", status=Status.COMPLETED, reward=0.0)]))
    world = World(Pace(1, 100, lag=1, max_staleness=2))
    world.restart(pickle.dumps({"cursor": 21, "step": 21, "unfinished": [], "finished": [group], "unwritten": []}))
    assert world.dispatcher.acceptable(21) == 1
