"""Every algorithm and loss term against its formula in plain transformers, however the batch is cut."""

import dataclasses
import functools
import math
import shutil
from pathlib import Path

import pytest
import torch

from miles.trainer import checkpoint_bytes, estimate_memory
from tests.support.adapters import factors_of, load_adapter, write_adapter
from tests.support.batches import OPTIM, TEMPERATURE, as_rows, make_hard_groups, make_spec, run_steps
from tests.support.models import write_model
from tests.support.reference import load_model
from tests.support.reference_algorithms import Formulas, centered, less_the_others, train

PLUGINS = Path(__file__).parents[1] / "algorithms" / "plugins.py"
VERSIONS = range(3)
# Several updates, and a clip so tight that they reach it.
CLIPPED = {"minibatches": 3, "clip": 0.02, "clip_high": 0.03}
CLIPS = {"minibatches": 3, "low": 0.98, "high": 1.03}


def uncorrected(ratio, stale):
    return 1.0


def unchanged(reward, rewards):
    return reward


def over_26_of_32(rows):
    return 4 / 6 if len(rows[0]["response_ids"]) == 30 else 0.0


def against_the_engine(pool):
    def loss(logprobs, t):
        ratio = pool(logprobs - t["engine"]).exp()
        return torch.maximum(-ratio * t["advantages"], -ratio.clamp(0.8, 1.2) * t["advantages"])

    return Formulas(loss=loss, importance=uncorrected, minibatches=2)


# The config, and what it should mean. TEACHER stands for the teacher's folder.
CASES = {
    "grpo": (CLIPPED, Formulas(**CLIPS)),
    "dr_grpo": ({"name": "dr_grpo"}, Formulas(centered, divide_by=32)),
    "dapo": (
        {"name": "dapo", "minibatches": 3},
        Formulas(penalty=over_26_of_32, divide_by="token", minibatches=3, high=1.28),
    ),
    "gspo": (
        {"name": "gspo", "off_policy_correction": "none"} | CLIPPED,
        Formulas(loss="gspo", importance=uncorrected, **CLIPS),
    ),
    "cispo": ({"name": "cispo"} | CLIPPED, Formulas(loss="cispo", **CLIPS)),
    "rloo": ({"name": "rloo"}, Formulas(less_the_others)),
    "reinforce_plus_plus": (
        {"name": "reinforce_plus_plus", "gamma": 0.9, "kl_reward_coef": 0.3},
        Formulas(unchanged, gamma=0.9, whiten=True, kl_reward=(0.3, "k1")),
    ),
    "reinforce_plus_plus_baseline": (
        {"name": "reinforce_plus_plus_baseline", "kl_reward_coef": 0.3, "kl_estimator": "k2"},
        Formulas(centered, whiten=True, kl_reward=(0.3, "k2")),
    ),
    "ppo": (
        {"name": "ppo", "gamma": 0.95, "gae_lambda": 0.8, "value_clip": 0.01} | CLIPPED,
        Formulas(unchanged, gamma=0.95, lam=0.8, critic_lr=OPTIM["lr"], value_clip=0.01, **CLIPS),
    ),
    "distill": (
        {"name": "distill", "teacher": "TEACHER"},
        Formulas(lambda *_: 0.0, teacher=(1.0, "TEACHER")),
    ),
    "sft": ({"name": "sft"}, Formulas(loss=lambda logprobs, _: -logprobs, importance=uncorrected)),
    "kl loss": ({"kl_loss_coef": 0.5}, Formulas(kl_loss=(0.5, "k3"))),
    "entropy": ({"entropy_coef": 0.5, "reduction": "token"}, Formulas(entropy=0.5, divide_by="token")),
    "dual clip": (CLIPPED | {"dual_clip": 1.04}, Formulas(dual=1.04, **CLIPS)),
    "masked importance": (
        {"off_policy_correction": "mask", "importance_bounds": [0.5, 1.5], "importance_tokens": "all"},
        Formulas(importance=lambda ratio, _: ratio * (ratio >= 0.5) * (ratio <= 1.5)),
    ),
    "engine ratio": ({"off_policy_correction": "clip", "minibatches": 2}, against_the_engine(lambda each: each)),
    "engine ratio in gspo": (
        {"name": "gspo", "off_policy_correction": "clip", "minibatches": 2},
        against_the_engine(lambda each: each.sum() / max(1, len(each))),
    ),
    "importance plug-in": (
        {"importance": f"{PLUGINS}:by_trajectory"},
        Formulas(importance=lambda ratio, _: ratio.log().mean().exp()),
    ),
    "sft in parts": (
        {"name": "sft", "minibatches": 2},
        Formulas(loss=lambda logprobs, _: -logprobs, importance=uncorrected, minibatches=2),
    ),
    "plug-ins": (
        {"advantage": f"{PLUGINS}:above_the_worst", "loss": f"{PLUGINS}:squared", "minibatches": 2},
        Formulas(
            lambda reward, rewards: reward - min(rewards),
            loss=lambda logprobs, t: (logprobs - t["old"] - t["advantages"] - 0.5) ** 2 + 0.1 * t["engine"],
            minibatches=2,
        ),
    ),
    "everything": (
        {"name": "ppo", "whiten": True, "minibatches": 2, "teacher": "TEACHER", "teacher_coef": 0.2}
        | {"entropy_coef": 0.1, "kl_loss_coef": 0.3, "kl_reward_coef": 0.2},
        Formulas(
            unchanged,
            gamma=1.0,
            whiten=True,
            minibatches=2,
            critic_lr=OPTIM["lr"],
            teacher=(0.2, "TEACHER"),
            entropy=0.1,
            kl_loss=(0.3, "k3"),
            kl_reward=(0.2, "k1"),
        ),
    ),
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {}),
    "TEACHER": ("qwen2", {"hidden_size": 32, "num_hidden_layers": 3}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def write(name):
        family, settings = MODELS[name]
        return write_model(tmp_path_factory.mktemp(name) / "model", family, vocab_size=61, **settings)

    return write


@pytest.fixture(scope="module")
def spec(folder):
    def spec(case, model="llama", changes=None, **layout):
        algorithm = {key: str(folder(value)) if key == "teacher" else value for key, value in CASES[case][0].items()}
        return make_spec(folder(model), algorithm=algorithm | (changes or {}), **layout)

    return spec


@pytest.fixture(scope="module")
def expected(folder):
    @functools.cache
    def expected(case, model="llama"):
        formulas = CASES[case][1]
        if formulas.teacher:
            formulas = dataclasses.replace(formulas, teacher=(formulas.teacher[0], folder("TEACHER")))
        return train(folder(model), [as_rows(groups) for groups in steps().values()], formulas, TEMPERATURE, **OPTIM)

    return expected


def steps(versions=VERSIONS, split=False):
    return {version: make_hard_groups(version, split) for version in versions}


def assert_agrees(metrics, exported, model, expected_metrics):
    for found, wanted in zip(metrics, expected_metrics, strict=True):
        assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(load_model(exported).state_dict(), model.state_dict(), rtol=0, atol=OPTIM["lr"] / 50)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("world_size", "tokens", "split"), [(1, 1000, False), (2, 1, True)], ids=["whole", "cut"])
