"""OpenEnv's WebSocket protocol, as its release 0.10.0 speaks it. A socket is one episode, and is never reopened."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from miles.config.openenv import OpenEnvConfig
from miles.engine.clock import ServingClock
from miles.secrecy import bearer

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 100 * 2**20  # As in OpenEnv's own client.
_PAUSE_S, _CLOSE_S = 0.25, 5.0
_SHOWN = 1000
_BUSY_STATUSES = (429, 502, 503, 504)


class SessionFailure(Exception):
    """The server gave no observation."""


class Unavailable(SessionFailure):
    """It has no session to give for now: it is full, or nothing answers."""


class Full(Unavailable):
    """All of its sessions are taken."""


class Unanswered(SessionFailure):
    """It met a message with an error or with silence. Either the message or the server may be at fault."""


class Invalid(Unanswered):
    """A message does not fit its schema."""


@dataclass(frozen=True)
class Step:
    """The answer to a reset or an action."""

    observation: dict[str, Any]
    reward: float | None
    done: bool


class Session:
    """One instance of the environment. `first` is the answer to its reset."""

    first: Step

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, timeout_s: float) -> None:
        self._socket, self._timeout_s, self._is_idle = socket, timeout_s, True
        self._received: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: dict[str, Any]) -> Step:
        self._is_idle = False
        try:
            async with asyncio.timeout(self._timeout_s):
                with suppress(aiohttp.ClientError, OSError):  # A server that closes may have said why.
                    await self._socket.send_json({"type": kind, "data": data})
                text = await self._received.get()
        except TimeoutError:
            raise Unanswered(f"The {kind} took longer than openenv.timeout_s={self._timeout_s:g}.") from None
        if text is None:
            raise SessionFailure(f"The server dropped the socket before it answered a {kind}.")
        self._is_idle = True
        return _read_step(kind, data, text)

    async def close(self) -> None:
        """The server frees the session before it closes its end, so waiting for that spares the next one a refusal."""
        try:
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_CLOSE_S):
                    await self._socket.send_json({"type": "close"})
                    if self._is_idle:
                        await self._reader
        finally:
            self._reader.cancel()

    async def _read(self) -> None:
        """aiohttp answers pings only while it is read, and a server drops a socket that leaves one for 20 s."""
        try:
            with suppress(aiohttp.ClientError, OSError):
                while (message := await self._socket.receive()).type is aiohttp.WSMsgType.TEXT:
                    self._received.put_nowait(message.data)
        finally:
            self._received.put_nowait(None)


class Server:
    """Opens sessions on one server, and lines up those for which it has no room."""

    def __init__(self, config: OpenEnvConfig) -> None:
        self._config = config
        parts = urlsplit(config.url or "")
        self._url = parts._replace(path=f"{parts.path.rstrip('/').removesuffix('/ws')}/ws").geturl()
        self._line = asyncio.Lock()
        self._chances = asyncio.Semaphore(0)  # For those in line to try again at once.
        self._open = self._ended = 0
        self._told: set[type] = set()

    @asynccontextmanager
    async def session(self, reset: dict[str, Any], clock: ServingClock) -> AsyncIterator[Session]:
        """Waits for room. Whoever holds a session must not wait for another, since the server may have only one."""
        async with AsyncExitStack() as stack:
            session = await self._wait_for_room(stack, reset, clock)
            self._open += 1
            self._give_chance()
            try:
                yield session
            finally:
                self._open, self._ended = self._open - 1, self._ended + 1
        self._give_chance()

    @asynccontextmanager
    async def session_now(self, reset: dict[str, Any]) -> AsyncIterator[Session]:
        config, redirects = self._config, aiohttp.TraceConfig()
        redirects.on_request_redirect.append(_refuse_redirect)
        headers = bearer(config.token)
        async with aiohttp.ClientSession(headers=headers, trace_configs=[redirects]) as client:
            try:
                async with asyncio.timeout(config.timeout_s):
                    socket = await client.ws_connect(self._url, max_msg_size=_MAX_MESSAGE_BYTES)
            except aiohttp.ClientResponseError as error:
                kind = Unavailable if error.status in _BUSY_STATUSES else SessionFailure
                raise kind(f"The server answers a WebSocket at /ws with status {error.status}.") from None
            except (aiohttp.ClientError, OSError) as error:
                raise Unavailable(f"The server cannot be reached: {str(error) or 'it is silent'}.") from None
            session = Session(socket, config.timeout_s)
            try:
                session.first = await session.ask("reset", reset)
                yield session
            finally:
                await session.close()

    async def _wait_for_room(self, stack: AsyncExitStack, reset: dict[str, Any], clock: ServingClock) -> Session:
        """A wait behind the run's own episodes goes on, because each of those has a deadline."""
        cause = "It has given no answer yet."
        while True:
            ended = self._ended
            with suppress(TimeoutError):
                async with clock.timeout(self._config.wait_s):
                    if self._line.locked():
                        await self._stand_in_line()
                    while True:
                        try:
                            return await stack.enter_async_context(self.session_now(reset))
                        except Unavailable as refusal:
                            cause = self._tell(refusal)
                        await self._stand_in_line()
            if not self._open and ended == self._ended:
                raise Unavailable(f"No session came free within openenv.wait_s={self._config.wait_s:g}. {cause}")

    async def _stand_in_line(self) -> None:
        """Only its head watches the time, so a thousand that wait ask no more often than one."""
        async with self._line:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAUSE_S):
                    await self._chances.acquire()

    def _give_chance(self) -> None:
        if self._line.locked():
            self._chances.release()

    def _tell(self, refusal: Unavailable) -> str:
        if type(refusal) not in self._told:
            self._told.add(type(refusal))
            log.warning("Episodes wait for openenv.url. %s", refusal)
        return str(refusal)


async def _refuse_redirect(_client: object, _context: object, event: aiohttp.TraceRequestRedirectParams) -> None:
    event.response.close()
    raise SessionFailure(
        f"The server redirects to {event.response.headers.get('Location')}. Name that, if it is right."
    )


def _is_about(sent: dict[str, Any], errors: list[dict[str, Any]]) -> bool:
    """An environment that makes a bad observation gets the same code as a bad action does."""
    return all(each.get("input") == sent or next(iter(each.get("loc", ())), None) in sent for each in errors)


def _read_step(kind: str, sent: dict[str, Any], text: str) -> Step:
    try:
        message = json.loads(text)
    except ValueError:
        message = None
    match message:
        case {"type": "observation", "data": {"observation": dict(observation), "done": bool(done)} as data}:
            if isinstance(reward := data.get("reward"), int | float | None):
                return Step(observation, None if reward is None else float(reward), done)
        case {"type": "error", "data": {"code": "CAPACITY_REACHED", "message": said}}:
            raise Full(f"The server is full: {said} Its max_concurrent_envs sets how many play at once.")
        case {"type": "error", "data": {"code": "VALIDATION_ERROR", "errors": list(errors)}}:
            failure = Invalid if _is_about(sent, errors) else Unanswered
            raise failure(f"The server met the {kind} with VALIDATION_ERROR: {errors!s:.{_SHOWN}}")
        case {"type": "error", "data": {"code": code, "message": said}}:
            raise Unanswered(f"The server met the {kind} with {code}: {said!s:.{_SHOWN}}")
    raise SessionFailure(f"The server's answer to a {kind} is not OpenEnv's: {text[:_SHOWN]}")
