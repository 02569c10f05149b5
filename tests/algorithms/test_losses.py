import torch

from miles.algorithms.losses import policy_gradient, truncated_importance


def test_the_policy_gradient_is_the_negated_advantage():
    logprobs, advantages = torch.tensor([-1.0, -3.0], requires_grad=True), torch.tensor([2.0, -0.5])
    policy_gradient(logprobs, advantages).sum().backward()
    assert logprobs.grad.tolist() == [-2.0, 0.5]


def test_importance_is_truncated_at_two_and_spares_on_policy_tokens():
    logprobs = torch.tensor([0.1, 0.9, 0.9]).log().requires_grad_()
    engine = torch.tensor([0.4, 0.1, torch.nan]).log()
    weights = truncated_importance(logprobs, engine, torch.tensor([True, True, False]))
    torch.testing.assert_close(weights, torch.tensor([0.25, 2.0, 1.0]))
    assert not weights.requires_grad
