import pytest

from miles.algorithms.advantages import grpo_advantages


def test_rewards_are_standardised_with_the_sample_deviation():
    assert grpo_advantages([1.0, 0.0, 0.0, 0.0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize("rewards", [[], [3.0], [0.1] * 3])
def test_equal_rewards_and_single_survivors_give_exactly_zero(rewards):
    assert grpo_advantages(rewards) == [0.0] * len(rewards)


def test_huge_rewards_do_not_overflow():
    assert grpo_advantages([1e200, -1e200]) == pytest.approx([0.5**0.5, -(0.5**0.5)])
