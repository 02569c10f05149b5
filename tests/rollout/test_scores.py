"""No score is flattered by what was left out of it, or earned by what the model did not write."""

import asyncio
import collections
from dataclasses import replace

import pytest

from miles import Group, Sample
from miles.config.schema import EvalConfig
from miles.errors import MilesError
from miles.job.evaluation import describe_evaluation
from miles.rollout.evaluation import EvalSet, evaluate
from miles.rollout.plugins import RolloutPlugins, varied_rewards
from miles.rollout.progress import Progress
from miles.rollout.summary import pass_at
from tests.support.scripted import AB, END, THINK, THOUGHT, A, B, Prompts, first_batch, rollout


async def five_of_eight(sample):
    return {"reward": int("1" if sample.index < 5 else "junk"), "right": 1}


async def one_of_eight(sample):
    return int("1" if sample.index < 1 else "junk")


async def by_piece(sample):
    return int(sample.metadata["piece"])


async def less_a_penalty(sample):
    return {"reward": 0.98, "right": sample.index < 2}


async def all_wrong(sample):
    return 0


def evaluation(settings, *args, **kwargs):
    async def score():
        async with rollout(*args, **kwargs) as source:
            before, sampler = source.dispatcher.state(), source.sampler
            sampler = replace(sampler, sampling=replace(sampler.sampling, temperature=0.7))
            _, metrics = await evaluate(EvalSet("set", Prompts(), EvalConfig(**settings)), sampler, 0, 0.5)
            assert source.dispatcher.state() == before
        temperatures = {request.sampling.temperature for request in source.engine.served}
        own = {key.removeprefix("eval/set/"): value for key, value in metrics.items()}
        return own | {"temperatures": temperatures, "line": describe_evaluation("set", metrics)}

    return asyncio.run(score())


async def uses_a_tool(sample, context):
    await context.generate(sample)
    sample.append_context([AB])
    await context.generate(sample)
    return sample


async def ends_with_the_tool(sample, context):
    await context.generate(sample)
    sample.append_context([AB])
    sample.response = context.tokenizer.decode(sample.response_ids, skip_special_tokens=True)
    return sample


async def is_told_how_to_think(sample, context):
    await context.generate(sample)
    sample.append_context([THINK, A])
    await context.generate(sample)
    return sample


async def never_speaks(sample, context):
    sample.append_context([AB])
    sample.response = "ab"
    return sample


async def extracts(sample, context):
    await uses_a_tool(sample, context)
    sample.response = "chosen"
    return sample


@pytest.mark.parametrize(
    ("episode", "prompt", "script", "right", "wrong"),
    [
        (uses_a_tool, [B], [A, END, 0, B, END], "b", "aabb"),
        (uses_a_tool, [B], [END, 0, END], None, "ab"),
        (ends_with_the_tool, [B], [A, END], "a", "aab"),
        (is_told_how_to_think, [B], [A, END, 0, 0, B, END], "b", "a"),
        (never_speaks, [B], [], None, "ab"),
        (extracts, [B], [A, END, 0, B, END], "chosen", "b"),
        (uses_a_tool, [B], [THINK, END, 0, B, END], None, "b"),
        (uses_a_tool, [B], [THINK, END, 0, A, THOUGHT, B, END], "b", "a"),
        (None, [THINK], [A, END], None, "a"),
        (None, [THINK], [A, THOUGHT, B, END], "b", "a"),
    ],
)
def test_a_built_in_reads_the_models_own_last_turn_after_its_thinking(episode, prompt, script, right, wrong):
    for label, reward in [(wrong, 0), (right, 1)][: 1 + bool(right)]:
        batch = first_batch(episode, script=script, reward="exact", prompts=Prompts(prompt, label))
        assert batch.metrics["reward/mean"] == reward


