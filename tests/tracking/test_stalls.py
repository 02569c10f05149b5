"""A plug-in that blocks the driver is named."""

import asyncio
import time

from miles import Sample
from miles.config.inputs import RewardConfig
from miles.rewards import Grader
from miles.tracking.stalls import naming_stalls


async def blocking(sample):
    await asyncio.sleep(0)
    deadline = time.monotonic() + 60
    while "has blocked the driver" not in sample.metadata["log"].text and time.monotonic() < deadline:
        time.sleep(0.01)
    return 1


def test_a_blocking_call_in_an_async_reward_is_named_while_it_blocks(miles_log):
    async def score(sample):
        with naming_stalls(0.05):
            async with Grader(RewardConfig(function=f"{__file__}:blocking")) as grader:
                await grader.score([sample])

    asyncio.run(score(Sample("", metadata={"log": miles_log})))
    assert f"reward.function={__file__}:blocking has blocked the driver" in miles_log.text
    assert f"{__file__}, line " in miles_log.text