def test_steps_equal_the_formula_however_the_batch_is_cut(
    ranks, spec, expected, tmp_path, case, world_size, tokens, split
):
    own = spec(case, max_tokens_per_microbatch=tokens)
    [(metrics, _), *_] = ranks.run(world_size, run_steps, own, steps(split=split), None, None, tmp_path / "hf")
    assert_agrees(metrics, tmp_path / "hf", *expected(case))
    if "clip" in CASES[case][0] or case == "dapo":
        assert all(0 < step["train/clip_fraction"] < 1 for step in metrics)


@pytest.mark.parametrize(
    ("case", "model", "world_size", "layout"),
    [
        ("everything", "llama", 4, {"tp": 2, "pp": 2}),
        ("everything", "llama", 2, {"cp": 2, "recompute": True, "optim": {"cpu_offload": True}}),
        ("everything", "moe", 2, {"ep": 2}),
        ("gspo", "llama", 4, {"cp": 2, "pp": 2}),
    ],
)
def test_every_model_follows_the_layout(ranks, spec, expected, tmp_path, case, model, world_size, layout):
    own = spec(case, model, **layout)
    [(metrics, _), *_] = ranks.run(world_size, run_steps, own, steps(split=True), None, None, tmp_path / "hf")
    assert_agrees(metrics, tmp_path / "hf", *expected(case, model))


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "from a folder"])
def test_under_an_adapter_all_models_share_one_base_and_the_reference_is_the_start(
    ranks, spec, folder, tmp_path, is_new
):
    start = tmp_path / "start"
    lora = {"rank": 4} if is_new else {"path": str(write_adapter(folder("llama"), start))}
    if is_new:
        ranks.run(1, run_steps, spec("grpo", lora=lora), {}, None, None, start)
    formulas = dataclasses.replace(CASES["everything"][1], teacher=(0.2, folder("TEACHER")))
    rows, load = map(as_rows, steps().values()), lambda own: load_adapter(own, start).get_base_model()
    model, wanted = train(folder("llama"), list(rows), formulas, TEMPERATURE, **OPTIM, load=load)

    (saved := tmp_path / "saved").mkdir()
    ranks.run(2, run_steps, spec("everything", lora=lora, tp=2), steps([0, 1]), None, {2: saved})
    own = spec("everything", lora=lora, pp=2)
    [([metrics], _), _] = ranks.run(2, run_steps, own, steps([2]), saved, None, tmp_path / "end")
    assert {name: metrics[name] for name in wanted[2]} == pytest.approx(wanted[2], rel=1e-4, abs=1e-6)
    found = factors_of(load_adapter(folder("llama"), tmp_path / "end").get_base_model())
    torch.testing.assert_close(found, factors_of(model), rtol=0, atol=OPTIM["lr"] / 50)

    alone = spec("everything", lora=lora)
    [([metrics], _)] = ranks.run(1, run_steps, alone, steps([0]))
    estimate = estimate_memory(alone.model, alone.layout, alone.optim, alone.roles, "float32", "cpu", 1)
    unused = is_new * 4 * alone.model.num_adapter_parameters  # The estimate leaves room for a fork's reference.
    assert metrics["moved"] == pytest.approx(estimate.parameters + estimate.optimizer - unused, rel=0.01)
    assert estimate.parameters < 2 * 4 * alone.model.num_parameters


