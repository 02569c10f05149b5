"""Replay of an engine's expert routing, against transformers with its routers overruled."""

import functools

import numpy as np
import pytest
import torch

from miles.routing import Routing
from miles.sample import Group
from tests.support.batches import TEMPERATURE, make_sample, make_spec, prepare_batch, run_steps
from tests.support.models import write_model
from tests.support.reference import load_model, logprobs

REPLAY = {"replay_routing": True}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return functools.cache(lambda family: routed(write_model(tmp_path_factory.mktemp("moe") / "model", family)))


@pytest.fixture
def case(cases):
    return cases("qwen3_moe")


def routed(folder):
    """A model, a group that was routed at random, and the gradient's norm. The last reply's routing is cut short."""
    model, samples, rng = load_model(folder), [], np.random.default_rng(0)
    layers = [layer.mlp for layer in model.model.layers]
    routers = {n: getattr(mlp, "router", None) or mlp.gate for n, mlp in enumerate(layers) if hasattr(mlp, "experts")}
    count, per_token = len(routers[len(layers) - 1].weight), model.config.num_experts_per_tok
    for index, (length, known) in enumerate([(9, 13), (14, 18), (7, 6)]):
        sample = make_sample([1, 2, 3, 4, 5], rng.integers(64, size=length).tolist(), [0.0, 0.2, 1.0][index], index)
        experts = rng.random((known, len(layers), count)).argsort()[..., :per_token]
        tokens = np.array(sample.prompt_ids + sample.response_ids)[:known]
        sample.routing = Routing(tokens, experts.reshape(known, -1))
        hooks = [overrule(router, experts[:, n]) for n, router in routers.items()]
        found = logprobs(model, sample.prompt_ids, sample.response_ids, TEMPERATURE)
        (-(sample.reward - 0.4) / 0.28**0.5 * found.mean() / 3).backward()
        for hook in hooks:
            hook.remove()
        sample.logprobs = found.tolist()
        samples.append(sample)
    return folder, {0: [Group(0, samples)]}, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()


def overrule(router, experts):
    def choose(_, inputs, outputs):
        chosen = torch.cat([torch.tensor(experts), outputs[2][len(experts) :]])
        logits = outputs[0].gather(1, chosen)
        if scale := getattr(router, "routed_scaling_factor", None):
            return outputs[0], scale * logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True), chosen
        return outputs[0], logits.softmax(1), chosen

    return router.register_forward_hook(choose)


@pytest.mark.parametrize(
    ("family", "world_size", "layout"),
    [
        ("qwen3_moe", 1, {}),
        ("qwen3_moe", 4, {"tp": 2, "pp": 2, "recompute": True}),
        ("qwen3_moe", 2, {"cp": 2, "ep": 2, "max_tokens_per_microbatch": 1}),
        ("qwen3_5_moe", 2, {"cp": 2}),
        ("deepseek_v3", 2, {"pp": 2}),
        ("gpt_oss", 2, {"tp": 2}),
    ],
)
def test_the_trainer_uses_the_engines_experts_where_it_has_them(ranks, cases, family, world_size, layout):
    folder, steps, norm = cases(family)
    [([metrics], _), *_] = ranks.run(world_size, run_steps, make_spec(folder, algorithm=REPLAY, **layout), steps)
    assert metrics["train/logprob_abs_diff"] < 2e-6
    assert metrics["train/grad_norm"] == pytest.approx(norm, rel=2e-5)
    assert metrics["train/replayed_routing"] == 37 / 42


def test_without_replay_the_trainer_routes_by_itself(ranks, case):
    folder, steps, _ = case
    [([metrics], _)] = ranks.run(1, run_steps, make_spec(folder), steps)
    assert metrics["train/logprob_abs_diff"] > 0.01


def test_a_prefix_is_shared_only_as_far_as_it_was_routed_alike(case):
    samples = [make_sample([1, 2, 3, 4], [5], float(index), index) for index in range(2)]
    for sample, third in zip(samples, ([0, 1, 2, 3], [0, 1, 3, 1]), strict=True):
        sample.routing = Routing(np.array([1, 2, 3, 4]), np.array([[0, 1, 0, 1], [2, 3, 0, 1], third, [0, 1, 0, 1]]))
    [batch] = prepare_batch([Group(0, samples)], make_spec(case[0], algorithm=REPLAY), 1, 0)
    assert batch.updates[0][0].trie.tokens.tolist() == [1, 2, 3, 4, 3, 4]
