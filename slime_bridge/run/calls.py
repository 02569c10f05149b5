"""What the engines sampled for plug-ins, and where in a plug-in's sample those tokens are."""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

Decode = Callable[[Sequence[int]], str]


@dataclass(eq=False)
class Call:
    """One call of `/generate`. With an `error`, it sampled nothing."""

    context: Sequence[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    error: str | None = None


def prefix_keys(tokens: Sequence[int]) -> Iterator[int]:
    """A hash of each prefix, from the empty one on."""
    return itertools.accumulate(tokens, lambda key, token: hash((key, token)), initial=0)


def key_of(tokens: Sequence[int]) -> int:
    return collections.deque(prefix_keys(tokens), maxlen=1)[0]


class CallLog:
    """Recent calls, found by their context. It forgets those made before the oldest `hold` that is still open."""

    def __init__(self) -> None:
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
    tokens: list[int], start: int, claimed: Sequence[float] | None, versions: Sequence[str], logs: Sequence[CallLog]
) -> list[tuple[float, int] | None]:
    """For each token from `start`, its log-probability and version if it was sampled after just the tokens before it.

    The plug-in's own record of the log-probabilities, `claimed`, and of the `versions` tells equal replies apart.
    """
    found: list[tuple[float, int] | None] = [None] * (len(tokens) - start)
    for place, key in enumerate(itertools.islice(prefix_keys(tokens), start, None)):
        best, best_rank, error = None, (False, False, 0), None
        for call in (call for log in reversed(logs) for call in log.after_ids(key)):
            pairs = zip(call.ids, tokens[start + place : start + place + len(call.ids)], strict=False)
            length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            is_claimed = claimed is not None and list(claimed[place : place + length]) == call.logprobs[:length]
            rank = is_claimed, any(str(version) in versions for version in call.versions[-1:]), length
            if length and rank >= best_rank:
                best, best_rank = call, rank
            error = error or call.error
        if best:
            length = best_rank[-1]
            found[place : place + length] = list(zip(best.logprobs, best.versions, strict=True))[:length]
        elif error:
            raise CallFailed(error)
    return found


def find_by_text(before: str, text: str, logs: Sequence[CallLog], decode: Decode) -> list[Call] | None:
    """The calls that wrote `text` after `before`, the last one cut where the text ends. None if some of it has none."""
    calls = []
    while text:
        written = [(decode(call.ids), call) for log in logs for call in log.after_text(before, decode)]
        fitting = [(own, call) for own, call in written if own and (text.startswith(own) or own.startswith(text))]
        if not fitting:
            return None
        own, call = max(fitting, key=lambda pair: (min(len(pair[0]), len(text)), -len(pair[0])))
        calls.append(call if len(own) <= len(text) else _cut(call, text, decode))
        before, text = before + own, text[len(own) :]
    return calls


def _cut(call: Call, text: str, decode: Decode) -> Call:
    end = bisect.bisect_left(range(len(call.ids)), True, key=lambda length: decode(call.ids[:length]).startswith(text))
    return Call(call.context, call.ids[:end], call.logprobs[:end], call.versions[:end])
