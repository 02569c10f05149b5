"""Variance by part, the filter that names a part, and the step's line."""

import asyncio
import logging
import math
import random

import pytest

from miles import Group, Sample
from miles.cli import main
from miles.errors import MilesError
from miles.rollout.part_filter import PartFilter
from miles.rollout.plugins import RolloutPlugins, varied_rewards
from miles.rollout.progress import Progress
from miles.rollout.summary import scored_metrics, tally
from miles.rollout.variance import Passing, length_direction, variance_metrics
from tests.support.runs import words
from tests.support.scripted import first_batch, rollout
from tests.support.tasks import PLUGINS

LENGTHS = [2, 4, 6, 8]


def group(right, lengths=LENGTHS, cost=0.01, part="right"):
    samples = [Sample("", index=index) for index in range(len(right))]
    for sample, score, length in zip(samples, right, lengths, strict=True):
        sample.append_sampled([1] * length, [-0.5] * length, [0] * length)
        sample.append_context([1])
        sample.reward, sample.reward_parts = score - cost * length, {part: score, "tokens": length}
    return Group(0, samples)


async def right_in_odd_rows(sample):
    right = sample.row % 2 and sample.index == 0
    return {"reward": right - sample.index / 100, "right": right}


def test_each_parts_variance_is_within_groups_and_not_between_them():
    found = variance_metrics([tally(group(right)) for right in ([0] * 4, [1] * 4, [0, 0, 1, 1])], Passing("right"))
    expected = {"variance/right": 0.25 / 3, "variance/tokens": 5, "varied_groups/right": 1 / 3}
    expected |= {"varied_groups/tokens": 1, "always_solved": 1 / 3, "never_solved": 1 / 3, "shorter_wins": 2 / 3}
    assert {name: found[f"reward/{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("score", "threshold", "always", "never"), [(1, 1, 1, 0), (0.5, 1, 0, 0), (-1, 1, 0, 1), (3, 5, 0, 0), (0, 0, 1, 0)]
)
def test_a_prompt_is_solved_at_the_pass_threshold(score, threshold, always, never):
    found = variance_metrics([tally(group([score] * 4, cost=0))], Passing(threshold=threshold))
    assert (found["reward/always_solved"], found["reward/never_solved"], found["reward/variance"]) == (always, never, 0)


def test_entropy_is_over_the_sampled_tokens_and_an_older_checkpoints_tally_is_left_out():
    new = tally(group([0] * 4))
    old = {name: new[name] for name in ("rewards", "parts", "lengths", "truncated")}
    assert scored_metrics([old, new])["rollout/entropy"] == 0.5 and "rollout/entropy" not in scored_metrics([old])
    assert variance_metrics([old], Passing())["reward/variance/tokens"] == 5


@pytest.mark.parametrize(
    ("rewards", "lengths", "direction"),
    [
        ([-0.02, -0.04, -0.06, -0.08], LENGTHS, -1),
        ([math.log(each) for each in LENGTHS], LENGTHS, 1),
        ([0, 0, -0.5, -1], LENGTHS, -1),  # A penalty that begins near the limit.
        ([-0.01, -0.01, -0.01, -0.02], [1, 1, 1, 2], -1),
        ([1, 1, 0, 0], LENGTHS, 0),  # The right replies are the short ones.
        ([1, 0, 0, 0], [5, 12, 12, 12], 0),
        ([0.98, 0.96, -0.06, -0.08], LENGTHS, 0),
        ([0.1, 0.3, 0.2, 0.4], LENGTHS, 0),
        ([0.1, 0.2, 0.3, 0.4], [2, 2, 4, 6], 0),
        ([0.6, 0.7], [2, 4], 0),
        ([0, 0, 0, 0], LENGTHS, 0),
    ],
)
def test_a_length_term_is_told_from_a_right_answer(rewards, lengths, direction):
    assert length_direction(rewards, lengths) == direction


@pytest.mark.parametrize("measure", [len, lambda text: len(text.split())])
def test_a_length_term_may_count_characters_or_words(measure):
    counted = group([0] * 4, [3] * 4)
    for sample, text in zip(counted.samples, ["aaaaaaaaaaa", "a a", "aa a aaaaa", "a a a a"], strict=True):
        sample.response, sample.reward = text, -measure(text) / 100
    assert tally(counted)["length_direction"] == -1


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_a_judges_scores_seldom_follow_length_by_chance(size):
    draw = random.Random(size)
    groups = [([draw.random() for _ in range(size)], draw.sample(range(500), size)) for _ in range(500)]
    assert sum(length_direction(*each) < 0 for each in groups) < 0.2 * len(groups)


def test_the_filter_drops_wrong_groups_that_a_length_term_makes_varied():
    wrong, mixed, broken = group([0] * 4), group([0, 1, 0, 0]), group([1] * 4)
    broken.samples[0].penalized = True
    assert varied_rewards(wrong) and [PartFilter("right")(each) for each in (wrong, mixed, broken)] == [0, 1, 1]
    batch = first_batch(plugins=RolloutPlugins(keep=PartFilter("right")), reward=f"{__file__}:right_in_odd_rows")
    assert [each.number for each in batch.groups] == [1, 3]
    assert (batch.metrics["reward/varied_groups"], batch.metrics["reward/varied_groups/right"]) == (1, 0.5)


def test_a_group_of_another_reward_is_filtered_by_the_whole_of_it(miles_log):
    keep, other = PartFilter("right"), group([0, 1, 0, 0], part="style")
    assert [keep(each) for each in (other, group([0] * 4), other, other)] == [False, False, True, True]
    assert not keep(group([0] * 4, cost=0, part="style")) and PartFilter("right", exists=True)(other)
    assert miles_log.text.count("filtered by their whole reward") == 2  # Once for each filter.


def test_a_part_that_never_comes_stops_the_run_before_its_first_batch():
    async def take():
        plugins = RolloutPlugins(keep=PartFilter("rihgt"))
        async with rollout(plugins=plugins, reward=f"{__file__}:right_in_odd_rows") as source:
            await source.next_batch(1)

    with pytest.raises(MilesError, match=r"filter_part=rihgt: no reply of 32 groups has that part. Name one of: right"):
        asyncio.run(take())


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ("reward.function=exact", 2, "The reward has no parts"),
        (f"reward.function=[exact,{PLUGINS}:reward]", 2, "Name one of: exact, reward, reward/NAME."),
        (f"reward.function=[exact,{PLUGINS}:reward] rollout.filter_part=exact algorithm.name=dapo", 0, "'exact': 1"),
        ("", 0, "Neither has rollout.filter_part=right"),
        (f"rollout.filter={PLUGINS}:reward", 2, "does not go with rollout.filter="),
        ("algorithm.name=ppo rollout.samples_per_prompt=1", 2, "would drop every group"),
        ("algorithm.name=sft", 2, "rollout.filter_part=right is not used by algorithm.name=sft"),
    ],
)
def test_the_part_is_checked_at_start_up(task, capsys, tmp_path, monkeypatch, overrides, status, message):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", *words(task), "rollout.filter_part=right", *overrides.split()]) == status
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        ({"reward/mean": 0.25}, "reward 0.250  length 11.2 (0% cut)  10 tokens/s"),
        ({"train/loss": 2, "rollout/response_length": 812.4}, "loss 2.0000  length 812  10 tokens/s"),
        (
            {"reward/mean": 0, "reward/part/right": 1 / 3, "reward/part/length": -0.004, "rollout/truncated": 0.75},
            "reward 0.000 [length -0.004, right 0.333]  length 11.2 (75% cut)",
        ),
        (
            {"reward/mean": 0, "reward/part/z": 1} | {f"reward/part/a/{'long ' * 9}\n{n}": n for n in range(30)},
            "[z 1, ... long long long 0 0, +29 more]",
        ),
    ],
)
def test_the_steps_line_shows_parts_length_and_truncation(miles_log, metrics, shown):
    plain = {"time/step": 1, "rollout/response_tokens": 10, "rollout/response_length": 11.2}
    plain |= dict.fromkeys(["rollout/failed", "rollout/penalized", "rollout/truncated"], 0)
    miles_log.set_level(logging.INFO, "miles")
    Progress(9).after_training(1, plain | metrics)
    assert shown in miles_log.messages[-1] and len(miles_log.messages[-1]) <= 120


def test_a_mixture_trains_on_until_the_source_with_the_part_comes():
    keep, other = PartFilter("right", sources=["common", "rare"]), group([0, 1, 0, 0], part="style")
    other.samples[0].source = "common"
    assert all(keep(other) for _ in range(100)) and not keep(group([0] * 4))
