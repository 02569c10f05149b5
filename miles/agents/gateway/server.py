"""The HTTP server that agents take for their model's API. It samples from the policy and records every call."""

import asyncio
import functools
import hashlib
import json
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import msgspec
from aiohttp import web

from miles.agents.gateway import anthropic_api, images, openai_api, responses_api
from miles.agents.gateway.asking import Asked
from miles.agents.gateway.session import Session
from miles.agents.program import MODEL
from miles.chat.codec import Answer, Chat, Refusal
from miles.chat.parsing import load_parsers
from miles.engine.request import RequestRefused
from miles.image import marked_in
from miles.sample import Sample, Status

MAX_BODY_BYTES = 2**24
_KEEP_ALIVE_S = 10.0
_FINAL = {"x-should-retry": "false"}  # Both official clients obey it.

log = logging.getLogger(__name__)

_Work = Callable[[web.Request, ModuleType, Session], Awaitable[web.StreamResponse]]


class Gateway:
    """The server that answers agents' calls. Each running attempt has a key to it."""

    url: str

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._sessions: dict[bytes, Session] = {}
        self._has_warned = False

    @asynccontextmanager
    async def serving(self, host: str) -> AsyncIterator[None]:
        await load_parsers()
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        routes: list[tuple[str, str, ModuleType, _Work]] = [
            ("POST", "/v1/chat/completions", openai_api, self._complete),
            ("POST", "/v1/messages", anthropic_api, self._complete),
            ("POST", "/v1/messages/count_tokens", anthropic_api, self._count),
            ("POST", "/v1/responses", responses_api, self._complete),
            ("POST", "/v1/responses/input_tokens", responses_api, self._count),
            ("GET", "/v1/models", openai_api, _list_models),
            ("GET", "/v1/models/{name:.+}", openai_api, _show_model),
            ("GET", "/metadata", openai_api, _show_metadata),
            ("*", "/{rest:.*}", anthropic_api, _not_found),  # OpenAI's clients read this shape too.
        ]
        for method, path, api, work in routes:
            app.router.add_route(method, path, self._guarded(api, work))
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, 0, backlog=4096).start()
            self.url = f"http://{host}:{runner.addresses[0][1]}"
            yield
        finally:
            await runner.cleanup()

    @asynccontextmanager
    async def admitting(self, session: Session) -> AsyncIterator[str]:
        """A key for the session. At the end it is revoked, and calls that are still under way are aborted."""
        key = f"sk-{secrets.token_urlsafe(32)}"
        self._sessions[_hashed(key)] = session
        try:
            yield key
        finally:
            del self._sessions[_hashed(key)]
            session.is_open = False
            session.gave_up |= bool(session.calls)
            for call in session.calls:
                call.cancel()
            if session.calls:
                await asyncio.wait(session.calls)

    def _guarded(self, api: ModuleType, work: _Work) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            keys = request.headers.get("x-api-key", ""), request.headers.get("authorization", "").rpartition(" ")[2]
            session = next(filter(None, (self._sessions.get(_hashed(key)) for key in keys)), None)
            try:
                if not session:
                    raise Refusal("This key belongs to no running attempt.", 401, "invalid_api_key")
                with _refusing_on_errors():
                    response = await work(request, api, session)
            except Refusal as refusal:
                if session:
                    session.note_refusal(refusal, asked_for_reply=work == self._complete)
                if refusal.param and not self._has_warned:  # An agent may swallow it.
                    self._has_warned = True
                    log.warning("The gateway has refused a call, and will not log later ones: %.500s", refusal)
                response = web.json_response(api.error(refusal), status=refusal.status, headers=_FINAL)
            response.force_close()  # A sandbox may hold only so many connections, so none is left idle.
            return response

        return handle

    async def _encode(self, question: Asked, session: Session) -> Sample:
        """A sample that has the call's context."""

        def encoded() -> Sample:
            parts = self._chat.render(question)
            ids = self._chat.tokens(parts, session.images, remembered=session.remembered)
            return Sample("", prompt_ids=ids, images=marked_in("".join(parts), session.images))

        return await asyncio.to_thread(encoded)

    async def _count(self, request: web.Request, api: ModuleType, session: Session) -> web.StreamResponse:
        async with session.room:
            context = await self._encode(await _read(request, api, session), session)
        return web.json_response({"input_tokens": len(context.prompt_ids)})

    async def _complete(self, request: web.Request, api: ModuleType, session: Session) -> web.StreamResponse:
        async with session.room:
            question = await _read(request, api, session)
            reply = await self._encode(question, session)
            _admit(session, api, reply.prompt_ids)
            call = asyncio.create_task(self._answer(session, api.NAME, question, reply))
            session.calls.add(call)
            call.add_done_callback(session.calls.discard)
            try:
                return await _reply(request, api, question, call)
            finally:
                if call.cancel():  # The client has gone.
                    session.gave_up = True

    async def _answer(self, session: Session, api: str, question: Asked, reply: Sample) -> Answer:
        sampler, context = session.sampler, reply.prompt_ids
        if question.max_tokens == 0:  # Anthropic's way to fill a cache. Nothing is sampled, so it is no turn.
            session.turns_left += 1
            return Answer("", "", [], "length", None, len(context), 0)
        try:
            await sampler.generate(session.episode, reply, question.max_tokens, question.stop)
            ids, cut = reply.response_ids, reply.status is Status.TRUNCATED
            ended = ids[-1] in sampler.sampling.stop_token_ids
            answer = self._chat.decode(question, context, ids, ended=ended, cut=cut)
            if question.wants_logprobs:
                texts = [sampler.tokenizer.decode([each]) for each in ids[: len(ids) - ended]]
                answer = replace(answer, logprobs=list(zip(texts, reply.logprobs, strict=False)))
        except asyncio.CancelledError:
            session.turns_left += 1
            raise
        except Exception as error:
            session.failure = str(error)
            session.fatal = session.fatal or (None if isinstance(error, RequestRefused) else error)
            raise Refusal("The model's engine has failed.", 500) from None
        session.trace.add(api, answer.finish, reply)
        session.messages = [*question.messages, answer.message]
        session.tool_calls += len(answer.tool_calls)
        session.ending, session.unserved, session.gave_up = None, None, False
        return answer


