"""slime's plug-ins behind the adapters, with the real dispatcher and grader and a scripted engine."""

import asyncio
import gc
import json
import sys
import urllib.error

import pytest
import torch

import miles
from miles.algorithms.plugins import plugin_advantages
from miles.plugins import load_plugin, plugin_digest
from miles.rollout.batches import BatchSource
from miles.rollout.evaluation import EvalSet, eval_settings, evaluate
from slime_bridge.dialect.imports import MODULES, load_function
from slime_bridge.run import samples
from slime_bridge.run.arguments import current_args
from slime_bridge.run.route import ROUTE
from tests.slime_bridge.plugins.names import REWARD, THEIRS, generate
from tests.support.scripted import AB, END, A, B, Prompts


def test_a_client_of_its_own_waits_while_engines_sleep_and_its_tokens_get_their_versions(running, seen):
    async def check():
        async with running(generate("over_http"), script=(A, B, END, AB)) as run:
            [queue] = run.pool.router.queues
            run.pool.router.set_open(queue, False)
            waiting = asyncio.create_task(run.source.next_batch(1))
            while not run.pool.router._waiting:
                await asyncio.sleep(0.005)
            run.engine.weights = run.engine.version = 5
            run.pool.router.set_open(queue, True)
            return await waiting

    for sample in (sample for group in asyncio.run(check()).groups for sample in group.samples):
        assert sample.response_ids == [A, B, END, AB] * 2 and sample.loss_mask == [1, 1, 1, 0] * 2
        assert sample.weight_versions == [5, 5, 5, -1] * 2 and sample.logprobs == [-1, -1, -1, 0] * 2
    assert sorted((each.group_index, each.index) for each in seen) == [(i // 4, i) for i in range(8)]
    assert {each.was_evaluated for each in seen} == {False} and len(ROUTE.calls) == 0


def test_a_tool_loop_may_keep_aliases_of_the_lists_and_assign_them_back(first_batch):
    for sample in first_batch(generate("with_aliases") + " --use-tis", script=(A, B, END, AB)).samples:
        assert sample.response_ids == [A, B, END, AB] * 2 and sample.loss_mask == [1, 1, 1, 0] * 2
        assert sample.weight_versions == [0, 0, 0, -1] * 2 and sample.logprobs == [-1, -1, -1, 0] * 2


@pytest.mark.parametrize("name", ["takes_one_object", "Generator"])
def test_a_generate_function_may_have_radixarks_forms(first_batch, seen, name):
    assert [sample.response_ids for sample in first_batch(generate(name)).samples] == [[A, B]] * 8
    assert sorted(each.call for each in seen) == (list(range(8)) if name == "Generator" else [False] * 8)


def test_a_samples_own_reward_comes_before_the_built_in(first_batch):
    run = first_batch(f"--custom-generate-function-path {THEIRS}.names_its_reward --rm-type f1")
    assert [sample.reward for sample in run.samples] == [7, 1] * 4


def test_a_filter_with_a_fallback_drops_only_each_rounds_spares(running):
    keep = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std_with_fallback"
    flags = f"--custom-rm-path {THEIRS}.seven --dynamic-sampling-filter-path {keep} --over-sampling-batch-size 3"

    async def check():
        async with running(f"{flags} --partial-rollout") as run:
            return [await run.source.next_batch(step) for step in (1, 2, 3)]

    batches = asyncio.run(check())
    assert [len(batch.groups) for batch in batches] == [2] * 3
    assert [batch.metrics["rollout/filtered_groups"] for batch in batches] == [1] * 3


def test_a_plug_in_that_encodes_text_again_trains_what_was_sampled_in_its_context(first_batch, seen):
    run = first_batch(generate("in_text"))
    assert seen[0].tokens == [B, AB, 0, 0] and len(seen) == 8
    first, second = run.samples[:2]
    assert (first.prompt_ids, first.response_ids, first.weight_versions) == ([B], [A, B, END], [0] * 3)
    assert second.index == 1  # Its second turn was only the end token, of which the plug-in kept nothing.
    run = first_batch(generate("in_text"), script=(A, B))
    first, second = run.samples[:2]
    assert (first.prompt_ids, first.response_ids) == ([B], [A, B, A, B])
    assert (second.prompt_ids, second.response_ids) == ([B, AB, AB, 0], [B, A, B, A])
    assert first.index == second.index and first.reward == second.reward


def test_tokens_that_no_engine_sampled_are_marked_and_need_logprobs_for_a_correction(first_batch):
    assert first_batch(generate("invents")).samples[0].weight_versions == [-1, -1]
    with pytest.raises(miles.MilesError, match="need rollout_log_probs"):
        first_batch(generate("invents") + " --use-tis")


def test_a_steps_calls_reach_the_engine_together_each_with_its_own_seed(first_batch, seen):
    run = first_batch(f"{REWARD} --rollout-max-context-len 9 --sglang-context-length 3 --rollout-top-p 0.5")
    assert run.engine.batches == [8] and len({request.seed for request in run.engine.served}) == 8
    assert {request.sampling.top_p for request in run.engine.served} == {0.5}
    assert [[i for each in s.draws for i in each.supports] for s in run.samples] == [
        s.response_ids for s in run.samples
    ]
    assert (seen[0].response, seen[0].status.value, seen[0].weight_versions) == ("ab", "truncated", ["0"])


def test_a_failure_is_never_a_reward_though_the_plug_in_makes_it_one(first_batch, seen):
    run = first_batch(generate("with_every_ending") + " --n-samples-per-prompt 5")
    refused, aborted, not_finite, scored, removed = run.batch.groups[0].samples
    assert "gave up" in refused.error and "aborted" in aborted.error and "nan" in not_finite.error
    assert refused.reward is aborted.reward is not_finite.reward is None
    assert scored.reward == 7 and removed.loss_mask == [0, 0, 0] and removed.reward is not None
    assert [each.index for each in seen] == [4, 9] and run.batch.metrics["rollout/failed"] == 6


def test_an_episode_past_its_deadline_is_cancelled_and_cleans_up(first_batch, seen):
    run = first_batch(generate("waits") + " --set rollout.timeout_s=1")
    assert "rollout.timeout_s" in run.samples[0].error and 0 in seen


def test_a_list_is_one_trajectory_and_the_reward_gets_it_whole(first_batch, seen):
    run = first_batch(generate("in_two_samples"))
    assert [(sample.index, sample.reward) for sample in run.samples[:4]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [len(each) for each in seen] == [2] * 8


def test_a_reward_may_mask_its_sample_and_one_that_raises_leaves_nothing_behind(first_batch):
    gc.collect()
    before = len(samples._origins)
    run = first_batch(f"--custom-rm-path {THEIRS}.removes_or_raises")
    assert [sample.loss_mask for sample in run.samples[:2]] == [[0, 0, 0], [0, 1, 1]]
    assert "ZeroDivisionError" in run.samples[2].error and "removes_or_raises" in run.samples[2].error
    del run
    gc.collect()
    assert len(samples._origins) <= before


def test_a_filter_that_calls_the_route_is_refused_and_does_not_hang(first_batch):
    with pytest.raises(ValueError, match="cannot call /generate"):
        first_batch(f"{REWARD} --dynamic-sampling-filter-path {THEIRS}.asks_the_model")


def test_a_group_reward_gets_the_group(first_batch):
    assert [sample.reward for sample in first_batch(f"{REWARD} --group-rm").samples] == [0, 1, 2, 3] * 2


def test_a_filter_sees_the_whole_reward_and_its_reasons_are_logged_beside_their_metric_names(first_batch):
    run = first_batch(f"{REWARD} --reward-key score --dynamic-sampling-filter-path {THEIRS}.odd_groups")
    assert [group.number for group in run.batch.groups] == [1, 3] and run.samples[0].reward_parts["acc"] == 1
    extra = run.hooks.extra_metrics(1, run.batch.metrics | {"eval/a.b/reward": 0.25, "time/sync": 2})
    assert extra["rollout/dynamic_filter/drop_even"] == 2 and extra["rollout/step"] == 0
    assert extra["rollout/raw_reward"] == run.batch.metrics["reward/mean"]
    assert (extra["eval/a.b"], extra["perf/update_weights_time"]) == (0.25, 2)


def test_a_built_in_reward_runs_in_the_grading_processes(first_batch, monkeypatch):
    monkeypatch.setattr(Prompts, "at", lambda _, number: miles.Sample("b", "ab x", row=number, prompt_ids=[B]))
    assert [sample.reward for sample in first_batch("--rm-type f1").samples] == [pytest.approx(2 / 3)] * 8


def test_only_post_processing_keeps_the_trainer_waiting_for_the_whole_batch(configure):
    def reads_batch(flags):
        [hooks] = configure(f"{REWARD} {flags}")[1].hooks
        return type(hooks).before_training is not miles.RolloutHooks.before_training

    assert reads_batch(f"--custom-reward-post-process-path {THEIRS}.less_the_batch_mean") and not reads_batch("")


def test_post_processing_sees_the_whole_batch_less_the_groups_with_a_failure(first_batch):
    flags = f"{REWARD} --rollout-batch-size 3 --custom-reward-post-process-path {THEIRS}.less_the_batch_mean"
    run = first_batch(flags)
    run.samples[0].fail("The grader was down.")
    with run.hooks.training(1, run.batch.groups, {}):
        found = [plugin_advantages(run.config.algorithm.advantage, group.usable) for group in run.batch.groups]
    assert [each[0] for group in found[1:] for each in group] == [-0.5, 0.5] * 4
    assert not any(any(sample.loss_mask) for sample in run.samples[:4])
    assert run.hooks.extra_metrics(1, run.batch.metrics)["rollout/raw_reward"] == 45


def test_a_rollout_function_counts_rounds_from_0_and_each_prompt_is_accounted_for(running):
    flags = f"{REWARD} --rollout-function-path {THEIRS}.rollout --eval-interval 1 --eval-prompt-data held x"

    async def check():
        async with running(flags) as run:
            first = await run.source.next_batch(1)
            assert run.listener.events == [(0, 2, 1), "bump", "end"]
            run.engine.weights = run.engine.version = 1
            held = EvalSet("held", Prompts(), eval_settings(run.config.eval, 6)["held"])
            groups, metrics = await evaluate(held, run.sampler, 1, 0.0)
            assert groups[0].samples[0].weight_versions == [1] * 3 and metrics["eval/held/samples"] == 4
            extra = run.hooks.extra_metrics(1, metrics)
            assert (extra["eval/own"], extra["eval/held"], extra["rollout/own"]) == (0.5, 4.5, 0)
            return first, await run.source.next_batch(2), run.source.dispatcher.state()

    first, second, state = asyncio.run(check())
    outcomes = {entry["group"]: entry["outcome"][0] for entry in first.ledger_entries + second.ledger_entries}
    assert outcomes == dict(enumerate("ttfttf")) and [group["number"] for group in state["unfinished"]] == [6]
    assert [group.oldest_version for group in second.groups] == [0, 1]


def test_a_group_that_a_function_holds_on_to_is_unfinished_for_a_while(running, monkeypatch):
    monkeypatch.setattr("slime_bridge.run.functions._PATIENCE", 1)

    async def check():
        async with running(f"{REWARD} --rollout-function-path {THEIRS}.rollout") as run:
            monkeypatch.setattr(current_args(), "keeps_samples", True, raising=False)
            return [(await run.source.next_batch(step)).metrics["rollout/filtered_groups"] for step in (1, 2)]

    assert asyncio.run(check()) == [0, 1]


def test_samples_that_a_function_makes_itself_stand_for_the_prompts_that_it_took(first_batch):
    run = first_batch(f"{REWARD} --rollout-function-path {THEIRS}.own_samples")
    assert [(entry["group"], entry["outcome"]) for entry in run.batch.ledger_entries] == [
        (0, "trained"),
        (1, "trained"),
    ]
    assert run.listener.events == [(0, 2, 0), "bump", "bump", "end"]
    assert [sample.index for sample in run.samples] == [0, 1, 2, 3] * 2
    assert len({request.seed for request in run.engine.served}) == 8


def test_the_route_reads_sglangs_body_and_names_what_it_does_not_take(running):
    def post(**body):
        try:
            return load_function(f"{THEIRS}.post_and_block")(current_args(), body)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["error"]["message"]

    async def check():
        async with running(REWARD, script=(A, B, A, END)) as run:
            await run.source.next_batch(1)
            return await asyncio.to_thread(calls)

    def calls():
        reply = post(text="b", sampling_params={"stop": "b", "n": 1, "regex": None}, return_logprob=True)
        assert (reply["text"], reply["meta_info"]["finish_reason"]) == ("a", {"type": "stop", "matched": "b"})
        assert post(text="b", sampling_params={"stop_token_ids": [B], "no_stop_trim": True})["text"] == "ab"
        assert (
            post(input_ids=[B], sampling_params={"max_new_tokens": 1})["meta_info"]["finish_reason"]["type"] == "length"
        )
        for body, cause in [
            ({"text": "b", "sampling_params": {"regex": "a"}}, "regex"),
            ({"text": "b", "stream": True}, "stream"),
            ({"text": "b", "sampling_params": {"top_p": 2}}, "top_p"),
            ({"input_ids": [[B]]}, "wrong type"),
            ({"input_ids": [64]}, "from 0 to 63"),
            ({}, "text or input_ids"),
        ]:
            status, message = post(**body)
            assert status == 400 and cause in message

    asyncio.run(check())


def test_a_tis_function_weighs_and_masks_whole_trajectories(configure, tmp_path):
    (tmp_path / "tis.yaml").write_text("use_tis: true\ntis_clip: 1.5\nrejected_length: 1\n")
    config, _ = configure(f"--custom-tis-function-path {THEIRS}.tis --custom-config-path {tmp_path / 'tis.yaml'}")
    old, engine = [torch.tensor([0.5, 1.0]).log(), torch.zeros(1)], [torch.tensor([1.0, 0.25]).log(), torch.zeros(1)]
    weights, metrics = load_plugin("", config.algorithm.importance)(old, engine)
    assert torch.cat(weights).tolist() == pytest.approx([0.5, 1.5, 0]) and metrics == pytest.approx({"tis": 1.0})
    config, _ = configure(f"--use-tis --custom-tis-function-path {THEIRS}.squares")
    with pytest.raises(miles.MilesError, match="only multiply"):
        load_plugin("", config.algorithm.importance)(old, engine)


def test_args_has_their_defaults_the_flags_and_later_overrides(configure):
    configure("--sglang-mem-fraction-static 0.7 --num-layers 2 --wandb-key hidden --set rollout.temperature=0.5")
    args = current_args()
    assert (args.input_key, args.label_key, args.eps_clip_high, args.seed, args.eval_interval) == (
        "input",
        None,
        0.2,
        1234,
        None,
    )
    assert (args.sglang_mem_fraction_static, args.num_layers, args.colocate, args.global_batch_size) == (
        0.7,
        2,
        True,
        8,
    )
    assert (args.ci_test, args.rewards_normalization, args.eval_max_context_len) == (False, True, None)
    assert args.rollout_temperature == 0.5 and args.wandb_key is args.max_weight_staleness is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from slime.backends.fsdp_utils import x", "No module named 'slime.backends.fsdp_utils'"),
        ("import miles.utils.ppo_utils", "No module named 'miles.utils.ppo_utils'"),
        ("from slime.utils.types import MultimodalTypes", "cannot import name 'MultimodalTypes'"),
        ("async def f(args, sample, params):\n    from slime.utils.timer import Timer", "'slime.utils.timer'"),
        ("def f(args, sample, params): ...", "async def f(args, sample, sampling_params)"),
        ("async def f(args, sample): ...", "async def f(args, sample, sampling_params)"),
        ("def f(input): ...", "async def f(input)"),
        ("class f: ...", "async def __call__(self, input)"),
        ("class f:\n    def __init__(self, size): ...", "def __init__(self)"),
        ("g = 1", "no attribute 'f'"),
    ],
)
def test_a_plug_in_that_cannot_work_is_refused_at_start_up(configure, tmp_path, monkeypatch, source, message):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(miles.ConfigError) as error:
        configure(f"--custom-generate-function-path {tmp_path.name}.f")
    assert message in str(error.value) and "--custom-generate-function-path" in str(error.value)


def test_both_spellings_give_the_same_objects_and_shadow_nothing():
    for module, sources in MODULES.items():
        for name in (name for names in sources.values() for name in names):
            assert load_function(f"slime.{module}.{name}") is load_function(f"miles.{module}.{name}")
    assert load_function("miles.rollout.batches.BatchSource") is BatchSource and sys.modules["miles.rollout"].__file__


def test_a_resume_sees_the_users_file_and_reward_flags_and_not_the_layout(configure, tmp_path, monkeypatch):
    def digest(flags=""):
        config, _ = configure(f"--custom-rm-path resumed_reward.f {flags}")
        return plugin_digest("reward.function", config.reward.function, {})

    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "resumed_reward.py").write_text("async def f(args, sample): return 1")
    before = digest()
    assert digest("--num-rollout 9 --actor-num-nodes 2") == before != digest("--reward-key score")
    file.write_text("async def f(args, sample): return 2")
    assert digest() != before
