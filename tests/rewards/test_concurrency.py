"""The bound on a reward's calls."""

import asyncio

import pytest

from miles import Sample
from miles.config.schema import Config
from miles.plan.graders import make_graders
from tests.rewards.test_grader import EVALUATE, PLUGINS, grade, rewards


@pytest.mark.parametrize(("concurrency", "most"), [(None, 100), (2, 2)])
def test_an_async_reward_is_bounded_only_if_asked_and_its_queue_is_not_timed(concurrency, most):
    """At two at a time the last waits for a second, and a time-out would score -1."""
    inside, function = [], f"{PLUGINS}:count_the_others"
    samples = [Sample("q", metadata={"inside": inside}) for _ in range(100)]
    scores = rewards(grade(samples, function=function, concurrency=concurrency, timeout_s=0.5, on_timeout=-1))
    assert (min(scores), max(scores)) == (1, most)


def test_a_call_that_hangs_or_raises_gives_up_its_place():
    replies = ["swallow_one_cancellation()", "1 / 0", "1"]
    samples = grade(replies, function=f"{EVALUATE}_async", concurrency=1, timeout_s=0.1, on_timeout=0.5)
    assert rewards(samples) == [0.5, 0, 1]


def test_sources_share_the_bound_although_their_settings_differ():
    entries = [{"name": name, "path": name, "reward": {"timeout_s": 9 + i}} for i, name in enumerate("ab")]
    settings = {"data.path": entries, "reward.function": f"{PLUGINS}:count_the_others", "reward.concurrency": 3}
    grader, inside = make_graders(Config().updated(settings), training=True), []
    samples = [Sample("q", metadata={"inside": inside}, source=name) for name in "ab" * 6]
    asyncio.run(grader.score(samples))
    assert len(set(grader.graders.values())) == 2 and max(rewards(samples)) == 3
