"""Gives requests to engines, and holds them while none is serving."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from miles.engine.client import EngineLost
from miles.engine.clock import ServingClock
from miles.engine.engine import Engine
from miles.engine.queue import EngineQueue
from miles.engine.request import Request, RequestRefused, Route
from miles.engine.slots import Slot

# Each stream is a socket. Requests beyond the larger of these limits wait, and then go as one batch.
_MAX_STREAMS, _STREAMS_PER_ENGINE = 512, 4
_MAX_ENGINES_LOST = 5


class Generator(Protocol):
    """What a sampler asks for tokens: a `Router`, here or in the process that serves a shared base."""

    clock: ServingClock
    engine_count: int

    async def generate(self, request: Request) -> None: ...


class Router:
    """The load balancer for a job's engines: a group stays on one, and a new group goes to the emptiest."""

    def __init__(self, engines: Sequence[Engine], on_lost: Callable[[EngineQueue, EngineLost], None]) -> None:
        self.queues = [EngineQueue(engine, self._take_back) for engine in engines]
        self.engine_count, self.clock = len(engines), ServingClock()
        self.failure: BaseException | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._on_lost = on_lost
        self._on_call, self._pace = False, 1.0
        self._waiting: dict[Request, None] = {}
        self._scheduled = False

    async def generate(self, request: Request) -> None:
        """Returns when the request has all of its tokens. Cancelling it aborts it."""
        if self.failure:
            raise self.failure
        self._waiting[request] = None
        self._dispatch_soon()
        try:
            await request.done
        except asyncio.CancelledError:
            self._waiting.pop(request, None)
            self._changed()
            for queue in self.queues:
                queue.abort(request)
            raise

    def set_open(self, queue: EngineQueue, is_open: bool) -> None:
        queue.open = is_open
        self._dispatch_soon()

    def set_on_call(self, on_call: bool) -> None:
        """Whether a request would wake an engine. If so, deadlines run for as long as no request is waiting."""
        self._on_call = on_call
        self._changed()

    def set_share(self, share: float) -> None:
        """With this share of the engines that it could use, a job's deadlines run as much slower."""
        pace = 2.0 ** math.floor(math.log2(share)) if 0 < share < 1 else 1.0  # A change moves every deadline.
        if pace != self._pace:
            self._pace = pace
            self._changed()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def active_groups(self) -> int:
        """Those with a request that is waiting or in flight."""
        requests = itertools.chain(self._waiting, *(queue.attempts for queue in self.queues))
        return len({request.route for request in requests})

    def spread(self) -> None:
        """Moves whole groups, with their tokens, from the fullest engines to those that have just opened."""
        groups: dict[EngineQueue, dict[Route, list[Request]]] = {queue: {} for queue in self.queues if queue.open}
        for queue, own in groups.items():
            for request in queue.attempts:
                own.setdefault(request.route, []).append(request)
        counts = {queue: len(own) for queue, own in groups.items()}
        while counts:
            fullest, emptiest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
            if counts[fullest] - counts[emptiest] < 2:
                return
            route, requests = groups[fullest].popitem()  # The newest, which has the least to prefill again.
            route.engine = emptiest.engine.index
            counts[fullest] -= 1
            counts[emptiest] += 1
            for request in requests:
                fullest.abort(request)

    def fail(self, error: BaseException) -> None:
        """Ends every request, present and future, with an error that no engine can recover from."""
        self.failure = self.failure or error
        for request in [*self._waiting, *(request for queue in self.queues for request in queue.attempts)]:
            request.finish(self.failure)
        self._waiting.clear()

    def _take_back(self, queue: EngineQueue, requests: list[Request], failure: Exception | None) -> None:
        self._waiting |= dict.fromkeys(requests)
        if isinstance(failure, EngineLost):
            self._on_lost(queue, failure)
            for request in requests:
                request.engines_lost += 1
                if request.engines_lost >= _MAX_ENGINES_LOST:
                    request.finish(RequestRefused(f"{_MAX_ENGINES_LOST} engines died while they served this request."))
        elif failure:
            self.fail(failure)
        self._dispatch_soon()

    def _changed(self) -> None:
        runs = any(queue.open for queue in self.queues) or (self._on_call and not self._waiting)
        self.clock.run(self._pace * runs)
        self.on_change()

    def _dispatch_soon(self) -> None:
        """Requests made in the same turn of the event loop, such as a whole step's, travel together."""
        self._changed()
        if self._waiting and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._scheduled = False
        load = {queue: len(queue.attempts) for queue in self.queues if queue.open}
        limit = max(_MAX_STREAMS, _STREAMS_PER_ENGINE * len(self.queues))
        if not load or sum(len(queue.streams) for queue in self.queues) >= limit:
            return
        batches: dict[tuple[EngineQueue, bool, Slot | Request | None], list[Request]] = defaultdict(list)
        for request in sorted(self._waiting, key=lambda request: not request.urgent):
            if request.is_complete():
                request.finish()
            if request.done.done():
                continue
            route = request.route
            if route.engine is None or not self.queues[route.engine].open:
                route.engine = min(load, key=load.__getitem__).engine.index
            load[self.queues[route.engine]] += 1
            batches[self.queues[route.engine], request.urgent, request if request.alone else request.slot].append(
                request
            )
        self._waiting.clear()
        for (queue, urgent, _), requests in batches.items():
            queue.send(requests, urgent)
        self._changed()
