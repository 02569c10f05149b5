"""Episodes, plug-ins and hooks, with the real grader and a scripted engine."""

import asyncio
import logging
from dataclasses import replace

import pytest

from miles import RolloutHooks, Status
from miles.config.schema import EvalConfig
from miles.errors import MilesError
from miles.rollout.evaluation import eval_settings
from miles.rollout.plugins import RolloutPlugins, varied_rewards
from tests.support.scripted import AB, END, A, B, first_batch, rollout


def test_the_sampled_ids_are_kept_though_their_text_encodes_otherwise():
    async def two_turns(sample, context):
        assert context.tokenizer.encode(await context.generate(sample)) == [AB]
        sample.append_context([AB])
        await context.generate(sample)
        return sample

    sample = first_batch(two_turns, script=(A, B, END, 0, B, END)).groups[0].samples[0]
    assert (sample.response_ids, sample.loss_mask) == ([A, B, END, AB, B, END], [1, 1, 1, 0, 1, 1])
    assert (sample.response, sample.status, sample.weight_versions) == ("ababb", Status.COMPLETED, [0, 0, 0, -1, 0, 0])


def test_a_seed_depends_on_the_row_the_index_and_the_call_alone():
    async def twice(sample, context):
        return [
            await context.generate(
                piece := replace(sample, response_ids=[], logprobs=[], loss_mask=[], weight_versions=[])
            )
            and piece
            for _ in range(2)
        ]

    async def seeds(**settings):
        async with rollout(twice, **settings) as source:
            batch = await source.next_batch(1)
        assert [sample.index for sample in batch.groups[0].samples] == [0, 0, 1, 1, 2, 2, 3, 3]
        assert batch.groups[0].samples[1].reward == 1
        return {request.seed for request in source.engine.served}

    few, more = asyncio.run(seeds()), asyncio.run(seeds(prompts_per_step=3))
    assert len(few) == 2 * 4 * 2 and few < more


def test_a_stop_string_that_the_engine_missed_ends_the_turn():
    async def until_ba(sample, context):
        await context.generate(sample, stop="ba")
        return sample

    assert first_batch(until_ba, script=(A, B, A, A, END)).groups[0].samples[0].response_ids == [A, B, A]


def test_endless_output_ends_at_the_context():
    async def endless(sample, context):
        while await context.generate(sample):
            pass
        return sample

    sample = first_batch(endless, script=[A] * 30).groups[0].samples[0]
    assert sample.status is Status.TRUNCATED and 16 <= len(sample.response_ids) <= 21 and sample.reward == 1


def test_stuck_episodes_give_their_slots_back_and_are_counted():
    async def every_fourth_hangs(sample, context):
        await context.generate(sample)
        await asyncio.sleep(3600 * (sample.index == 3))
        return sample

    batch = first_batch(every_fourth_hangs, timeout_s=0.5)
    assert batch.metrics["rollout/failed"] == 2 and batch.metrics["reward/mean"] == pytest.approx(1 / 6)
    assert "rollout.timeout_s" in batch.groups[0].samples[3].error and batch.groups[0].samples[3].reward is None


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError, SystemExit])
def test_an_episode_that_raises_is_left_out_and_counted(error):
    async def flaky(sample, context):
        await context.generate(sample)
        if (sample.row, sample.index) == (0, 1):
            raise error("the tool is away")
        return sample

    batch = first_batch(flaky)
    assert batch.metrics["rollout/failed"] == 1 and [len(group.usable) for group in batch.groups] == [3, 4]
    assert f"{error.__name__}: the tool is away" in batch.groups[0].samples[1].error


def test_an_episode_that_always_raises_stops_the_run_with_its_traceback():
    async def broken(sample, context):
        return sample.metadata["no such field"]

    with pytest.raises(MilesError, match=r"(?s)in broken.*KeyError: 'no such field'"):
        first_batch(broken)


