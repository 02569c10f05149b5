"""Tokens are scored under the distribution that they were drawn from."""

import numpy as np
import torch

from miles.algorithms.datums import drawn_from
from miles.devices.kernels.plain import Kernels
from miles.draws import Draws
from miles.rollout.draw_log import DrawLog
from miles.rollout.saving import restore_group, save_group
from miles.sample import Group, Sample
from miles.trainer.rank.head import Head, Supports


def sample_of(ids, logprobs, draws=()):
    sample = Sample("", prompt_ids=[1, 2], draws=list(draws))
    sample.append_sampled(ids, logprobs, [0] * len(ids))
    return sample


def three_draws():
    return Draws.of(2, 0.5, [7, 8, 9], [-1, -2, -3], [2, 1, 3], [7, 4, 8, 9, 4, 5], [-0.1, 0, -0.3])


def test_log_probabilities_entropy_and_gradients_within_supports_equal_a_masked_softmax():
    torch.manual_seed(0)
    weight, hidden = torch.randn(600, 8, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    weight.main_grad = torch.zeros_like(weight)
    rows, targets, sets = torch.tensor([0, 0, 1, 1]), torch.tensor([3, 3, 500, 9]), [[3, 300, 599], [], [500], [9, 0]]
    owners = torch.tensor([number for number, each in enumerate(sets) for _ in each])
    supports = Supports(torch.tensor([i for each in sets for i in each]), owners, torch.tensor(list(map(bool, sets))))
    found = Head(Kernels(None), range(600), 0.7, 256).score_within(weight, hidden, rows, targets, supports, True)
    barred = torch.tensor([[bool(each) and i not in each for i in range(600)] for each in sets])
    logprobs = (hidden[rows] @ weight.T / 0.7).masked_fill(barred, -1e9).log_softmax(-1)
    expected = logprobs[range(4), targets], -(logprobs.exp() * logprobs).sum(1)
    torch.testing.assert_close(found, expected)
    factors = torch.randn(2, 4)
    (torch.stack(found) * factors).sum().backward()
    grads = torch.autograd.grad((torch.stack(expected) * factors).sum(), (weight, hidden))
    torch.testing.assert_close((weight.main_grad, hidden.grad), grads)


def test_draws_hold_only_where_a_plug_in_has_left_their_tokens():
    sample = sample_of([7, 8, 9, 9], [-1, -2, -5, -3], [three_draws()])
    found, logprobs = drawn_from(sample, np.array([1, 2, 3]), 1.0)
    assert (found.temperatures.tolist(), found.sizes.tolist(), found.supports.tolist()) == ([0.5, 1, 1], [1, 0, 0], [8])
    assert logprobs.tolist() == [0, -5, -3]


def test_a_rebuilt_sample_gets_its_own_draws_and_not_those_of_a_reply_that_begins_alike():
    log, own, other = DrawLog(), three_draws(), Draws.of(2, 0.5, [7, 4], [-1, -6], [2, 1], [7, 4, 4], [-0.1, 0])
    log.add([other, own], 3)
    log.hand_out([first := sample_of([7, 8], [-1, -2])])
    log.forget_before(4)
    log.hand_out([late := sample_of([7, 4], [-1, -6])])
    assert (first.draws, late.draws) == ([own], [])


def test_a_checkpoint_keeps_draws():
    [sample] = restore_group(save_group(Group(0, [sample_of([7], [-1], [three_draws()])]))).samples
    assert [each.to_json() for each in sample.draws] == [three_draws().to_json()]
