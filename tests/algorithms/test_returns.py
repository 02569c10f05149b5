import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from miles.algorithms.catalog import algorithm_of
from miles.algorithms.returns import discounted_sums, token_advantages, tokens_after, trajectory_means, whitened
from miles.config.training import AlgorithmConfig

LENGTHS = torch.tensor([3, 1])
SCORES = torch.tensor([2.0, 2.0, 2.0, 1.0])


def test_gae_by_hand():
    config = AlgorithmConfig(name="ppo", gamma=0.5, gae_lambda=0.5)
    advantages, returns = token_advantages(
        algorithm_of(config), SCORES, LENGTHS, {"values": torch.tensor([1.0, 4.0, 0.5, 3.0])}
    )
    # The errors are 0.5 * 4 - 1, 0.5 * 0.5 - 4, 2 - 0.5 and 1 - 3. Each adds a quarter of the next advantage.
    assert advantages.tolist() == [0.15625, -3.375, 1.5, -2.0]
    assert returns.tolist() == [1.15625, 0.625, 2.0, 1.0]


@pytest.mark.parametrize(
    ("name", "expected"), [("reinforce_plus_plus", [0.5, 1.0, 2.0, 1.5]), ("grpo", [1.5, 1.0, 2.0, 1.5])]
)
def test_the_kl_reward_flows_back_only_where_returns_do(name, expected):
    known = {"old": torch.tensor([-1.0, -1.0, -1.0, -2.0]), "reference": torch.tensor([-2.0, -3.0, -1.0, -1.0])}
    config = AlgorithmConfig(name=name, kl_reward_coef=0.5, whiten=False)
    assert token_advantages(algorithm_of(config), SCORES, LENGTHS, known)[0].tolist() == expected


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=20), max_size=4), st.floats(0, 1))
def test_discounted_sums_stop_at_each_trajectorys_end(trajectories, discount):
    expected = [
        sum(discount**k * term for k, term in enumerate(each[t:])) for each in trajectories for t in range(len(each))
    ]
    terms = torch.tensor([term for each in trajectories for term in each], dtype=torch.float64)
    following = tokens_after(torch.tensor(list(map(len, trajectories)), dtype=torch.long), len(terms))
    assert discounted_sums(terms, following, discount).tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("values", "expected"), [([1.0, 3, 5], [-1, 0, 1]), ([7.0], [0]), ([2.0, 2], [0, 0]), ([], [])]
)
def test_whitening_never_gives_nan(values, expected):
    assert whitened(torch.tensor(values)).tolist() == pytest.approx(expected)


def test_each_token_gets_its_trajectorys_mean():
    assert trajectory_means(torch.tensor([1.0, 2.0, 6.0, -5.0]), LENGTHS).tolist() == [3, 3, 3, -5]
