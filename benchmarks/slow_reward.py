"""A reward with a long tail, for benchmarks/pool_against_turns.py."""

import asyncio
import random

MEDIAN_S, SIGMA, LONGEST_S = 1.0, 1.0, 10.0


async def reward(sample):
    """A log-normal wait and a score, both drawn from the reply. So a sample takes equally long alone and in a pool."""
    draw = random.Random(f"{sample.epoch}/{sample.row}/{sample.index}/{sample.response_ids}")
    await asyncio.sleep(min(MEDIAN_S * draw.lognormvariate(0, SIGMA), LONGEST_S))
    return draw.random()
