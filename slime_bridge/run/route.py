"""SGLang's `/generate`, served by `RolloutContext.generate`: a call waits while the engines sleep, and is recorded."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import threading
from array import array
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import miles
from slime_bridge.run.body import BadRequest, Body, read_body, write_reply
from slime_bridge.run.calls import Call, CallLog, key_of
from slime_bridge.run.images import ImageTokens
from slime_bridge.run.loops import Loop, plugin_loop

R = TypeVar("R")

HOST = "127.0.0.1"
_LARGEST_BODY = 64 << 20
_BACKLOG = 4096
_BLOCKED_S = 600


@dataclass(eq=False)
class Scope:
    """One call of a plug-in. An episode's has its `context`, and the most tokens that a turn of it may have."""

    context: miles.RolloutContext | None = None
    budget: int = 0
    calls: CallLog = field(default_factory=lambda: CallLog(is_one_episodes=True))
    failure: Exception | None = None


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_is_evaluation: ContextVar[bool | None] = ContextVar("is_evaluation", default=None)
_holds_up_driver = ContextVar("holds_up_driver", default=False)


@contextlib.contextmanager
def calls_for(evaluation: bool) -> Iterator[None]:
    """A rollout function may leave a worker running, whose calls are for training even during an evaluation."""
    token = _is_evaluation.set(evaluation)
    try:
        yield
    finally:
        _is_evaluation.reset(token)


def call_and_block(flag: str, function: Callable[..., R], *args: Any) -> R:
    """For a plain function whose answer the driver needs at once. On a thread, it may run an event loop of its own."""
    outcome: concurrent.futures.Future[R] = concurrent.futures.Future()

    def call() -> None:
        _holds_up_driver.set(True)
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    if not concurrent.futures.wait([outcome], _BLOCKED_S).done:
        raise miles.MilesError(f"{flag} took over {_BLOCKED_S} s. The run waits for it, so it cannot call /generate.")
    return outcome.result()


class Route:
    """The `/generate` route, over HTTP and as a direct call.

    `calls` has those that came over HTTP or from a rollout function, and so belong to no known episode.
    """

    driver: Loop

    def __init__(self) -> None:
        self.calls = CallLog()
        self._context: miles.RolloutContext | None = None
        self._latest: dict[bool | None, miles.RolloutContext] = {}  # By whether it is an evaluation's.
        self._max_context: int | None = None
        self._image_tokens: ImageTokens | None = None
        self.round = 0
        self._repeats: collections.Counter[tuple[bool, int]] = collections.Counter()

    @functools.cached_property
    def port(self) -> int:
        """Starts the server, which lasts as long as the process."""
        return Loop.on_new_thread("slime-generate").wait_for(self._listen())

    @property
    def image_tokens(self) -> ImageTokens:
        if not self._image_tokens:
            raise miles.MilesError("The processor got an image before the first episode. Call it from a plug-in.")
        return self._image_tokens

    def serves(self, url: str) -> bool:
        parts = urlsplit(url)
        return "port" in vars(self) and (parts.netloc, parts.path) == (f"{HOST}:{self.port}", "/generate")

    def begin_round(self, number: int) -> None:
        if number != self.round:
            self.round, self._repeats = number, collections.Counter()

    @contextlib.contextmanager
    def serving(self, context: miles.RolloutContext, max_context: int | None) -> Iterator[None]:
        """On the driver's loop. Until it ends, `calls` forgets nothing that is new."""
        if not self._context or self.driver.loop is not asyncio.get_running_loop():
            self.driver, self._latest = Loop(asyncio.get_running_loop()), {}
        if not self._context or self._context.tokenizer is not context.tokenizer:
            self._image_tokens = ImageTokens(context)
        self._context, self._max_context = context, max_context
        self._latest[context.evaluation] = context
        self.calls.hold(owner := object())
        try:
            yield
        finally:
            self.calls.release(owner)

    async def run(self, scope: Scope, plugin: Callable[[], Awaitable[R]]) -> R:
        """Runs a plug-in. If the engines failed one of its calls, that is the outcome, whatever it made of it."""

        async def in_scope() -> R:
            _scope.set(scope)
            return await plugin()

        try:
            result = await plugin_loop().call(in_scope())
        except Exception:
            if not scope.failure:
                raise
        if scope.failure:
            raise scope.failure
        return result

    async def generate(self, payload: Any) -> dict[str, Any]:
        """From any loop."""
        if not self._context:
            raise BadRequest("/generate was called before the first episode. Call it from a plug-in's function.")
        if _holds_up_driver.get():
            raise BadRequest("A filter or a post-processing function cannot call /generate. Call it from the reward.")
        context = self._latest.get(_is_evaluation.get(), self._context)
        return await self.driver.call(self._generate(read_body(payload), _scope.get(), context))

    async def _generate(self, body: Body, scope: Scope | None, latest: miles.RolloutContext) -> dict[str, Any]:
        episode = scope and scope.context
        context = episode or latest
        ids = self._prompt_ids(body, context.tokenizer, scope)
        options = dict(body.options)
        if self._max_context:
            options["max_new_tokens"] = max(0, min(options["max_new_tokens"], self._max_context - len(ids)))
        has_episodes_seed = scope and episode and options["max_new_tokens"] <= scope.budget
        if options["seed"] is None and not has_episodes_seed:
            self._repeats[key := (context.evaluation, key_of(ids))] += 1
            options["seed"] = hash((self.round, *key, self._repeats[key]))
        log, turn = scope.calls if scope else self.calls, miles.Sample("", prompt_ids=ids, images=list(body.images))
        try:
            await context.generate(turn, **options)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        except miles.MilesError as error:
            if scope:
                scope.failure = error
            log.add(Call(array("i", ids), images=body.images, error=str(error)))
            raise
        log.add(Call(array("i", ids), turn.response_ids, turn.logprobs, turn.weight_versions, body.images))
        return write_reply(body, turn, context.tokenizer)

    def _prompt_ids(self, body: Body, tokenizer: Any, scope: Scope | None) -> list[int]:
        if not body.images:
            return list(tokenizer.encode(body.text)) if body.input_ids is None else body.input_ids
        try:
            if body.input_ids is None:
                return self.image_tokens.encode(tokenizer, body.text or "", body.images)
            if self.image_tokens.spare_pads(body.input_ids, body.images) < 0:
                raise ValueError("input_ids lack the tokens of image_data. Make them with GenerateState.processor.")
        except ValueError as error:
            raise BadRequest(f"/generate: {error}") from None
        except miles.MilesError as error:  # The model cannot see.
            if scope:
                scope.failure = error
            raise
        return body.input_ids

    async def _listen(self) -> int:
        from aiohttp import web

        async def handle(request: web.Request) -> web.Response:
            try:
                if "Origin" in request.headers:  # The route has no key, and a web page can post to loopback.
                    raise BadRequest("/generate is only for plug-ins.")
                return web.json_response(await self.generate(await request.json()))
            except (ValueError, miles.MilesError) as error:
                status = 400 if isinstance(error, ValueError) else 500
                return web.json_response({"error": {"message": str(error)}}, status=status)

        application = web.Application(client_max_size=_LARGEST_BODY)
        application.router.add_post("/generate", handle)
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, 0, backlog=_BACKLOG).start()
        return int(self._runner.addresses[0][1])


ROUTE = Route()