@contextmanager
def _refusing_on_errors() -> Iterator[None]:
    try:
        yield
    except (Refusal, ConnectionError, web.RequestPayloadError):
        raise
    except Exception as error:
        log.exception("The gateway has failed at a call.")
        raise Refusal(f"The gateway has failed: {error!r:.500}", 500, "server_error") from None


def _admit(session: Session, api: ModuleType, context: list[int]) -> None:
    if not session.is_open:
        raise Refusal("This attempt has ended.", 401, "invalid_api_key")
    if session.turns_left < 1:
        session.ending = "max_turns"
        raise Refusal("This attempt has used all of its calls (agent.max_turns).")
    if len(context) > (limit := session.sampler.max_input):
        session.ending = "context_overflow"
        raise api.too_long(len(context), limit)
    if not session.sampler.can_read(context):
        raise Refusal("These messages have no token, or one that the model lacks.")
    session.turns_left -= 1


async def _read(request: web.Request, api: ModuleType, session: Session) -> Asked:
    too_large = Refusal(f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB.", 413, "request_too_large")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        read = functools.partial(api.read, msgspec.json.decode(await request.read()), session.stored)
        with images.receiving(session.sampler.tower, session.images):  # Decoding them would hold up other attempts.
            question: Asked = await asyncio.to_thread(read) if session.sampler.tower else read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"The request is not understood: {error}") from None
    return question


async def _reply(
    request: web.Request, api: ModuleType, question: Asked, call: asyncio.Task[Answer]
) -> web.StreamResponse:
    """A reply is sent once it is whole, since only then can it be parsed.

    Meanwhile bytes that mean nothing keep the client's read timeout from running out, however long the engines sleep.
    """
    if not question.stream and (await asyncio.wait([call], timeout=_KEEP_ALIVE_S))[0]:
        return web.json_response(api.whole(question, call.result()))
    response = web.StreamResponse(
        headers={"content-type": "text/event-stream" if question.stream else "application/json"}
    )
    response.force_close()
    with suppress(ConnectionError):
        await response.prepare(request)
        while (await asyncio.wait([call], timeout=_KEEP_ALIVE_S))[1]:
            await response.write((api.KEEP_ALIVE if question.stream else " ").encode())
        try:
            answer = call.result()
            text = (
                "".join(api.streamed(question, answer)) if question.stream else json.dumps(api.whole(question, answer))
            )
        except Refusal as refusal:
            # The status has gone out. The attempt has failed, whatever the client makes of this.
            text = api.streamed_error(refusal) if question.stream else json.dumps(api.error(refusal))
        await response.write_eof(text.encode())
    return response


async def _list_models(*_: object) -> web.StreamResponse:
    listing = {"object": "list", "has_more": False, "first_id": MODEL, "last_id": MODEL}
    return web.json_response(listing | {"data": [_model(MODEL)]})


async def _show_model(request: web.Request, *_: object) -> web.StreamResponse:
    """A call may name any model, and gets the policy."""
    return web.json_response(_model(request.match_info["name"]))


def _model(name: str) -> dict[str, Any]:
    """With the fields of both makers."""
    anthropics = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, "object": "model", "created": 0, "owned_by": ""} | anthropics


async def _show_metadata(_: web.Request, __: ModuleType, session: Session) -> web.StreamResponse:
    shown = await asyncio.to_thread(session.metadata)
    return web.Response(body=msgspec.json.encode(shown, enc_hook=str), content_type="application/json")


async def _not_found(request: web.Request, *_: object) -> web.StreamResponse:
    routes = "/v1/chat/completions, /v1/responses or /v1/messages"
    is_call = request.method == "POST" and request.path.startswith("/v1/")  # Clients also probe for other routes.
    code = "unknown_url" if is_call else None
    raise Refusal(f"There is no {request.method} {request.path[:100]}. Post to {routes}.", 404, code)


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