def test_junk_that_crashes_the_reward_is_trained_against_and_shown(miles_log):
    batch = first_batch(reward=f"{__file__}:five_of_eight", samples_per_prompt=8)
    assert [sample.reward for sample in batch.groups[0].usable] == [1] * 5 + [0] * 3
    names = ("reward/mean", "reward/part/right", "rollout/penalized", "rollout/failed")
    assert [batch.metrics[name] for name in names] == [5 / 8, 5 / 8, 6, 0]
    miles_log.set_level("INFO", "miles")
    Progress(1).after_training(1, batch.metrics | {"time/step": 1})
    assert "reward 0.625 (6 failed and penalized)" in miles_log.text and "invalid literal" in miles_log.text


def test_a_reward_that_fails_on_most_replies_stops_the_run():
    with pytest.raises(MilesError, match=r"(?s)rollout.max_failure_rate.*invalid literal"):
        first_batch(reward=f"{__file__}:one_of_eight", samples_per_prompt=8, prompts_per_step=4)


def test_a_good_piece_does_not_lift_a_trajectory_that_broke_the_reward():
    async def two_pieces(sample, context):
        await context.generate(sample)
        return [replace(sample, metadata={"piece": text}) for text in ("1", "junk" if sample.index == 0 else "1")]

    batch = first_batch(two_pieces, reward=f"{__file__}:by_piece")
    assert [sample.reward for sample in batch.groups[0].samples] == [0, 0] + [1] * 6


def test_the_mean_reward_is_over_all_that_was_scored():
    batch = first_batch(plugins=RolloutPlugins(keep=varied_rewards))
    assert (batch.metrics["reward/mean"], batch.metrics["reward/varied_groups"]) == pytest.approx((2 / 12, 2 / 3))
    assert {*batch.ledger_entries[0]} == {"group", "row", "epoch", "outcome", "failed_samples"}


@pytest.mark.parametrize(("rewards", "is_varied"), [([0, 1, 1, 0], False), ([0, 1, 1, 1], True)])
def test_the_filter_compares_trajectories_and_not_their_pieces(rewards, is_varied):
    samples = [Sample("", index=number // 2, reward=reward) for number, reward in enumerate(rewards)]
    assert varied_rewards(Group(0, samples)) == is_varied


def test_an_evaluation_counts_failed_samples_as_wrong():
    found = evaluation({"samples_per_prompt": 4})
    expected = {"reward": 6 / 32, "pass@1": 6 / 32, "pass@2": 3 / 8, "pass@4": 6 / 8, "samples": 32, "failed": 4}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert "over 32 samples (4 failed, and count as wrong)" in found["line"]
    assert pass_at(2, [True, True, False, False, False]) == pytest.approx(0.7)


@pytest.mark.parametrize(("tries", "failed"), [(1, 0), (2, 4)])
def test_an_evaluation_tries_a_failed_sample_once_more(tries, failed):
    calls = collections.Counter()

    async def half_are_stuck(sample, context):
        calls[sample.row] += 1
        await asyncio.sleep(3600 * (sample.row % 2 and calls[sample.row] <= tries))
        await context.generate(sample)
        return sample

    found = evaluation({}, half_are_stuck, reward=f"{__file__}:five_of_eight", timeout_s=0.5)
    assert (found["reward"], found["part/right"], found["failed"]) == (1 - failed / 8, 1 - failed / 8, failed)


@pytest.mark.parametrize(
    ("reward", "settings", "expected"),
    [
        ("less_a_penalty", {}, None),
        ("less_a_penalty", {"pass_part": "wrong_name"}, None),
        ("less_a_penalty", {"pass_part": "right"}, 0.5),
        ("less_a_penalty", {"pass_threshold": 0.9}, 1),
        ("all_wrong", {}, 0),
    ],
)
def test_a_pass_can_be_named_and_one_out_of_reach_is_not_printed(reward, settings, expected):
    found = evaluation({"samples_per_prompt": 4} | settings, reward=f"{__file__}:{reward}")
    assert found.get("pass@1") == expected and ("pass@" in found["line"]) == (expected is not None)


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [({}, 0), ({"samples_per_prompt": 2}, 0.7), ({"samples_per_prompt": 2, "temperature": 0.3}, 0.3)],
)
def test_several_samples_are_drawn_at_the_runs_temperature(settings, temperature):
    assert evaluation(settings)["temperatures"] == {temperature}
