"""An engine with no server, for faults that a real one does not have on demand."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

from miles.engine.client import EngineLost
from miles.engine.pieces import Unpacker
from miles.engine.pool import EnginePool


class FakeEngine:
    """Its own client too. The token at position N is 10 + N % 50, and `script` overrides that."""

    url, depot = "fake", None

    def __init__(self, index, shared=False, timeout_s=30, delay=0.001):
        self.index, self.name, self.shared, self.log = index, f"engine-{index}", shared, "engine.log"
        self.setup, self.client = SimpleNamespace(timeout_s=timeout_s), self
        self.alive, self.version, self.starts, self.delay = False, None, 0, delay
        self.running = self.ignores_aborts = self.fails_to_start = False
        self.weights = 0
        self.served, self.aborted, self.active, self.script = [], set(), set(), {}

    async def start(self):
        self.starts += 1
        if self.fails_to_start:
            raise EngineLost(f"{self.name} exited as it started.")
        self.running, self.ignores_aborts, self.delay = True, False, self.delay if self.starts == 1 else 0.001

    async def stop(self, for_good=False):
        self.alive = self.running = False

    async def is_running(self):
        return self.running

    async def nothing(self, *_, **__):
        pass

    pause = unpause = release = resume = prefill = nothing

    def log_tail(self):
        return "The log's end."

    async def control(self, route, rid=None, abort_all=False):
        if not self.ignores_aborts:
            self.aborted |= self.active if abort_all else {rid}

    async def stream(self, attempts, urgent):
        self.served += [attempt.request for attempt in attempts]
        self.active |= {attempt.rid for attempt in attempts}
        left, unpackers, counts = list(attempts), {each: Unpacker() for each in attempts}, Counter()
        while left:
            await asyncio.sleep(self.delay)
            if not self.running:
                raise EngineLost(f"{self.name} dropped /generate.")
            for attempt in list(left):
                request = attempt.request
                position = len(request.prompt_ids) + len(request.ids)
                token = self.script.get(position, 10 + position % 50)
                reason = "abort" if attempt.rid in self.aborted else "length" if request.remaining == 1 else None
                reason = "stop" if token in request.sampling.stop_token_ids else reason
                if reason:
                    left.remove(attempt)
                meta = {"finish_reason": reason and {"type": reason}, "weight_version": str(self.weights)}
                counts[attempt] += 1
                meta |= {"completion_tokens": counts[attempt], "output_token_logprobs": [[-1.0, token, None]]}
                meta |= {"output_token_sampling_mask": [[token]], "output_token_sampling_logprobs": [0.0]}
                chunk = {"index": attempts.index(attempt), "output_ids": [token], "meta_info": meta}
                yield [unpackers[attempt].piece(chunk)]


@asynccontextmanager
async def fake_pool(*engines, max_restarts=3):
    pool = EnginePool(engines, max_restarts)

    async def restore(engine):
        engine.alive, engine.version = True, 0
        await pool.open([] if engine.shared else [engine])

    await pool.start(restore)
    try:
        yield pool
    finally:
        await pool.stop()
