"""One request for tokens. It outlives any engine: what has been sampled is kept, and the rest is asked for again."""

import asyncio
import base64
import itertools
import math
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from miles.draws import Draws
from miles.engine.slots import Slot
from miles.errors import MilesError
from miles.models.vision.places import Placed
from miles.routing import Routing
from miles.sample import COLUMNS

# SGLang 0.5.23 tells a token's support only under a top-k. So top-p alone draws from at most this many ids.
LARGEST_NUCLEUS = 2048
IMAGES, STARTS = "images", "image_starts"  # Among a request's `custom_params`, which reach the scheduler as they are.
_GREEDY_BELOW = 1e-6  # The temperature at which SGLang takes the likeliest token.

Prefix = tuple[tuple[int, ...], tuple[Placed, ...]]  # Ids, and the images among them.


def support_arguments(top_k: int) -> dict[str, int]:
    """SGLang's default has room for supports of twice LARGEST_NUCLEUS. Ties make one larger than its top-k."""
    return {"sampling_mask_max_tokens": 2 * top_k} if top_k > LARGEST_NUCLEUS else {}


def image_parameters(images: Sequence[Placed]) -> dict[str, Any]:
    """What a request's sampling parameters gain. Only bytes are sent, so an engine opens no path or address."""
    if not images:
        return {}
    files = [base64.b64encode(each.image.data).decode() for each in images]
    return {"custom_params": {IMAGES: files, STARTS: [start for each in images for start in each.starts]}}


