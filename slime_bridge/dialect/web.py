"""slime's HTTP calls. They try again after any error, where miles' own `remote` reward gives up on a refusal."""

import asyncio
import functools
import json
import logging
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from slime_bridge.run.loops import Loop
from slime_bridge.run.route import ROUTE

log = logging.getLogger("miles.slime_bridge")

_PAUSE_S = 1.0
_REWARD_PAUSES = (1, 2, 4, 8, 16, 30, 30, 30, 30)  # In pauses, between its 10 tries.
_REWARD_TIMEOUT_S = 120
_REWARD_CONNECTIONS = 64

_warn_once = functools.cache(log.warning)


async def post(url: str, payload: Any, max_retries: int = 60, headers: dict[str, str] | None = None) -> Any:
    if ROUTE.serves(url):  # Without HTTP, the call keeps its episode's seed, and its place in the step's batch.
        return await ROUTE.generate(payload)
    send = functools.partial(_request, "POST", url, json=payload or {}, headers=headers)
    return _json_or_text(await _retried(send, [_PAUSE_S] * (max_retries - 1), url))


async def get(url: str) -> Any:
    return _json_or_text(await _request("GET", url))


async def remote_reward(url: str, body: dict[str, Any]) -> Any:
    loop, connections = _reward_loop()

    async def ask() -> Any:
        async with connections:
            return json.loads(await _request("POST", url, _REWARD_TIMEOUT_S, json=body))

    pauses = [(each + random.SystemRandom().random()) * _PAUSE_S for each in _REWARD_PAUSES]
    return await loop.call(_retried(ask, pauses, url))


@functools.cache
def _reward_loop() -> tuple[Loop, asyncio.Semaphore]:
    """Rollout functions may run loops of their own, and all share the connections."""
    return Loop.on_new_thread("slime-remote-reward"), asyncio.Semaphore(_REWARD_CONNECTIONS)


async def _retried(send: Callable[[], Awaitable[Any]], pauses: Iterable[float], url: str) -> Any:
    import aiohttp

    for pause in pauses:
        try:
            return await send()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = getattr(error, "status", type(error).__name__)
            _warn_once("A call to %s failed (%s), and is tried again.", urlsplit(url).hostname, cause)
        await asyncio.sleep(pause)
    return await send()


async def _request(method: str, url: str, timeout_s: float | None = None, **options: Any) -> str:
    """A redirect is an error. It would take the sample to a host that the user did not name."""
    import aiohttp

    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout_s)) as session,
        session.request(method, url, allow_redirects=False, **options) as response,
    ):
        if response.status >= 300:
            raise aiohttp.ClientResponseError(
                response.request_info, (), status=response.status, message=response.reason or ""
            )
        return await response.text()


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
