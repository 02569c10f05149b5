"""Standard errors against the textbook's, and against chance itself."""

import random
import statistics

import pytest

from miles.tracking.uncertainty import Change, RowScore, paired_change, stderr_of


def rows(values, count=1):
    return [RowScore(row, str(row), value * count, count) for row, value in enumerate(values)]


def textbook(values):
    return statistics.stdev(values) / len(values) ** 0.5


def test_more_samples_or_copies_of_a_prompt_that_agree_add_no_certainty():
    values = [0, 1, 1, 0.5, 0, 1]
    for scores in rows(values), rows(values, count=16), rows(values) * 8:
        assert stderr_of(scores) == pytest.approx(textbook(values))
    assert stderr_of(rows([1]) * 8) is None


def test_prompts_of_unequal_weight_have_the_error_that_resampling_finds():
    rng = random.Random(0)
    counts = [rng.choice([1, 40]) for _ in range(200)]
    scores = [RowScore(row, str(row), count * rng.gauss(count / 40, 1), count) for row, count in enumerate(counts)]
    draws = (rng.choices(scores, k=200) for _ in range(2000))
    means = [sum(each.total for each in draw) / sum(each.count for each in draw) for draw in draws]
    assert stderr_of(scores) == pytest.approx(statistics.stdev(means), rel=0.06)


def test_a_small_gain_on_every_prompt_shows_through_prompts_that_differ_widely():
    before, gains = [10 * n for n in range(12)], [0.1, 0.2, 0.3] * 4
    change = paired_change(rows(before), rows(map(sum, zip(before, gains, strict=True)))[::-1])
    assert (change.value, change.stderr) == pytest.approx((0.2, textbook(gains))) and change.is_beyond_noise
    assert paired_change(rows(before), rows(before[1:])) is None


@pytest.mark.parametrize(("prompts", "quantile"), [(6, 2.571), (12, 2.201), (101, 1.984)])
def test_the_bar_is_that_of_students_table(prompts, quantile):
    assert Change(-quantile - 0.01, 1, prompts, prompts).is_beyond_noise
    assert not Change(quantile - 0.01, 1, prompts, prompts).is_beyond_noise


@pytest.mark.parametrize("prompts", [3, 12, 100])
def test_a_model_that_did_not_change_is_seldom_said_to_have(prompts):
    rng = random.Random(0)
    chances = [rng.random() for _ in range(prompts)]
    scores = [rows([rng.random() < chance for chance in chances]) for _ in range(1000)]
    assert statistics.fmean(c.is_beyond_noise for c in map(paired_change, scores[::2], scores[1::2])) < 0.07
