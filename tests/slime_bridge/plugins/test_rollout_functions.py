"""slime's and radixark's own rollout functions, and those that are built from their parts."""

import asyncio

import pytest

import miles
from miles.rollout.evaluation import EvalSet, eval_settings, evaluate
from slime_bridge.run.hooks import REPORTED
from tests.slime_bridge.plugins.names import REWARD, THEIRS
from tests.support.scripted import Prompts

FULLY_ASYNC = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
SETS = "--eval-interval 1 --eval-prompt-data held x other y"


async def evaluated(run, name, version, size=8):
    prompts = type("Some", (Prompts,), {"__len__": lambda _: size})()
    return (await evaluate(EvalSet(name, prompts, eval_settings(run.config.eval, 6)[name]), run.sampler, version, 0))[1]


@pytest.mark.parametrize("command", ["convert", "convert_async"])
def test_the_fully_async_rollout_is_miles_async_mode(convert, command):
    recipe, _ = convert(f"{FULLY_ASYNC} {SETS}", command=command)
    assert (recipe["rollout"]["mode"], recipe["rollout"]["max_off_policy_steps"]) == ("async", 10**6)
    assert "function" not in recipe["rollout"] | recipe["eval"]
    assert (
        convert(f"{FULLY_ASYNC} --max-weight-staleness 3", command=command)[0]["rollout"]["max_off_policy_steps"] == 3
    )


def test_a_function_that_wraps_the_default_filters_and_evaluates_every_set(running):
    flags = f"{REWARD} --reward-key score {SETS} --rollout-function-path {THEIRS}.wraps_the_default"
    flags += f" --custom-generate-function-path {THEIRS}.takes_one_object"

    async def check():
        async with running(f"{flags} --dynamic-sampling-filter-path {THEIRS}.odd_groups") as run:
            return await run.source.next_batch(1), await evaluated(run, "held", 0), await evaluated(run, "other", 0, 3)

    batch, held, other = asyncio.run(check())
    assert [group.number for group in batch.groups] == [1, 3]
    assert [sample.reward for sample in batch.groups[0].samples] == [0, 1, 0, 1]
    assert (REPORTED["wrapped"], REPORTED["rollout/dynamic_filter/drop_even"]) == (0, 2)
    assert (held["eval/held/samples"], other["eval/other/samples"], REPORTED["eval/held"]) == (8, 3, 0.5)


def test_the_default_stops_when_nothing_passes_its_filter(first_batch):
    keep = "miles.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
    flags = f"--custom-rm-path {THEIRS}.seven --dynamic-sampling-filter-path {keep}"
    with pytest.raises(miles.MilesError, match="kept 0 of the 2"):
        first_batch(f"{flags} --rollout-function-path {THEIRS}.wraps_the_default")


def test_a_class_is_built_once_for_training_and_once_for_evaluation(running):
    async def check():
        async with running(f"{REWARD} --group-rm {SETS} --rollout-function-path {THEIRS}.Rollout") as run:
            for step in (1, 2):
                batch = await run.source.next_batch(step)
                assert [sample.reward for sample in batch.groups[1].samples] == [0, 1, 2, 3]
                assert [REPORTED[name] for name in ("calls", "round", "version")] == [step, step - 1, step - 1]
            await evaluated(run, "held", 2)
            assert [REPORTED[name] for name in ("calls", "round", "version")] == [1, 1, 2]

    asyncio.run(check())


def test_a_worker_of_its_own_goes_on_sampling_for_training_during_an_evaluation(running):
    async def check():
        async with running(
            f"{REWARD} {SETS} --rollout-top-p 0.5 --rollout-function-path {THEIRS}.with_a_worker"
        ) as run:
            await run.source.next_batch(1)
            await evaluated(run, "held", 0)
            assert len(run.engine.served) == 16 and not any(request.urgent for request in run.engine.served)
            return await run.source.next_batch(2)

    batch = asyncio.run(check())
    assert [group.number for group in batch.groups] == [2, 3]
    assert all(sample.draws and sample.weight_versions == [0] * 3 for each in batch.groups for sample in each.samples)
