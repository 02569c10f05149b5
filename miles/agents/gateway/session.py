"""One attempt, as the gateway knows it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from miles.agents.gateway.responses_items import Stored
from miles.agents.gateway.trace import Trace
from miles.chat.codec import Answer, Refusal
from miles.chat.literal import Remembered
from miles.image import Image
from miles.rollout.sampler import Episode, Sampler
from miles.sample import Messages

MAX_CALLS_AT_ONCE = 64
_OURS = ("unsupported_parameter", "unsupported_value", "unknown_url", "server_error")


@dataclass
class Session:
    """What one attempt's key may do, and what came of it."""

    sampler: Sampler
    episode: Episode
    turns_left: float
    metadata: Callable[[], dict[str, Any]] = dict  # What the agent may know of its row.
    stored: Stored = field(default_factory=Stored)
    remembered: Remembered = field(default_factory=Remembered)
    images: dict[str, Image] = field(default_factory=dict)  # All that it has sent, by their marks.
    trace: Trace = field(default_factory=Trace)
    messages: Messages = field(default_factory=list)  # Those of its last call, and the reply.
    tool_calls: int = 0
    ending: str | None = None  # The limit that its last call ran into.
    refusal: str | None = None
    unserved: str | None = None  # What the gateway lacked for a call, if the agent has had no reply since.
    failure: str | None = None  # Ours and not the agent's, so the attempt is not scored.
    fatal: Exception | None = None
    gave_up: bool = False  # Its last call was dropped before the reply.
    calls: set[asyncio.Task[Answer]] = field(default_factory=set)
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_CALLS_AT_ONCE))
    is_open: bool = True

    def note_refusal(self, refusal: Refusal, *, asked_for_reply: bool) -> None:
        """A field or a route that the gateway lacks is ours. What the messages hold, a reply can bring about."""
        self.refusal = str(refusal)
        if refusal.code in _OURS:
            self.unserved = str(refusal)
        elif asked_for_reply:
            self.ending = self.ending or "refused"
