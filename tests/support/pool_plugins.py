"""A reward that lets a test decide when a pool's jobs go on."""

import asyncio
import os


async def gated(sample):
    """From version GATE_VERSION on, waits for the file GATE_FILE. The driver stays alive, and its engines idle."""
    is_gated = max(sample.weight_versions) >= int(os.environ.get("GATE_VERSION", 1 << 30))
    while is_gated and not os.path.exists(os.environ["GATE_FILE"]):
        await asyncio.sleep(0.02)
    return sum((i + 1) * token for i, token in enumerate(sample.response_ids)) % 7 / 7
