"""The algorithms that need more of the stack than GRPO does, or less."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import reference_algorithms
from tests.support.models import write_model
from tests.support.reference import load_model
from tests.support.reference_algorithms import Formulas
from tests.support.runs import train
from tests.support.tasks import PLUGINS

OPTIM = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.0, "clip_grad": 1.0}
SMALL = {"rollout.prompts_per_step": 4, "rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 6, "run.steps": 3}
SMALL |= {f"optim.{key}": value for key, value in OPTIM.items()}


def without_reward(task):
    return {key: value for key, value in task.items() if key != "reward.function"}


def assert_follows(run, model, formulas):
    """The run's samples, through the formulas in plain transformers, give its metrics and its weights."""
    steps = [run.samples(record["step"]) for record in run.steps]
    expected, metrics = reference_algorithms.train(model, steps, formulas, 1.0, **OPTIM)
    for record, wanted in zip(run.steps, metrics, strict=True):
        assert {name: record[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    trained = load_model(run.folder / "hf").state_dict()
    torch.testing.assert_close(trained, expected.state_dict(), rtol=0, atol=OPTIM["lr"] / 20)


@pytest.mark.slow
def test_routing_is_replayed_across_turns_and_weight_updates(task, tmp_path):
    settings = {
        "model.path": write_model(tmp_path / "model", "qwen3_moe", vocab_size=64),
        "algorithm.replay_routing": True,
        "reward.function": f"{PLUGINS}:varied",
        "rollout.generate": f"{PLUGINS}:two_rows_first",
        "data.shuffle": False,
        "rollout.mode": "async",
        "rollout.prompts_per_step": 2,
        "rollout.max_new_tokens": 100,
        "run.steps": 3,
        "cluster.backend": "in_process",
    }
    run = train(tmp_path / "run", task | SMALL | settings)
    assert [record["train/replayed_routing"] for record in run.steps] == [1] * 3
    # Experts replayed at the wrong token or layer would open this gap.
    assert 0 < max(record.get("train/on_policy_logprob_abs_diff", 0) for record in run.steps) < 1e-5
    rows = [row for step in range(1, 4) for row in run.samples(step)]
    turns = [list(zip(row["weight_versions"], row["weight_versions"][1:], strict=False)) for row in rows]
    assert any(0 <= a < b for pairs in turns for a, b in pairs), "no request was aborted and continued"
    assert "routing" not in rows[0]


@pytest.mark.slow
def test_sft_learns_the_assistants_turns_with_no_engine_and_no_reward(task, tmp_path):
    roles = ["user", "assistant"] * 2
    chats = [zip(roles, [f"t{n} t5", "t6", "t7", f"t8 t{n}"], strict=True) for n in range(8, 16)]
    lines = [json.dumps({"prompt": [{"role": role, "content": text} for role, text in chat]}) for chat in chats]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    settings = without_reward(task) | SMALL | {"algorithm.name": "sft", "data.path": tmp_path / "chats.jsonl"}
    settings |= {"rollout.temperature": 0.5, "cluster.backend": "in_process"}
    train(tmp_path / "run", settings | {"run.steps": 1})
    run = train(tmp_path / "run", settings)
    assert not list((run.folder / "logs").glob("engine*")) and "step 3/3  loss" in run.output
    assert [row["loss_mask"] for row in run.samples(1)] == [[1, 1, 0, 0, 1, 1, 1]] * 4
    assert not {"reward/mean", "train/logprob_abs_diff"} & set(run.steps[0])
    run.assert_each_prompt_once()
    assert_follows(run, task["model.path"], Formulas(loss=lambda logprobs, _: -logprobs, importance=lambda *_: 1.0))


@pytest.mark.slow
def test_ppo_resumes_with_its_critic_and_its_reference(task, tmp_path):
    settings = task | SMALL | {"algorithm.name": "ppo", "algorithm.kl_reward_coef": 0.1, "algorithm.minibatches": 2}
    settings |= {"reward.function": f"{PLUGINS}:varied", "placement.offload": "always", "checkpoint.background": True}
    train(tmp_path / "run", settings | {"run.steps": 2})
    run = train(tmp_path / "run", settings)
    formulas = Formulas(lambda reward, _: reward, gamma=1.0, critic_lr=1e-3, kl_reward=(0.1, "k1"), minibatches=2)
    assert_follows(run, task["model.path"], formulas)


@pytest.mark.slow
def test_distillation_needs_no_reward_and_a_loss_plug_in_reaches_the_ranks(task, tmp_path):
    teacher = write_model(tmp_path / "teacher", "qwen2", vocab_size=32, hidden_size=32)
    plugin = Path(__file__).parents[1] / "algorithms" / "plugins.py"
    settings = {"algorithm.name": "distill", "algorithm.teacher": teacher, "algorithm.loss": f"{plugin}:squared"}
    run = train(tmp_path / "run", without_reward(task) | SMALL | settings)
    assert "reward/mean" not in run.steps[0]
    assert "algorithm.loss" in json.loads((run.folder / "run.json").read_text())["digests"]
    formulas = Formulas(
        teacher=(1.0, teacher),
        loss=lambda logprobs, t: (logprobs - t["old"] - t["advantages"] - 0.5) ** 2 + 0.1 * t["engine"],
    )
    assert_follows(run, task["model.path"], formulas)
