"""A grader behind HTTP: that of the `remote` reward, or a judge's server."""

import asyncio
import functools
import itertools
import json
import logging
import random
import time
from typing import Any, Self

import aiohttp

from miles.rewards.scores import BadReply, RewardError, RewardFailure
from miles.sample import Sample
from miles.secrecy import bearer, masked

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
_CRASHES_BEFORE_BLAME = 3
_REMIND_S = 30.0
_MAX_IN_FLIGHT = 256  # Each takes a file descriptor, of which a process often has 1,024.
_MAX_BODY_BYTES = 2**20
_ABOUT_THE_BODY = (400, 413, 422)


class _Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, problem: str, retry_after: str = "", status: int = 0) -> None:
        super().__init__(problem)
        self.status = status
        self.pause_s = int(retry_after) if retry_after.isdecimal() else 0


class _Outage:
    """Tells the user that the run is waiting, however many calls are."""

    def __init__(self, key: str, timeout_s: float) -> None:
        self._key, self._timeout_s, self._began, self._told = key, timeout_s, 0.0, 0.0

    def goes_on(self, cause: Exception) -> None:
        now = time.monotonic()
        if not self._told or now - self._told >= _REMIND_S:
            self._began, self._told = self._began or now, now
            log.warning("Waiting for %s, for up to reward.timeout_s=%g. It gives %s", self._key, self._timeout_s, cause)

    def ends(self) -> None:
        if self._began:
            log.info("%s answers again, after %.0f s.", self._key, time.monotonic() - self._began)
        self._began = 0.0


class Endpoint:
    """Posts JSON to the URL that the config's `key` names, and waits out its outages until each call's deadline."""

    def __init__(self, key: str, url: str, token: str | None, timeout_s: float, in_flight: int | None) -> None:
        self._key, self._url = key, url
        self._headers = bearer(token)
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(in_flight or _MAX_IN_FLIGHT)
        self._outage = _Outage(key, timeout_s)
        self._last_scored: dict[str, Any] | None = None

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None),
            json_serialize=functools.partial(json.dumps, default=str),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, body: dict[str, Any]) -> Any:
        """The grader's answer. Its time-out is no RewardTimeout, since an outage must never get `reward.on_timeout`."""
        last, crashes, loop = "", 0, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as deadline:
                for attempt in itertools.count(1):
                    try:
                        async with self._slots:  # The wait for its first turn is not the grader's time.
                            deadline.reschedule(deadline.when() or loop.time() + self._timeout_s)
                            return await self._attempt(body, may_blame=crashes >= _CRASHES_BEFORE_BLAME)
                    except _Transient as error:
                        last, crashes = f" The last error: {error}", crashes + 1 if error.status == 500 else 0
                        if attempt > 1:
                            self._outage.goes_on(error)
                        await asyncio.sleep(max(self._pause(attempt), error.pause_s))
        except TimeoutError:
            kind = RewardFailure if last else RewardError  # The reply may have hung it.
            raise kind(f"got no score from {self._key} in {self._timeout_s:g} s.{last}") from None

    def _pause(self, attempt: int) -> float:
        longest = min(_FIRST_PAUSE_S * 2 ** min(attempt - 1, 16), _LONGEST_PAUSE_S, self._timeout_s / 10)
        return float(longest * random.SystemRandom().uniform(0.5, 1))

    async def _attempt(self, body: dict[str, Any], *, may_blame: bool) -> Any:
        """A grader that crashes on one sample has no outage. It tells itself apart by scoring an earlier one again."""
        is_up = False
        try:
            if may_blame and self._last_scored:
                await self._post(self._last_scored)
                is_up = True
            answer = await self._post(body)
        except _Transient as error:
            if is_up and error.status == 500:
                raise BadReply(f"keeps failing on this sample alone: {self._key} gives {error}") from None
            raise
        self._last_scored = body
        self._outage.ends()
        return answer

    async def _post(self, body: dict[str, Any]) -> Any:
        data = b""
        try:
            # A redirect would take the sample to a host that the user did not name.
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    if len(data := data + chunk) > _MAX_BODY_BYTES:
                        raise RewardFailure(f"got an answer of over 1 MiB from {self._key}.")
        except aiohttp.ClientError as error:
            raise _Transient(f"{type(error).__name__}: {error}") from None
        answer = f"HTTP {response.status}: {masked(data.decode(errors='replace'))[:300]}"
        if response.status in (408, 429) or response.status >= 500:
            raise _Transient(answer, response.headers.get("Retry-After", ""), response.status)
        if response.status >= 300:
            kind = RewardError if response.status in _ABOUT_THE_BODY else RewardFailure
            raise kind(f"was refused by {self._key} with {answer}")
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise RewardFailure(f"got an answer that is not JSON from {self._key}, {answer}") from None


class RemoteReward(Endpoint):
    """The `remote` reward, whose grader is sent the sample's fields."""

    async def call(self, sample: Sample) -> Any:
        fields = ("prompt", "response", "label", "metadata", "status")
        return await self.ask({name: getattr(sample, name) for name in fields})
