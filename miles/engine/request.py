"""One request for tokens. It outlives any engine: what has been sampled is kept, and the rest is asked for again."""

import asyncio
import base64
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from miles.draws import Draws
from miles.engine.pieces import Piece
from miles.engine.slots import Slot
from miles.errors import MilesError
from miles.models.vision.places import Placed
from miles.routing import Routing
from miles.stored import Stored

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
    wants_text: bool = False
    text: str | None = None  # Of all `ids`, if the engine has decoded them.
    may_be_stored: bool = False
    stored: Stored | None = None  # In place of its tokens, if a depot has kept them all.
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
        return self.sampling.max_new_tokens - len(self.stored or self.ids)

    @property
    def stored_up_to(self) -> int | None:
        """How long a reply a depot may keep for it: only one that is nothing but ids and log-probabilities."""
        has_more = len(self.ids) or self.images or self.wants_routing or self.draws is not None
        return self.sampling.max_new_tokens if self.may_be_stored and not has_more else None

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

    @property
    def cache_key(self) -> str | None:
        return self.request.slot.key_at(self.version) if self.request.slot else None

    def receive(self, piece: Piece) -> bool:
        """Returns whether the stay is over."""
        request = self.request
        if piece.versions != [str(self.version)]:
            raise MilesError(f"An engine confirmed at version {self.version} sampled from {', '.join(piece.versions)}.")
        if piece.is_misaligned:
            raise MilesError(f"An engine's tokens and log-probabilities do not line up in request {self.rid}.")
        if piece.ids and not request.done.done():  # Whoever gave up on it has moved on.
            self._keep(piece)
        if piece.routing and request.wants_routing:
            self._keep_routing(*piece.routing)
        if not (reason := piece.reason):
            return False
        if piece.text and piece.text[0] == len(request.stored or request.ids):
            request.text = piece.text[1]
        if reason.get("status_code") or reason.get("matched") == "NaN happened":
            request.finish(RequestRefused(f"The engine gave up: {reason.get('message') or reason.get('matched')}"))
        elif reason["type"] == "length" and request.remaining:
            request.finish(
                RequestRefused("The engine's cache is too small for this reply. Raise engine.args.max_total_tokens.")
            )
        else:
            ends_in_stop = piece.receipt is not None and piece.receipt.last_id in request.sampling.stop_token_ids
            request.stopped = reason["type"] == "stop" or ends_in_stop
            if request.is_complete():
                request.finish()
        return True

    def _keep(self, piece: Piece) -> None:
        request = self.request
        ids, logprobs = array("i", piece.ids), array("d", piece.logprobs)
        if request.draws is not None:
            request.draws.append(self._draws(ids, logprobs, piece))
        if len(ids) > (room := request.remaining):
            del ids[room:], logprobs[room:]
        version = request.slot.version_at(self.version) if request.slot else self.version
        request.ids.extend(ids)
        request.logprobs.extend(logprobs)
        request.versions.extend(array("i", [version]) * len(ids))

    def _draws(self, ids: Sequence[int], logprobs: Sequence[float], piece: Piece) -> Draws:
        request, sampling = self.request, self.request.sampling
        plain = len(request.prompt_ids) + len(request.ids), 1.0 if sampling.is_greedy else sampling.temperature
        if not request.wants_supports:
            return Draws.of(*plain, ids, logprobs)
        draws = Draws.of(*plain, ids, logprobs, *piece.supports or ())
        if not len(ids) == len(draws.sizes) == len(draws.support_logprobs):
            raise MilesError(f"An engine's tokens and sampling masks do not line up in request {self.rid}.")
        return draws

    def _keep_routing(self, rows: int, experts: bytes) -> None:
        """It replaces an earlier stay's, because the newest tokens were sampled after the input was routed again."""
        tokens = np.array(self.request.all_ids(), np.int32)[:rows]
        self.request.routing = Routing(tokens, np.frombuffer(experts, np.int16).reshape(rows, -1)[: len(tokens)])
