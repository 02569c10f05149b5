"""Tokens that stay in a depot beside their engine, and how any process of the job reads them."""

import contextlib
import json
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from miles.errors import WorkerUnreachable
from miles.secrecy import bearer

Tokens = tuple["array[int]", "array[float]"]  # Ids and log-probabilities.


class DepotLost(WorkerUnreachable):
    """A depot died, and the tokens in it are gone. The job starts again, as it does without a trainer rank."""


@dataclass(frozen=True)
class DepotAddress:
    """Where a depot listens, its key, and how long to wait for it."""

    host: str
    port: int
    key: str = field(repr=False)
    timeout_s: float

    @property
    def headers(self) -> dict[str, str]:
        return bearer(self.key)

    def lost(self, cause: object, *, for_good: bool = True) -> DepotLost:
        """If `for_good`, this process fetches no more from it. Each reply would wait out the deadline again."""
        if for_good:
            _given_up.setdefault(self, cause)
        return DepotLost(f"The depot on {self.host}, which holds replies' tokens, is lost: {cause}")


_given_up: dict[DepotAddress, object] = {}


@dataclass(frozen=True)
class Ticket:
    """Names a reply of `length` tokens in a depot."""

    depot: DepotAddress
    name: str
    length: int


@dataclass(eq=False)
class Stored:
    """A whole reply in a depot, with all that the driver needs to know of it. Each token was sampled at `version`.

    The depot keeps it for as long as the driver keeps this object.
    """

    ticket: Ticket
    version: int
    surprise: float  # Minus the sum of its log-probabilities.
    opening: bytes  # Its first ids, as an array.
    tokens: Tokens | None = None  # In a copy that no longer needs the depot.

    def __len__(self) -> int:
        return self.ticket.length

    def read(self) -> Tokens:
        return (self.tokens[0][:], self.tokens[1][:]) if self.tokens else fetch([self.ticket])[0]

    def by_ticket(self) -> tuple[Any, ...]:
        """Pickles it for a process that is done with it before the driver is."""
        return Stored, (self.ticket, self.version, self.surprise, self.opening)

    def __reduce__(self) -> tuple[Any, ...]:
        """A plug-in's pickle may outlive the job, so it gets the tokens, and not the key."""
        ticket = replace(self.ticket, depot=replace(self.ticket.depot, key=""))
        return Stored, (ticket, self.version, self.surprise, self.opening, self.read())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return self


def fetch(tickets: Sequence[Ticket]) -> list[Tokens]:
    """With one request for each depot."""
    by_depot: dict[DepotAddress, list[Ticket]] = defaultdict(list)
    for ticket in tickets:
        by_depot[ticket.depot].append(ticket)
    found = {ticket: tokens for depot, own in by_depot.items() for ticket, tokens in _fetch_from(depot, own)}
    return [found[ticket] for ticket in tickets]


def _fetch_from(depot: DepotAddress, tickets: list[Ticket]) -> list[tuple[Ticket, Tokens]]:
    from http.client import HTTPConnection, HTTPException  # `import miles` stays quick.

    if depot in _given_up:
        raise depot.lost(_given_up[depot])
    found = [(ticket, (array("i"), array("d"))) for ticket in tickets]
    try:
        with contextlib.closing(HTTPConnection(depot.host, depot.port, depot.timeout_s)) as connection:
            connection.request("POST", "/tokens", json.dumps([ticket.name for ticket in tickets]), depot.headers)
            if (response := connection.getresponse()).status != 200:
                raise depot.lost(f"it answered {response.status}", for_good=False)
            for ticket, tokens in found:
                for values in tokens:
                    values.fromfile(response, ticket.length)
    except (OSError, HTTPException, EOFError, ValueError) as error:
        raise depot.lost(type(error).__name__, for_good=isinstance(error, TimeoutError)) from None
    return found
