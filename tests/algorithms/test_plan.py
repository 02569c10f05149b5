"""What is settled or refused about the algorithm before any worker starts."""

import asyncio
import dataclasses
import json
from pathlib import Path

import pytest

from miles.cli import main
from miles.launch.planning import planned
from miles.launch.request import read_request
from tests.support.models import write_model
from tests.support.runs import words

PLUGINS = Path(__file__).with_name("plugins.py")


@pytest.fixture
def plan(task, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(overrides, status):
        assert main(["plan", *words(task), *overrides.split()]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.gamma=0.9", "algorithm.gamma=0.9 is not used by algorithm.name=grpo"),
        ("algorithm.name=reinforce_plus_plus optim.critic_lr=1", "optim.critic_lr=1.0 is not used"),
        ("algorithm.name=cispo algorithm.dual_clip=3", "is not used by algorithm.name=cispo"),
        ("algorithm.kl_estimator=k2", "needs algorithm.kl_loss_coef"),
        ("algorithm.importance_bounds=[2,3]", "two numbers around 1"),
        ("algorithm.minibatches=129", "more than a step's 128 samples"),
        ("rollout.samples_per_prompt=1", "nothing to compare"),
        ("algorithm.replay_routing=true", "needs a model with experts"),
        ("algorithm.name=distill", "needs algorithm.teacher"),
        ("algorithm.teacher=./nowhere", "algorithm.teacher=./nowhere is not a folder"),
        ("algorithm.teacher=./nowhere ~reward.function", "set algorithm.name=distill"),
        ("algorithm.name=sft rollout.mode=async", "rollout.mode=async is not used by algorithm.name=sft"),
        (f"algorithm.name=ppo algorithm.advantage={PLUGINS}:by_token", "is not used by algorithm.name=ppo"),
        (f"algorithm.advantage={PLUGINS}:waits", "is never awaited"),
        (f"algorithm.importance={PLUGINS}:one_weight", "with the shapes of `old`"),
        ("optim.min_lr=1e-4", "needs an optim.schedule that decays"),
        (f"algorithm.loss={PLUGINS}:two_arguments", "def loss(tokens)"),
        (f"algorithm.loss={PLUGINS}:already_reduced", "a loss for each token"),
        (f"algorithm.loss={PLUGINS}:no_gradient", "computed from tokens.logprobs"),
        (f"algorithm.loss={PLUGINS}:needs_a_reference", "tokens.logprobs - tokens.reference_logprobs"),
    ],
)
def test_a_bad_combination_is_refused(plan, overrides, message):
    assert message in plan(overrides, 2)


@pytest.mark.parametrize(
    ("shape", "overrides", "message"),
    [
        ({"vocab_size": 16, "tokenizer_size": 15}, "", "'t15' (none instead of 15)"),
        ({"vocab_size": 12, "tokenizer_size": 16}, "", "scores 12 ids, and the model can sample 16"),
        ({"vocab_size": 16, "num_hidden_layers": 1}, "trainer.pp=2", "For algorithm.teacher"),
    ],
)
def test_a_teacher_must_share_the_vocabulary_and_the_layout(plan, tmp_path, shape, overrides, message):
    assert message in plan(f"algorithm.teacher={write_model(tmp_path / 'teacher', **shape)} {overrides}", 2)


def test_distillation_is_planned_without_a_reward(plan, tmp_path):
    teacher = write_model(tmp_path / "teacher", "qwen2", vocab_size=32, hidden_size=32)
    shown = plan(f"algorithm.name=distill algorithm.teacher={teacher} algorithm.kl_loss_coef=1 ~reward.function", 0)
    assert f"also holds a reference model, the teacher {teacher}" in shown and "none is needed" in shown


def planned_with(task, *overrides):
    async def make():
        request = read_request(None, [*words(task), *overrides])
        async with planned(request.config, request.problems) as plan:
            return plan

    return asyncio.run(make())


def test_dapo_filters_unless_another_filter_is_named(task):
    assert planned_with(task, "algorithm.name=dapo").plugins.keep.__name__ == "varied_rewards"
    assert (
        planned_with(task, "algorithm.name=dapo", f"rollout.filter={PLUGINS}:too_few").plugins.keep.__name__
        == "too_few"
    )


def test_plug_ins_are_digested_and_on_a_cluster_the_ranks_get_a_shared_copy_of_the_loss(task, tmp_path):
    plan = planned_with(task, f"algorithm.advantage={PLUGINS}:by_token", f"algorithm.loss={PLUGINS}:squared")
    assert {"algorithm.advantage", "algorithm.loss"} < set(plan.plugin_names)
    plan = dataclasses.replace(plan, config=plan.config.updated({"cluster.address": "head:6379"}))
    copy = Path(plan.trainer_spec(tmp_path).load_step.args[0].loss.removesuffix(":squared"))
    assert copy.is_relative_to(tmp_path) and copy.read_bytes() == PLUGINS.read_bytes()


def test_sft_has_an_engine_only_to_evaluate(plan, task, tmp_path):
    turns = zip(["user", "assistant"] * 2, ["t4 t5", "t6", "t7", "t8 t9"], strict=True)
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": [{"role": r, "content": c} for r, c in turns]}))
    shown = plan("algorithm.name=sft data.path=chats.jsonl ~reward.function", 0)
    assert "no engine" in shown and "(11 tokens, of which 5 are learned)" in shown
    assert "engine 0" in plan(f"algorithm.name=sft data.path=chats.jsonl eval.path={task['data.path']}", 0)


@pytest.mark.parametrize("sets", ["eval.holdout=2", "eval.path=${data.path} ~reward.function"])
def test_sft_measures_a_loss_with_no_engine_and_names_what_that_does_not_use(task, sets, capsys):
    assert main(["plan", *words(task), "algorithm.name=sft", "eval.top_k=3", *sets.split()]) == 0
    shown = "".join(capsys.readouterr())
    assert "no engine" in shown and '"eval", for its loss' in shown and "does not use eval.top_k" in shown


def test_sft_holds_out_all_replies_to_a_prompt_together(plan, tmp_path):
    turns = ([("user", f"t{n}"), ("assistant", f"t{reply}")] for n in range(4, 12) for reply in range(4, 9))
    chats = [json.dumps({"prompt": [{"role": role, "content": text} for role, text in each]}) for each in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    assert "5 prompts in the evaluation set" in plan("algorithm.name=sft data.path=chats.jsonl eval.holdout=2", 0)