class RequestRefused(MilesError):
    """An engine would not, or could not, serve one request. Other requests are unaffected."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a reply ends."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def cuts_vocabulary(self) -> bool:
        return self.is_greedy or self.top_p < 1 or self.top_k > 0


@dataclass(eq=False)
class Route:
    """The engine for requests that share a prefix, which keeps them where that is cached."""

    engine: int | None = None


@dataclass(eq=False)
class Request:
    """A prompt, and the tokens that have been sampled for it so far.

    `ids`, `logprobs` and `versions` grow as tokens arrive, and may start with those of an earlier attempt.
    """

    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    max_input: int
    route: Route = field(default_factory=Route)
    urgent: bool = False
    ids: MutableSequence[int] = field(default_factory=list)
    logprobs: MutableSequence[float] = field(default_factory=list)
    versions: MutableSequence[int] = field(default_factory=list)
    images: tuple[Placed, ...] = ()
    wants_routing: bool = False
    routing: Routing | None = None
    draws: list[Draws] | None = None  # Grows too, if it is given.
    slot: Slot | None = None  # Its job's, if jobs share the engines.
    stopped: bool = False
    engines_lost: int = 0
    alone: bool = False
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)

    @property
    def remaining(self) -> int:
        return self.sampling.max_new_tokens - len(self.ids)

    @property
    def wants_supports(self) -> bool:
        return self.draws is not None and self.sampling.cuts_vocabulary

    def detached(self) -> "Request":
        """A copy that can go to another process."""
        return replace(self, slot=None, done=None)  # type: ignore[arg-type]

    def all_ids(self) -> list[int]:
        return [*self.prompt_ids, *self.ids]

    def is_complete(self) -> bool:
        """Whether there is nothing left to ask an engine for. An abort hides a stop token sampled in the same step."""
        self.stopped = self.stopped or (bool(self.ids) and self.ids[-1] in self.sampling.stop_token_ids)
        return self.stopped or self.remaining <= 0 or len(self.prompt_ids) + len(self.ids) > self.max_input

    def sampling_params(self) -> dict[str, Any]:
        sampling = self.sampling
        return {
            "max_new_tokens": self.remaining,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": LARGEST_NUCLEUS if self.wants_supports and sampling.top_k < 0 else sampling.top_k,
            "stop_token_ids": list(sampling.stop_token_ids) or None,
            "stop": list(sampling.stop) or None,
            "sampling_seed": self.seed,
            **image_parameters(self.images),
        }

    def finish(self, error: BaseException | None = None) -> None:
        if self.done.done():
            return
        if error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)


@dataclass(eq=False)
class Attempt:
    """A request's stay on one engine. Engines are drained before an update, so a stay has one weight version."""

    request: Request
    rid: str
    version: int
    received: int = 0

    @property
    def cache_key(self) -> str | None:
        return self.request.slot.key_at(self.version) if self.request.slot else None

    def receive(self, chunk: dict[str, Any]) -> bool:
        """Takes one streamed piece. Returns whether the stay is over."""
        request, meta = self.request, chunk["meta_info"]
        reason = meta["finish_reason"] or {}
        served = {meta["weight_version"], *(span["version"] for span in meta.get("weight_versions", ()))}
        if served != {str(self.version)}:
            raise MilesError(f"An engine confirmed at version {self.version} sampled from {', '.join(sorted(served))}.")
        ids, entries = chunk["output_ids"], meta.get("output_token_logprobs", [])
        if self.received + len(ids) == meta["completion_tokens"] and ids == [entry[1] for entry in entries]:
            logprobs = [math.nan if entry[0] is None else entry[0] for entry in entries]  # JSON has no NaN.
            if request.draws is not None and ids and not request.done.done():
                request.draws.append(self._draws(ids, logprobs, meta))
            self._keep(ids, logprobs)
            if request.wants_routing and meta.get("routed_experts"):
                self._keep_routing(meta["routed_experts"], meta["prompt_tokens"] + meta["completion_tokens"] - 1)
        elif reason.get("type") != "abort":  # SGLang 0.5.23 repeats the last token of a request aborted in its queue.
            raise MilesError(f"An engine's tokens and log-probabilities do not line up in request {self.rid}.")
        if reason.get("status_code") or reason.get("matched") == "NaN happened":
            request.finish(RequestRefused(f"The engine gave up: {reason.get('message') or reason.get('matched')}"))
        elif reason.get("type") == "length" and request.remaining:
            request.finish(
                RequestRefused("The engine's cache is too small for this reply. Raise engine.args.max_total_tokens.")
            )
        elif reason:
            request.stopped = reason["type"] == "stop"
            if request.is_complete():
                request.finish()
        return bool(reason)

    def _draws(self, ids: list[int], logprobs: list[float], meta: dict[str, Any]) -> Draws:
        request, sampling = self.request, self.request.sampling
        plain = len(request.prompt_ids) + len(request.ids), 1.0 if sampling.is_greedy else sampling.temperature
        if not request.wants_supports:
            return Draws.of(*plain, ids, logprobs)
        supports, within = (meta.get(f"output_token_sampling_{name}") or [] for name in ("mask", "logprobs"))
        if not len(ids) == len(supports) == len(within):
            raise MilesError(f"An engine's tokens and sampling masks do not line up in request {self.rid}.")
        return Draws.of(*plain, ids, logprobs, map(len, supports), itertools.chain(*supports), within)

    def _keep_routing(self, encoded: str, rows: int) -> None:
        """It comes with a stay's last piece, aborted or not, and has a row for every token but the last.

        It replaces an earlier stay's, because the newest tokens were sampled after the input was routed again.
        """
        request = self.request
        tokens = np.array(request.all_ids(), np.int32)[:rows]
        experts = np.frombuffer(base64.b64decode(encoded), np.int32).reshape(rows, -1)[: len(tokens)]
        request.routing = Routing(tokens, experts.astype(np.int16))

    def _keep(self, ids: list[int], logprobs: list[float]) -> None:
        request = self.request
        self.received += len(ids)
        room = 0 if request.done.done() else request.remaining  # Whoever gave up on it has moved on.
        # An array takes another array several times as fast as it takes a list.
        request.ids.extend(array(COLUMNS["response_ids"], ids[:room]))
        request.logprobs.extend(array(COLUMNS["logprobs"], logprobs[:room]))
        version = request.slot.version_at(self.version) if request.slot else self.version
        request.versions.extend(array(COLUMNS["weight_versions"], [version]) * min(room, len(ids)))
