"""Which groups go to the trainer early, with the real dispatcher and episodes that only count tokens."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles import Group, RolloutContext, RolloutHooks, Sample, generate_rollout_fully_async
from miles.job.arrival import Arrival
from miles.rollout.batches import Batch
from miles.rollout.dispatcher import Dispatcher
from miles.rollout.early import EarlyParts, EarlyStart
from miles.rollout.pacing import Pace
from miles.tracking.stopwatch import Stopwatch

SIZE = 6


async def steps(rule, lengths, timing=None, dropped=(), spares=0, staleness=8, is_idle=lambda: True, queued=()):
    """For each of three steps: its batch, its parts, and how many of those came before the batch was whole.

    A token takes a turn of the event loop. With a `timing`, engines, rewards and the trainer take random turns more.
    """
    clock, version = random.Random(timing), 0

    async def wait(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def jitter(*choices):
        await wait(0 if timing is None else clock.choice(choices))

    async def play(group):
        await wait(150 * (group.number in queued))
        for _ in range(lengths[group.number % len(lengths)]):
            await wait(1)
            await jitter(0, 0, 9)
            group.samples[0].append_sampled([1], [0.0], [version])
        await jitter(0, 50)

    async def batch_of(step):
        groups = await generate_rollout_fully_async(RolloutContext(None, dispatcher=source), step, hooks=RolloutHooks())
        source.commit(step, groups)
        return groups

    pace = Pace(SIZE, 100, 0, staleness, spares)
    source = Dispatcher(pace, lambda n: Group(n, [Sample("")]), play, lambda group: group.number not in dropped, 99)
    found = []
    for step in (1, 2, 3):
        version, parts, early = step - 1, [], 0
        cutter, whole = EarlyParts(rule, source, step, is_idle), asyncio.ensure_future(batch_of(step))
        while (part := cutter.take(whole.result() if whole.done() else None)) or not whole.done():
            parts += [[group.number for group in part]] if part else []
            early += bool(part) and not whole.done()
            await wait(1)
            await jitter(0, 0, 30)
        found.append(([group.number for group in whole.result()], parts, early))
    await source.close()
    return found


def run(*args, **kwargs):
    return asyncio.run(steps(*args, **kwargs))


LENGTHS, SEEDS = st.lists(st.integers(1, 12), min_size=1, max_size=9), st.integers(0, 10**6)
DROPPED = st.sets(st.integers(0, 20), max_size=6)


@given(LENGTHS, SEEDS, DROPPED, st.integers(1, 3), st.integers(1, 20))
def test_repeatable_parts_do_not_depend_on_timing(lengths, timing, dropped, groups, tokens):
    rule = EarlyStart(True, groups, tokens, 0)
    one, other = (run(rule, lengths, each, dropped) for each in (None, timing))
    assert [step[:2] for step in one] == [step[:2] for step in other]


@given(LENGTHS, SEEDS, DROPPED, st.booleans(), st.integers(0, 4), st.integers(0, 2))
def test_a_part_holds_only_groups_of_its_batch_and_leaves_some(lengths, timing, dropped, repeats, spares, staleness):
    for batch, parts, _ in run(EarlyStart(repeats, 1, 1, 0), lengths, timing, dropped, spares, staleness):
        taken = [number for part in parts for number in part]
        assert len(set(taken)) == len(taken) and set(taken) < set(batch)


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_all_but_the_tail_goes_early_even_if_that_is_the_first_group(is_repeatable):
    [(_, parts, early), *_] = run(EarlyStart(is_repeatable, 1, 1, 0), [90, 40, 10, 30, 20, 50])
    assert (parts, early) == ([[2], [4], [3], [1], [5]], 5)


def test_the_first_parts_are_small_so_that_the_trainer_starts_soon():
    [(_, parts, _), *_] = run(EarlyStart(True, 1, 40, 0), [10, 11, 12, 13, 14, 90])
    assert parts == [[0], [1], [2, 3]]


def test_engines_in_the_trainers_way_keep_their_requests_until_the_others_have_room_or_for_good():
    lengths = [10, 20, 30, 40, 50, 90]
    [(_, eager, _), *_] = run(EarlyStart(False, 1, 1, 3), lengths)
    [(_, repeatable, early), *_] = run(EarlyStart(True, 2, 1, 3), lengths, is_idle=lambda: False)
    assert (eager, repeatable, early) == ([[0, 1, 2], [3], [4]], [[0, 1], [2, 3]], 0)


def test_a_spare_that_had_no_token_before_the_update_keeps_its_place():
    _, (batch, parts, _), _ = run(EarlyStart(False, 1, 1, 0), [9, 8, 7, 6, 5, 4, 3], spares=1, staleness=0, queued=[6])
    assert batch == [6, 7, 8, 9, 10, 11] and {number for part in parts for number in part} == {7, 8, 9, 10, 11}


def test_a_plug_ins_exit_reaches_the_loop_and_does_not_end_the_event_loop():
    async def leaving() -> Batch:
        raise SystemExit(3)

    async def waiting():
        with pytest.raises(SystemExit, match="3"):
            await Arrival(leaving(), None, SIZE, Stopwatch(), print).wait()
        return "still running"

    assert asyncio.run(waiting()) == "still running"
