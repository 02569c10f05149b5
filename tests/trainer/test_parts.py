"""A step that comes in parts makes the update of the whole one, which other tests compare with transformers."""

import dataclasses

import pytest
import torch

from miles.job.packer import Packer
from miles.sample import Group
from tests.support.batches import loaded_worker, make_groups, make_sample, make_spec, run_steps, train, weights
from tests.support.models import write_model

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")

# Groups 3 and 4 have no advantage, and group 1 has a failed sample and a trajectory in two pieces.
LAST_HAS_A_GRADIENT, LAST_HAS_NONE, EARLY_HAVE_NONE = ((2,), (3,), (1, 4)), ((1,), (0, 2)), ((3,), (4,))


def assert_same_update(ranks, world_size, spec, early):
    steps = {version: make_groups(version) for version in (1, 2, 3)}
    whole, in_parts = (
        ranks.run(world_size, run_steps, dataclasses.replace(spec, early=each), steps)[0] for each in ((), early)
    )
    for one, other in zip(whole[0], in_parts[0], strict=True):
        for name in "train/parts", "train/computed_tokens":  # Parts do not share a system prompt.
            assert other.pop(name) >= one.pop(name)
        assert other == pytest.approx(one, rel=1e-4, abs=1e-6) and one["train/grad_norm"] > 0
    torch.testing.assert_close(in_parts[1], whole[1], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("algorithm", "early"),
    [
        ({}, EARLY_HAVE_NONE),
        ({"name": "dapo"}, LAST_HAS_A_GRADIENT),
        ({"name": "dr_grpo"}, LAST_HAS_NONE),
        ({"name": "gspo", "off_policy_correction": "clip"}, LAST_HAS_NONE),
        ({"kl_loss_coef": 0.1, "entropy_coef": 0.01}, LAST_HAS_A_GRADIENT),
        ({"name": "ppo", "gamma": 0.9, "kl_reward_coef": 0.1}, LAST_HAS_A_GRADIENT),
    ],
    ids=str,
)
def test_each_algorithm_and_reduction(ranks, tiny_model, algorithm, early):
    assert_same_update(ranks, 1, make_spec(tiny_model, algorithm=algorithm), early)


@pytest.mark.parametrize(
    ("family", "world_size", "layout", "early"),
    [
        ("llama", 2, {}, LAST_HAS_A_GRADIENT),
        ("llama", 4, {"tp": 2, "pp": 2}, LAST_HAS_NONE),
        pytest.param("llama", 4, {"pp": 2}, LAST_HAS_A_GRADIENT, marks=pytest.mark.slow),
        ("qwen3_moe", 2, {"ep": 2}, LAST_HAS_NONE),
    ],
    ids=str,
)
def test_gradients_are_summed_over_the_ranks_once(ranks, tmp_path, family, world_size, layout, early):
    model = write_model(tmp_path / "model", family, tie_word_embeddings=True)
    assert_same_update(ranks, world_size, make_spec(model, algorithm={"reduction": "token"}, **layout), early)


def test_the_parts_of_a_step_that_was_given_up_leave_no_trace(tiny_model, tmp_path):
    spec, found = make_spec(tiny_model), []
    for gives_up in (False, True):
        with loaded_worker(spec, 0, 1, tmp_path / f"store-{gives_up}") as worker:
            if gives_up:
                worker.train(Packer(spec.batcher, spec, 1, 0).early(make_groups(7))[0])
            found.append((train(worker, make_groups(0)), weights(worker)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_only_a_large_batch_of_an_algorithm_that_allows_it_has_a_head(tiny_model):
    def head(count, **algorithm):
        spec = make_spec(tiny_model, algorithm=algorithm)
        groups = [Group(number, [make_sample([1], [2], 0.0)] * 64) for number in range(count)]
        return len(Packer(spec.batcher, spec, 1, 0).head(groups))

    assert (head(63), head(64), head(64, whiten=True), head(64, minibatches=2)) == (0, 8, 0, 0)
