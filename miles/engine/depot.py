"""A worker beside some of a large job's engines, which takes the driver's place in their traffic.

It keeps whole replies' tokens, for the ranks to fetch, and makes the engines' control calls.
"""

import asyncio
import contextlib
import hmac
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import aiohttp
import msgspec
import numpy as np
from aiohttp import web

from miles.engine.call import Call, engine_session, json_headers
from miles.engine.pieces import Piece, Receipt, framed, read_frames
from miles.secrecy import bearer

LIMITS = "stored_up_to"  # In a /generate body: for each request, the most tokens of its reply, or null to pass it on.
ENGINE_URL, ENGINE_KEY = "X-Engine-Url", "X-Engine-Key"
_OPENING_BYTES = 64 * 4  # Enough ids for the driver to tell which replies share a prefix worth having.

Shelf = dict[str, tuple[bytes, bytes]]  # Ids and log-probabilities, by the id of their request.


class _Batch(msgspec.Struct):
    """What a depot reads of a /generate body."""

    rid: list[str]
    limits: list[int | None] = msgspec.field(name=LIMITS)


class Sorter:
    """Holds one stream's pieces back. A reply that ends well goes on the shelf, and any other on to the driver."""

    def __init__(self, rids: Sequence[str], limits: Sequence[int | None], shelf: Shelf) -> None:
        self._rids, self._limits, self._shelf = rids, limits, shelf
        self._held: dict[int, list[Piece]] = {index: [] for index, limit in enumerate(limits) if limit is not None}

    def passed(self, pieces: Iterable[Piece]) -> list[Piece]:
        found = []
        for piece in pieces:
            if piece.index not in self._held:
                found.append(piece)
                continue
            self._held[piece.index].append(piece)
            if piece.reason or piece.is_misaligned:
                own = self._held.pop(piece.index)
                found += [self._shelved(own)] if self._is_whole(own) else own
        return found

    def rest(self) -> list[Piece]:
        """Once the stream has broken, so that its requests keep their tokens."""
        held, self._held = self._held, {}
        return [piece for own in held.values() for piece in own]

    def _is_whole(self, pieces: list[Piece]) -> bool:
        last, length = pieces[-1], sum(len(piece.ids) for piece in pieces) // 4
        reason, limit = last.reason or {}, self._limits[last.index] or 0
        has_ended = length <= limit if reason.get("type") == "stop" else length == limit
        return bool(last.text and last.text[0] == length and has_ended)

    def _shelved(self, pieces: list[Piece]) -> Piece:
        last = pieces[-1]
        ids, logprobs = b"".join(piece.ids for piece in pieces), b"".join(piece.logprobs for piece in pieces)
        self._shelf[self._rids[last.index]] = ids, logprobs
        surprise, last_id = -float(np.frombuffer(logprobs).sum()), int(np.frombuffer(ids, np.int32)[-1])
        versions = sorted({version for piece in pieces for version in piece.versions})
        receipt = Receipt(len(ids) // 4, surprise, ids[:_OPENING_BYTES], last_id)
        return Piece(last.index, versions=versions, reason=last.reason, text=last.text, receipt=receipt)


class Depot:
    """The worker. Its HTTP server has a thread of its own, and every route needs `key`."""

    def __init__(self, host: str, key: str) -> None:
        self.shelf: Shelf = {}
        self._authorization, self._port = bearer(key)["Authorization"].encode(), Future[int]()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(host)], daemon=True)
        self._thread.start()

    def port(self) -> int:
        return self._port.result()

    def forget(self, before: str, kept: Collection[str]) -> None:
        """The replies of requests older than `before`, but for those that are `kept`."""
        for name in list(self.shelf):
            if name < before and name not in kept:
                del self.shelf[name]

    def close(self) -> None:
        if not self._port.exception():
            self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    async def _serve(self, host: str) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(middlewares=[self._with_key], client_max_size=1 << 32)
        routes = {"/generate": self._generate, "/controls": self._controls, "/tokens": self._tokens}
        app.add_routes(web.post(path, handler) for path, handler in routes.items())
        # A driver that hangs up ends the engine's stream too, which aborts its requests.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        async with engine_session() as session:
            self._session = session
            await runner.setup()
            try:
                await web.TCPSite(runner, host, 0, backlog=4096).start()  # Every rank may call at once.
                self._port.set_result(runner.addresses[0][1])
                await self._closed.wait()
            except OSError as error:
                self._port.set_exception(error)
            finally:
                await runner.cleanup()

    @web.middleware
    async def _with_key(self, request: web.Request, handler: Any) -> Any:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        """A stream that the engine breaks off ends cleanly here. The driver can then tell whose death it was."""
        body, url, key = await request.read(), request.headers[ENGINE_URL], request.headers[ENGINE_KEY]
        batch = msgspec.json.decode(body, type=_Batch)
        sorter, response = Sorter(batch.rid, batch.limits, self.shelf), web.StreamResponse()
        try:
            upstream = await self._session.post(f"{url}/generate", data=body, headers=json_headers(key))
        except aiohttp.ClientError as error:
            return web.Response(status=502, text=type(error).__name__)
        async with upstream:
            if not upstream.ok:
                return web.Response(status=upstream.status, text=await upstream.text())
            await response.prepare(request)
            with contextlib.suppress(aiohttp.ClientError):
                async for frame in read_frames(upstream.content.readexactly):
                    if isinstance(frame, str):
                        await response.write(framed(sorter.rest()) + framed(frame))
                    else:  # An empty one still shows that the engine is at work.
                        await response.write(framed(sorter.passed(frame)))
        with contextlib.suppress(ConnectionError):
            await response.write(framed(sorter.rest()))
        return response

    async def _controls(self, request: web.Request) -> web.Response:
        controls = msgspec.json.decode(await request.read(), type=list[Call])
        answers = await asyncio.gather(*(call.make(self._session) for call in controls))
        return web.Response(body=msgspec.json.encode(answers))

    async def _tokens(self, request: web.Request) -> web.Response:
        try:
            return web.Response(body=b"".join(part for name in await request.json() for part in self.shelf[name]))
        except KeyError:
            raise web.HTTPNotFound from None
