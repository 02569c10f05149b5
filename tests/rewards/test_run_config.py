import asyncio

import miles
from miles.config.inputs import RewardConfig
from miles.plugins import share_config
from miles.rewards import Grader

NAME = f"{__file__}:from_the_recipe"


def from_the_recipe(sample):
    return miles.run_config()["run"]["plugin_args"]["score"]


def test_a_grading_process_reads_plugin_args():
    async def score(sample):
        async with Grader(RewardConfig(function=NAME)) as grader:
            await grader.score([sample])

    share_config({"run": {"plugin_args": {"score": 0.25}}})
    asyncio.run(score(sample := miles.Sample("a")))
    assert sample.reward == 0.25