def test_the_critic_and_the_reference_resume_under_another_layout(ranks, spec, expected, tmp_path):
    ranks.run(2, run_steps, spec("everything", tp=2), steps([0, 1]), None, {2: tmp_path})
    [(metrics, _), _] = ranks.run(2, run_steps, spec("everything", pp=2), steps([2]), tmp_path, None, tmp_path / "hf")
    model, wanted = expected("everything")
    assert_agrees(metrics, tmp_path / "hf", model, wanted[2:])


@pytest.mark.parametrize(
    ("model", "world_size", "layout"), [("llama", 2, {"dtype": "bfloat16"}), ("moe", 2, {"ep": 2})]
)
def test_a_forks_reference_is_where_it_started_and_outlives_its_parent(
    ranks, spec, tmp_path, model, world_size, layout
):
    parent, child, own = (
        tmp_path / "parent",
        tmp_path / "child",
        spec("everything", model, {"minibatches": 1}, **layout),
    )
    parent.mkdir(), child.mkdir()
    ranks.run(world_size, run_steps, spec("rloo", model, **layout), steps([0]), None, {1: parent})
    [(metrics, weights), *_] = ranks.run(world_size, run_steps, own, steps([0, 1]), parent, {1: child}, None, True)
    assert metrics[0]["train/kl"] == metrics[0]["critic/value"] == 0 < metrics[1]["train/kl"]
    shutil.rmtree(parent)
    [(resumed, resumed_weights), *_] = ranks.run(world_size, run_steps, own, steps([1]), child)
    assert resumed == metrics[1:]
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
    size = sum(path.stat().st_size for path in child.rglob("*.distcp"))
    assert size == pytest.approx(checkpoint_bytes(own.model, own.dtype, own.roles, forked=True), rel=0.2)


def test_a_fork_keeps_its_parents_critic(ranks, spec, tmp_path):
    [(whole, _)] = ranks.run(1, run_steps, spec("ppo"), steps([0, 1]), None, {1: tmp_path})
    [(forked, _)] = ranks.run(1, run_steps, spec("ppo"), steps([1]), tmp_path, None, None, True)
    assert forked[0]["critic/value"] == whole[1]["critic/value"] != 0


def test_every_model_is_in_the_estimate_and_moves_with_the_offload(ranks, spec):
    own = spec("everything")
    memory = estimate_memory(own.model, own.layout, own.optim, own.roles, own.dtype, "cpu", 1)
    assert memory.parameters == 4 * (3 * own.model.num_parameters + own.roles["teacher"].source.num_parameters)
    [(metrics, _)] = ranks.run(1, run_steps, own, steps([0]))
    assert metrics[0]["moved"] == pytest.approx(memory.parameters + memory.optimizer, rel=0.01)


@pytest.mark.parametrize(
    ("optim", "rates"),
    [
        ({}, [1 / 3, 2 / 3, 1, 1, 1]),
        ({"schedule": "linear"}, [1 / 3, 2 / 3, 1, 7 / 8, 6 / 8]),
        (
            {"schedule": "linear", "warmup_steps": 0, "warmup_share": 0.2, "min_lr": 2e-4, "critic_lr": 1e-3},
            [1 / 3, 2 / 3, 1, 0.9, 0.8],
        ),
        ({"schedule": "linear", "decay_steps": 4, "min_lr": 2e-4, "critic_lr": 1e-3}, [1 / 3, 2 / 3, 1, 0.6, 0.2]),
        ({"schedule": "cosine"}, [1 / 3, 2 / 3, 1, (1 + math.cos(math.pi / 8)) / 2, (1 + math.cos(math.pi / 4)) / 2]),
    ],
)
def test_the_rate_warms_up_and_decays_by_steps_across_a_resume(ranks, folder, tmp_path, optim, rates):
    optim = {"warmup_steps": 2, "critic_lr": 3e-4} | optim
    own = make_spec(folder("llama"), optim=optim, algorithm={"name": "ppo", "minibatches": 2})
    [(before, _)] = ranks.run(1, run_steps, own, steps([0]), None, {1: tmp_path})
    [(after, _)] = ranks.run(1, run_steps, own, steps(range(1, 5)), tmp_path, None, tmp_path / "hf")
    formulas = Formulas(unchanged, gamma=1.0, minibatches=2, critic_lr=optim["critic_lr"], rates=rates)
    rows = [as_rows(groups) for groups in steps(range(5)).values()]
    assert_agrees(before + after, tmp_path / "hf", *train(folder("llama"), rows, formulas, TEMPERATURE, **OPTIM))
