from pathlib import Path

import numpy as np
import pytest

from miles.errors import MilesError
from miles.sample import Group
from tests.support.batches import make_groups, make_sample, make_spec, prepare_batch
from tests.support.models import write_model

PLUGINS = Path(__file__).parent / "plugins.py"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "model")


def column(batch, name):
    return np.concatenate([micro_batch.scored[name] for micro_batch in batch.updates[0]])


def test_groups_are_normalised_apart_and_failures_are_left_out(tiny_model):
    groups = [
        Group(number, [make_sample([number], [5 + index], reward, index) for index, reward in enumerate(rewards)])
        for number, rewards in enumerate([[1, 0, 0, 0], [10, 20, 30, 99], [7]])
    ]
    groups[1].samples[3].fail("No reward.")
    [batch] = prepare_batch(groups, make_spec(tiny_model), 1, 0)
    advantages = [sample.advantage for group in groups for sample in group.samples]
    assert advantages == pytest.approx([1.5, -0.5, -0.5, -0.5, -1, 0, 1, None, 0], abs=1e-5)
    # Six trajectories have a gradient, and eight are in the denominator.
    assert column(batch, "weights").tolist() == [1 / 8] * 6
    assert batch.metrics["train/computed_tokens"] == 2


def test_an_episode_counts_the_same_as_one_sample_and_as_five(tiny_model):
    reply, other = [4, 5, 6, 7, 8], make_sample([1], [9], 0.0, index=1)
    whole = [make_sample([1], reply, 1.0)]
    pieces = [make_sample([1, *reply[:n]], [reply[n]], 1.0) for n in range(5)]
    [a], [b] = (prepare_batch([Group(0, [*s, other])], make_spec(tiny_model), 1, 0) for s in (whole, pieces))
    names = ("nodes", "targets", "advantages", "weights")
    tokens = [sorted(zip(*(column(batch, name) for name in names), strict=True)) for batch in (a, b)]
    assert tokens[0] == tokens[1]


def test_ranks_of_one_replica_get_the_same_batch(tiny_model):
    batches = prepare_batch(make_groups(0), make_spec(tiny_model, tp=2, pp=2), 8, 0)
    assert [batch is batches[0] for batch in batches] == [True, True, False, False] * 2


def test_without_a_gradient_the_start_of_one_on_policy_reply_is_probed(tiny_model):
    samples = [make_sample([1], [4] * 9, 1.0, 0, version=2), make_sample([1, 2], [5] * 99, 1.0, 1, version=3)]
    [batch] = prepare_batch([Group(0, samples)], make_spec(tiny_model), 1, 3)
    assert not batch.has_gradient
    assert column(batch, "targets").tolist() == [5] * 32


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt_ids": []}, "no prompt_ids"),
        ({"response_ids": [4, 64]}, "outside 0 to 63"),
        ({"logprobs": []}, "lacks a loss mask, log-probability"),
        ({"reward": None}, "no reward"),
    ],
)
def test_a_malformed_sample_is_named(tiny_model, change, cause):
    samples = [make_sample([1], [4, 5], float(index), index) for index in range(2)]
    vars(samples[1]).update(change)
    with pytest.raises(MilesError, match=f"Sample 1 of row 0 .*{cause}"):
        prepare_batch([Group(0, samples)], make_spec(tiny_model), 1, 0)


@pytest.mark.parametrize(
    ("algorithm", "computed"),
    [
        ({}, 0),
        ({"name": "dapo", "minibatches": 2}, 0),
        *(({key: 0.1}, 2) for key in ("kl_loss_coef", "kl_reward_coef", "entropy_coef")),
        *(({"name": name}, 2) for name in ("ppo", "reinforce_plus_plus_baseline", "sft")),
    ],
)
def test_equal_rewards_are_computed_only_if_another_term_needs_them(tiny_model, algorithm, computed):
    samples = [make_sample([1], [4 + index], 1.0, index) for index in range(2)]
    [batch] = prepare_batch([Group(0, samples)], make_spec(tiny_model, algorithm=algorithm), 1, 0)
    assert (len(batch.lengths), batch.has_gradient) == (computed, computed > 0)


def test_an_advantage_plug_in_may_give_one_for_each_token(tiny_model):
    sample = make_sample([1], [10, 20, 50], 1.0)
    sample.loss_mask[1] = 0
    spec = make_spec(tiny_model, algorithm={"advantage": f"{PLUGINS}:by_token"})
    [batch] = prepare_batch([Group(0, [sample])], spec, 1, 0)
    assert (column(batch, "advantages").tolist(), sample.advantage) == ([1, 5], 3)


@pytest.mark.parametrize("name", ["too_few", "not_finite"])
def test_a_malformed_advantage_is_named(tiny_model, name):
    with pytest.raises(MilesError, match=f"{name} gave .* For each sample, return a finite number"):
        prepare_batch(make_groups(0), make_spec(tiny_model, algorithm={"advantage": f"{PLUGINS}:{name}"}), 1, 0)
