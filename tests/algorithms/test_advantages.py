import pytest

from miles.algorithms.advantages import centered_advantages, grpo_advantages, leave_one_out_advantages, overlong_penalty


def test_rewards_are_standardised_with_the_sample_deviation():
    assert grpo_advantages([1.0, 0.0, 0.0, 0.0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize("rewards", [[], [3.0], [0.1] * 3])
@pytest.mark.parametrize("advantages", [grpo_advantages, centered_advantages, leave_one_out_advantages])
def test_equal_rewards_and_single_survivors_give_exactly_zero(advantages, rewards):
    assert advantages(rewards) == [0.0] * len(rewards)


def test_huge_rewards_do_not_overflow():
    assert grpo_advantages([1e200, -1e200]) == pytest.approx([0.5**0.5, -(0.5**0.5)])


def test_centering_and_leaving_one_out():
    assert centered_advantages([1.0, 2.0, 6.0]) == [-2, -1, 3]
    assert leave_one_out_advantages([1.0, 2.0, 6.0]) == [1 - 4, 2 - 3.5, 6 - 1.5]


@pytest.mark.parametrize(
    ("masks", "penalty"),
    [
        ([[1] * 6], 0),
        ([[1] * 7], 0.25),
        ([[1] * 10], 1),
        ([[1] * 30], 1),
        ([[1] * 8 + [0] + [1] * 5, [1]], 0.5),
        ([[]], 0),
    ],
)
def test_the_longest_turn_is_penalised_over_the_last_of_its_budget(masks, penalty):
    assert overlong_penalty(masks, max_new_tokens=10, soft_tokens=4) == penalty
