import math

import pytest
import torch

from miles.algorithms import losses
from miles.config.training import AlgorithmConfig

RATIOS = torch.tensor([0.5, 1.1, 1.5, 0.5, 1.5, 4.0])
ADVANTAGES = torch.tensor([2.0, 2.0, 2.0, -2.0, -2.0, -2.0])


def with_gradient(loss, log_ratios):
    logprobs = torch.full_like(log_ratios, -1.0, requires_grad=True)
    values = loss(logprobs, losses.policy_ratio(logprobs, log_ratios))
    return values.tolist(), torch.autograd.grad(values.sum(), logprobs)[0].tolist()


def objective(function, advantages, **keys):
    config = AlgorithmConfig(**keys)
    return lambda logprobs, ratio: function({"logprobs": logprobs, "ratio": ratio, "advantages": advantages}, config)


def test_at_a_ratio_of_1_the_gradient_is_the_negated_advantage():
    _, gradient = with_gradient(objective(losses.clipped, torch.tensor([2.0, -0.5])), torch.zeros(2))
    assert gradient == [-2.0, 0.5]


@pytest.mark.parametrize(("dual", "last", "last_gradient"), [(None, 8, 8), (3.0, 6, 0)])
def test_the_clip_stops_only_tokens_that_have_moved_far_enough(dual, last, last_gradient):
    values, gradient = with_gradient(
        objective(losses.clipped, ADVANTAGES, clip_high=0.28, dual_clip=dual), RATIOS.log()
    )
    assert values == pytest.approx([-1, -2.2, -2.56, 1.6, 3, last])
    assert gradient == pytest.approx([-1, -2.2, 0, 0, 3, last_gradient])


def test_a_ratio_too_large_for_a_float_is_still_clipped():
    found = with_gradient(objective(losses.clipped, torch.ones(1), clip_high=0.25), torch.tensor([200.0]))
    assert found == ([-1.25], [0])


def test_cispo_keeps_every_tokens_gradient():
    _, gradient = with_gradient(objective(losses.cispo, ADVANTAGES, clip_high=0.28), RATIOS.log())
    assert gradient == pytest.approx([-1.6, -2.2, -2.56, 1.6, 2.56, 2.56])


@pytest.mark.parametrize(("mask", "expected"), [(False, [0.5, 1.5, 2, 2]), (True, [0, 1.5, 0, 0])])
def test_importance_is_truncated_or_masked_outside_its_bounds(mask, expected):
    old, engine = torch.tensor([0.1, 0.3, 0.9, 0.9]).log(), torch.tensor([0.4, 0.2, 0.1, 0.0]).log()
    assert losses.importance(old, engine, [0.5, 2], mask).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("k1", [0, 1, -3]),
        ("k2", [0, 0.5, 4.5]),
        ("k3", [0, 1 / math.e, math.e**3 - 4]),
        ("low_var_kl", [0, 1 / math.e, 10]),
    ],
)
def test_the_kl_estimators(estimator, expected):
    found = losses.kl_estimate(torch.tensor([-2.0, -1.0, -5.0]), torch.full((3,), -2.0), estimator)
    assert found.tolist() == pytest.approx(expected)


def test_the_clamped_kl_has_a_finite_gradient_far_from_the_reference():
    found = with_gradient(lambda lp, _: losses.kl_estimate(lp - 200, torch.zeros(1), "low_var_kl"), torch.zeros(1))
    assert found == ([10], [0])


def test_the_value_loss_is_the_worse_of_the_plain_and_the_clipped():
    values, old, returns = torch.tensor([0.1, 0.9, -0.5]), torch.zeros(3), torch.ones(3)
    assert losses.value_loss(values, old, returns, 0.2).tolist() == pytest.approx([0.81, 0.64, 2.25])
