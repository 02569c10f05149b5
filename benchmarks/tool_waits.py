"""An episode that waits on a slow tool, for benchmarks/async_against_sync.py."""

import asyncio
import random

MEDIAN_S, SIGMA, LONGEST_S = 0.3, 1.2, 10.0


async def episode(sample, context):
    """Two turns, with a log-normal wait between them. A sample waits equally long in either mode."""
    await context.generate(sample)
    wait = MEDIAN_S * random.Random(f"{sample.epoch}/{sample.row}/{sample.index}").lognormvariate(0, SIGMA)
    await asyncio.sleep(min(wait, LONGEST_S))
    sample.append_context([3])
    await context.generate(sample)
    return sample
