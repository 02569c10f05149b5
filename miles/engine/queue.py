"""The requests that are on one engine."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence

from miles.engine.client import EngineLost
from miles.engine.engine import Engine
from miles.engine.request import Attempt, Prefix, Request, RequestRefused
from miles.errors import MilesError

_ABORT_AGAIN_S = 0.25
_WORTH_A_PASS = 48  # Tokens saved. A forward pass costs about this many, however few it has.
_numbers = itertools.count()


def _new_rid() -> str:
    return f"{next(_numbers):012x}"  # Of one length, because SGLang aborts by prefix.


def oldest_in_flight(queues: Sequence["EngineQueue"]) -> str:
    """No request with a lower id will bring another token."""
    return min((attempt.rid for queue in queues for attempt in queue.attempts.values()), default=_new_rid())


def shared_prefixes(requests: Sequence[Request]) -> list[list[Prefix]]:
    """What to prefill, in rounds, so that a batch computes nothing twice: its system prompt, then its groups'.

    A request always computes its last token, and a recurrent state can be reused only from where a request ended.
    """
    counts = collections.Counter((tuple(each.prompt_ids[:-1]), each.images) for each in requests)
    texts = [ids[: images[0].starts[0]] if images else ids for ids, images in counts]
    first, last = min(texts), max(texts)
    common = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    whole = [(ids, images) for ids, images in counts if ids and all(each.stop <= len(ids) for each in images)]
    system: list[Prefix] = [(first[:common], ())] if common * (len(counts) - 1) >= _WORTH_A_PASS else []
    return [each for each in (system, [prefix for prefix in whole if counts[prefix] > 1]) if each]


class EngineQueue:
    """The requests in flight on one engine.

    `give_back` takes the requests that leave unfinished, and the error that drove them out, if any.
    """

    def __init__(
        self, engine: Engine, give_back: Callable[["EngineQueue", list[Request], Exception | None], None]
    ) -> None:
        self.engine = engine
        self.open = False
        self.attempts: dict[Request, Attempt] = {}
        self.streams: set[asyncio.Task[None]] = set()
        self.last_heard = time.monotonic()
        self.has_replied = False
        self.on_work: Callable[[bool], None] = lambda is_busy: None
        self._give_back = give_back
        self._aborts: set[asyncio.Task[None]] = set()

    def send(self, requests: Sequence[Request], urgent: bool) -> None:
        """They are of one adapter."""
        assert self.engine.version is not None, "an engine serves only at a confirmed version"
        if not self.attempts:
            self.last_heard = time.monotonic()
            self.on_work(True)
        attempts = [Attempt(request, _new_rid(), self.engine.version) for request in requests]
        self.attempts |= {attempt.request: attempt for attempt in attempts}
        self.streams.add(asyncio.create_task(self._serve(attempts, urgent)))

    def abort(self, request: Request) -> None:
        if attempt := self.attempts.get(request):
            task = asyncio.create_task(self._abort(attempt.rid))
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    async def drain(self, timeout_s: float) -> None:
        """Closes admission and gets every request back, with the tokens sampled so far."""
        self.open = False
        deadline = time.monotonic() + timeout_s
        while self.streams:
            if time.monotonic() > deadline:
                rids = ", ".join(attempt.rid for attempt in itertools.islice(self.attempts.values(), 3))
                raise EngineLost(f"{self.engine.name} ignored the abort of request {rids} for {timeout_s:g} s.")
            # More than once: a request that is still on its way is not aborted.
            await self.engine.client.control("/abort_request", abort_all=True)
            if self.streams:
                await asyncio.wait(self.streams, timeout=_ABORT_AGAIN_S)

    async def cancel(self) -> None:
        self.open = False
        await asyncio.sleep(0)  # A task that is cancelled before its first step would skip its `finally`.
        tasks = self.streams | self._aborts
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _abort(self, rid: str) -> None:
        with contextlib.suppress(MilesError):
            await self.engine.client.control("/abort_request", rid=rid)

    async def _serve(self, attempts: list[Attempt], urgent: bool) -> None:
        failure = None
        try:
            await self._prefill_shared_prompts(attempts, urgent)
            staying = [each for each in attempts if each.request.route.engine in (None, self.engine.index)]
            if len(staying) < len(attempts):  # Their groups were moved to an engine that woke meanwhile.
                self._leave(list(set(attempts).difference(staying)), None)
            if self.open and (wanted := [attempt for attempt in staying if not attempt.request.done.done()]):
                await self._stream(wanted, urgent)
        except RequestRefused as error:
            held = [attempt.request for attempt in self._still_here(attempts)]
            for request in held:  # SGLang refuses a batch for one of its requests, so each tries again alone.
                request.alone = True
            if len(attempts) == 1 and held:
                held[0].finish(error)
        except Exception as error:
            failure = error
        finally:
            self.streams.discard(asyncio.current_task())
            self._leave(self._still_here(attempts), failure)

    async def _prefill_shared_prompts(self, attempts: list[Attempt], urgent: bool) -> None:
        for prompts in shared_prefixes([attempt.request for attempt in attempts]):
            await self.engine.client.prefill(prompts, [_new_rid() for _ in prompts], urgent, attempts[0].cache_key)
            self.last_heard = time.monotonic()

    async def _stream(self, attempts: list[Attempt], urgent: bool) -> None:
        client = self.engine.client
        async with contextlib.aclosing(client.stream(attempts, urgent)) as frames:
            async for pieces in frames:
                self.last_heard = time.monotonic()
                for piece in pieces:
                    attempt = attempts[piece.index]
                    if piece.receipt and client.depot and not attempt.request.done.done():
                        attempt.request.stored = client.depot.stored(attempt.rid, attempt.version, piece.receipt)
                    if attempt.receive(piece):
                        self.has_replied = True
                        self._leave([attempt], None)
        if self._still_here(attempts):
            raise EngineLost(f"{self.engine.name} ended a stream before its replies.")

    def _still_here(self, attempts: list[Attempt]) -> list[Attempt]:
        return [attempt for attempt in attempts if self.attempts.get(attempt.request) is attempt]

    def _leave(self, attempts: list[Attempt], failure: Exception | None) -> None:
        for attempt in attempts:
            del self.attempts[attempt.request]
        if not self.attempts:
            self.on_work(False)
        self._give_back(self, [attempt.request for attempt in attempts if not attempt.request.done.done()], failure)
