"""What the engines sampled for plug-ins, and where in a plug-in's sample those tokens are."""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import miles

Decode = Callable[[Sequence[int]], str]
Images = tuple[miles.Image, ...]


@dataclass(eq=False)
class Call:
    """One call of `/generate`. With an `error`, it sampled nothing."""

    context: Sequence[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    images: Images = ()
    error: str | None = None

    def saw_only(self, images: Images) -> bool:
        """Whether its images are the first of these. Two images of one size have the same ids."""
        return self.images == images[: len(self.images)]


class Sampled(NamedTuple):
    """What is known of a token that an engine sampled. `images` are those in its context."""

    logprob: float
    version: int
    images: Images


def prefix_keys(tokens: Sequence[int]) -> Iterator[int]:
    """A hash of each prefix, from the empty one on."""
    return itertools.accumulate(tokens, lambda key, token: hash((key, token)), initial=0)


def key_of(tokens: Sequence[int]) -> int:
    return collections.deque(prefix_keys(tokens), maxlen=1)[0]


class CallLog:
    """Recent calls, found by their context. It forgets those made before the oldest `hold` that is still open."""

    def __init__(self, is_one_episodes: bool = False) -> None:
        self.is_one_episodes = is_one_episodes
        self._calls: collections.deque[tuple[Call, list[Hashable]]] = collections.deque()
        self._index: dict[Hashable, list[Call]] = {}
        self._holds: dict[Hashable, int] = {}
        self._added = self._decoded = 0

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, call: Call) -> None:
        key = key_of(call.context)
        self._calls.append((call, [key]))
        self._index.setdefault(key, []).append(call)
        self._added += 1

    def hold(self, owner: Hashable) -> None:
        self._holds[owner] = self._added

    def release(self, owner: Hashable) -> None:
        del self._holds[owner]
        while self._added - len(self._calls) < next(iter(self._holds.values()), self._added):
            call, keys = self._calls.popleft()
            for key in keys:
                self._index[key].remove(call)
                if not self._index[key]:
                    del self._index[key]

    def after_ids(self, key: int) -> list[Call]:
        return self._index.get(key, [])

    def after_text(self, text: str, decode: Decode) -> list[Call]:
        """Contexts are decoded only for a plug-in that needs it."""
        for call, keys in itertools.islice(reversed(self._calls), self._added - self._decoded):
            keys.append(key := ("text", hash(decode(call.context))))
            self._index.setdefault(key, []).append(call)
        self._decoded = self._added
        return self._index.get(("text", hash(text)), [])


class CallFailed(Exception):
    """A sample ends where the engines refused a call."""


def find_sampled(
    tokens: list[int],
    start: int,
    claimed: Sequence[float] | None,
    versions: Sequence[str],
    images: Images,
    logs: Sequence[CallLog],
) -> list[Sampled | None]:
    """For each token from `start`, how it was sampled, if that was after just the tokens before it.

    The plug-in's own record of the log-probabilities, `claimed`, of the `images` and of the `versions` tells equal
    replies apart.
    """
    found: list[Sampled | None] = [None] * (len(tokens) - start)
    for place, key in enumerate(itertools.islice(prefix_keys(tokens), start, None)):
        best, best_rank, error = None, (False, False, False, 0), None
        for log, call in [(each, call) for each in reversed(logs) for call in each.after_ids(key)]:
            pairs = zip(call.ids, tokens[start + place : start + place + len(call.ids)], strict=False)
            length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            is_claimed = claimed is not None and list(claimed[place : place + length]) == call.logprobs[:length]
            if not (log.is_one_episodes or call.saw_only(images) or (length and is_claimed)):
                continue
            has_version = any(str(version) in versions for version in call.versions[-1:])
            rank = is_claimed, call.saw_only(images), has_version, length
            if length and rank >= best_rank:
                best, best_rank = call, rank
            error = error or call.error
        if best:
            known = zip(best.logprobs[: best_rank[-1]], best.versions, strict=False)
            found[place : place + best_rank[-1]] = [Sampled(*each, best.images) for each in known]
        elif error:
            raise CallFailed(error)
    return found


def find_by_text(before: str, text: str, images: Images, logs: Sequence[CallLog], decode: Decode) -> list[Call] | None:
    """The calls that wrote `text` after `before`, the last one cut where the text ends. None if some of it has none."""
    calls = []
    while text:
        written = [
            (decode(call.ids), call)
            for log in logs
            for call in log.after_text(before, decode)
            if log.is_one_episodes or call.saw_only(images)
        ]
        fitting = [(own, call) for own, call in written if own and (text.startswith(own) or own.startswith(text))]
        if not fitting:
            return None
        own, call = max(fitting, key=lambda pair: (min(len(pair[0]), len(text)), -len(pair[0])))
        calls.append(call if len(own) <= len(text) else _cut(call, text, decode))
        before, text = before + own, text[len(own) :]
    return calls


def _cut(call: Call, text: str, decode: Decode) -> Call:
    end = bisect.bisect_left(range(len(call.ids)), True, key=lambda length: decode(call.ids[:length]).startswith(text))
    return replace(call, ids=call.ids[:end], logprobs=call.logprobs[:end], versions=call.versions[:end])
