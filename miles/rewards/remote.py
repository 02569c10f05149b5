"""The `remote` reward: a grader behind HTTP."""

import asyncio
import functools
import json
import random
from typing import Any

import aiohttp

from miles.rewards.scores import RewardFailure
from miles.sample import Sample

_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.5
_MAX_IN_FLIGHT = 256  # Each takes a file descriptor, of which a process often has 1,024.
_MAX_BODY_BYTES = 2**20


class _Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, problem: str, retry_after: str = "") -> None:
        super().__init__(problem)
        self.pause_s = int(retry_after) if retry_after.isdecimal() else 0


class RemoteReward:
    def __init__(self, url: str, token: str | None, timeout_s: float) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)

    async def __aenter__(self) -> "RemoteReward":
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None),
            json_serialize=functools.partial(json.dumps, default=str),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, sample: Sample) -> Any:
        """The grader's answer. Its time-out is a plain failure, since an outage must never become a score."""
        body = {name: getattr(sample, name) for name in ("prompt", "response", "label", "metadata", "status")}
        last = ""
        try:
            async with self._slots, asyncio.timeout(self._timeout_s):
                for attempt in range(1, _ATTEMPTS + 1):
                    try:
                        return await self._post(body)
                    except _Transient as error:
                        last = f" The last error: {error}"
                        if attempt < _ATTEMPTS:
                            backoff = _FIRST_PAUSE_S * 2**attempt * random.SystemRandom().uniform(0.25, 0.5)
                            await asyncio.sleep(max(backoff, error.pause_s))
        except TimeoutError:
            raise RewardFailure(f"got no score from reward.url in {self._timeout_s:g} s.{last}") from None
        raise RewardFailure(f"got no score from reward.url in {_ATTEMPTS} attempts.{last}")

    async def _post(self, body: dict[str, Any]) -> Any:
        data = b""
        try:
            # A redirect would take the sample to a host that the user did not name.
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    if len(data := data + chunk) > _MAX_BODY_BYTES:
                        raise RewardFailure("got an answer of over 1 MiB from reward.url.")
        except aiohttp.ClientError as error:
            raise _Transient(f"{type(error).__name__}: {error}") from None
        answer = f"HTTP {response.status}: {data[:200].decode(errors='replace')}"
        if response.status in (408, 429) or response.status >= 500:
            raise _Transient(answer, response.headers.get("Retry-After", ""))
        if response.status >= 300:
            raise RewardFailure(f"was refused by reward.url with {answer}")
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise RewardFailure(f"got an answer that is not JSON from reward.url, {answer}") from None
