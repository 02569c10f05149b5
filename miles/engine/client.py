"""The routes of SGLang 0.5.23 that miles uses."""

import json
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import aiohttp
import msgspec

from miles.engine.call import TIMED_OUT, Call, engine_session, json_headers
from miles.engine.depot import ENGINE_KEY, ENGINE_URL, LIMITS
from miles.engine.depot_client import DepotClient
from miles.engine.pieces import REPLY_STARTS, Piece, read_frames
from miles.engine.request import Attempt, Prefix, RequestRefused, image_parameters
from miles.engine.worker import Keys
from miles.errors import MilesError, WorkerUnreachable


class EngineLost(WorkerUnreachable):
    """An engine died, or stopped answering."""


class EngineClient:
    """An HTTP client for one SGLang server. In a large job, control calls and whole replies go by way of a depot."""

    def __init__(
        self, name: str, url: str, keys: Keys, timeout_s: float, depot: DepotClient[Any] | None = None
    ) -> None:
        self.url, self.depot = url, depot
        self._name, self._keys, self._timeout_s = name, keys, timeout_s
        self._session = engine_session()

    async def close(self) -> None:
        await self._session.close()

    async def info(self, route: str = "/model_info") -> dict[str, Any]:
        """Also the liveness probe. /health generates, so a paused engine would fail it."""
        return dict(await self._call(route, self._keys.inference, None, self._timeout_s))

    async def version(self) -> str:
        """The one that it reports."""
        info = await self._call("/model_info", self._keys.inference, None, self._timeout_s, self.depot)
        return str(info["weight_version"])

    async def control(self, route: str, **body: Any) -> Any:
        return await self._call(route, self._keys.admin, body, self._timeout_s, self.depot)

    async def prefill(self, prompts: Sequence[Prefix], rids: Sequence[str], urgent: bool, key: str | None) -> None:
        """Puts prompts in the prefix cache. Equal prompts that arrive together would each be computed in full."""
        parameters = [{"max_new_tokens": 0} | image_parameters(images) for _, images in prompts]
        body = {"input_ids": [ids for ids, _ in prompts], "rid": rids, "priority": int(urgent), "extra_key": key}
        await self._call("/generate", self._keys.inference, body | {"sampling_params": parameters})

    async def stream(self, attempts: Sequence[Attempt], urgent: bool) -> AsyncGenerator[list[Piece], None]:
        """As one batch, which reaches the scheduler whole. How requests are batched then does not depend on timing."""
        url, headers, body = self.url, json_headers(self._keys.inference), generate_body(attempts, urgent)
        limits = [attempt.request.stored_up_to for attempt in attempts]
        if depot := self.depot if any(limits) else None:
            url, body = depot.url, body | {LIMITS: limits}
            headers |= depot.address.headers | {ENGINE_URL: self.url, ENGINE_KEY: self._keys.inference}
        self._raise_if_stopped()
        try:
            async with self._session.post(f"{url}/generate", data=_to_json(body).encode(), headers=headers) as response:
                if not response.ok:
                    error = EngineLost if response.status >= 500 else RequestRefused
                    raise error(f"{self._name} refused a request: {await response.text()}")
                async for frame in read_frames(response.content.readexactly):
                    if isinstance(frame, str):
                        raise RequestRefused(f"{self._name} refused a request: {frame}")
                    yield frame
        except (aiohttp.ClientError, TimeoutError) as cause:
            if depot and not self._session.closed:
                raise depot.address.lost(type(cause).__name__) from None
            raise EngineLost(f"{self._name} {_dropped('/generate', type(cause).__name__)}.") from None

    async def _call(
        self, route: str, key: str, body: Any, timeout_s: float | None = None, depot: DepotClient[Any] | None = None
    ) -> Any:
        self._raise_if_stopped()
        call = Call(self.url + route, key, None if body is None else _to_json(body), timeout_s)
        answer = await (depot.control(call) if depot else call.make(self._session))
        if not answer.status:
            late = f"did not answer {route} within engine.timeout_s={self._timeout_s:g}"
            raise EngineLost(f"{self._name} {late if answer.text == TIMED_OUT else _dropped(route, answer.text)}.")
        if answer.status >= 400:
            error = RequestRefused if route == "/generate" else MilesError
            raise error(f"{self._name} answered {route} with {answer.status}: {answer.text}")
        return json.loads(answer.text) if answer.is_json else answer.text

    def _raise_if_stopped(self) -> None:
        if self._session.closed:
            raise EngineLost(f"{self._name} has been stopped.")


def _dropped(route: str, cause: str) -> str:
    return f"dropped {route} ({cause})"


def generate_body(attempts: Sequence[Attempt], urgent: bool) -> dict[str, Any]:
    return {
        "input_ids": [attempt.request.all_ids() for attempt in attempts],
        "sampling_params": [attempt.request.sampling_params() for attempt in attempts],
        "rid": [attempt.rid for attempt in attempts],
        "extra_key": [attempt.cache_key or "" for attempt in attempts],
        "priority": int(urgent),
        "return_logprob": True,
        "return_routed_experts": any(attempt.request.wants_routing for attempt in attempts),
        "return_sampling_mask": [attempt.request.wants_supports for attempt in attempts],
        "stream": True,
        REPLY_STARTS: [len(each.request.prompt_ids) if each.request.wants_text else None for each in attempts],
    }


def _to_json(body: Any) -> str:
    """Several times as fast as the standard library on token ids. A plug-in's numbers may be numpy's."""
    return msgspec.json.encode(body, enc_hook=lambda value: value.item()).decode()