def test_a_sample_that_does_not_line_up_is_refused():
    async def careless(sample, context):
        sample.response_ids += [A]
        return sample

    with pytest.raises(MilesError, match="append_context"):
        first_batch(careless)


def test_the_filter_refills_the_batch():
    batch = first_batch(plugins=RolloutPlugins(keep=varied_rewards))
    assert [group.number for group in batch.groups] == [0, 2] and batch.metrics["rollout/filtered_groups"] == 1


def test_no_variance_gets_a_warning_with_a_reply(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("miles"), "propagate", True)

    async def only_row_1(context, step, *, hooks):
        context.discard(context.next_group())
        return [context.next_group()]

    batch = first_batch(plugins=RolloutPlugins(only_row_1), function="mine")
    assert [entry["outcome"] for entry in batch.ledger_entries] == ["filtered", "trained"]
    assert "No group's rewards have any variance" in caplog.text and "'ab' got 0.0" in caplog.text


def test_a_rollout_function_cannot_train_a_group_twice():
    async def repeats(context, step, *, hooks):
        return [context.next_group()] * 2

    with pytest.raises(MilesError, match="trained or discarded before"):
        first_batch(plugins=RolloutPlugins(repeats), function="mine")


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
def test_a_begin_gets_its_end_even_from_a_function_that_forgets(error):
    calls = []

    class Hooks(RolloutHooks):
        def end_progress_batch(self):
            calls.append("end")

    async def forgets(context, step, *, hooks):
        hooks.begin_progress_batch(0, 2, 0)
        raise error

    with pytest.raises(error):
        first_batch(hooks=[Hooks(), Hooks()], plugins=RolloutPlugins(forgets), function="mine")
    assert calls == ["end", "end"]


def test_a_checkpoint_keeps_sampled_tokens_but_no_half_episode():
    async def forever(sample, context):
        await context.generate(sample)
        await asyncio.sleep(3600)

    async def unfinished(generate):
        async with rollout(generate, script=[A] * 6, mode="async") as source:
            source.engine.delay = 0.02
            source.dispatcher.open_gate(0)
            while not (source.engine.served and len(source.engine.served[0].ids) >= 2):
                await asyncio.sleep(0.001)
            state = source.dispatcher.state()
        async with rollout(script=[B] * 6, mode="async") as resumed:
            resumed.dispatcher.restore(state)
            return (await resumed.next_batch(1)).groups[0].samples[0]

    sample = asyncio.run(unfinished(None))
    assert sample.response_ids[:2] == [A, A] and sample.response_ids[-1] == B and sample.loss_mask == [1] * 6
    assert asyncio.run(unfinished(forever)).response_ids == [B] * 6


def test_each_evaluation_set_has_its_own_sampling():
    paths = {"greedy": "a.jsonl", "wide": {"path": "b.jsonl", "temperature": 1, "samples_per_prompt": 8}}
    sets = eval_settings(EvalConfig(path=paths, holdout=0.1, top_p=0.9), 32)
    found = {name: (s.path, s.temperature, s.samples_per_prompt, s.top_p, s.max_new_tokens) for name, s in sets.items()}
    assert found == {
        "greedy": ("a.jsonl", None, 1, 0.9, 32),
        "wide": ("b.jsonl", 1, 8, 0.9, 32),
        "eval": (None, None, 1, 0.9, 32),
    }


def test_a_rollout_functions_own_context_tokens_are_not_trained():
    async def prefixed(context, step, *, hooks):
        group = context.next_group()
        group.samples[0].append_context([AB])
        await context.run_group(group)
        return [group]

    assert first_batch(plugins=RolloutPlugins(prefixed), function="mine").groups[0].samples[0].loss_mask == [0, 1, 1]


def test_a_rollout_function_that_hangs_meets_a_deadline():
    async def hangs(context, step, *, hooks):
        await asyncio.sleep(3600)

    with pytest.raises(MilesError, match=r"rollout\.batch_timeout_s"):
        first_batch(plugins=RolloutPlugins(hangs), function="mine", batch_timeout_s=0.1)
