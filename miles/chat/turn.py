"""A model's turn as a plug-in sees it. `import miles` reads this, so it imports nothing heavy."""

import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, parsed from the model's reply."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one turn.

    `finish` is `stop`, `tool_calls` or `length`. With `context_overflow` or `template_refusal`, nothing was sampled.
    """

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish: str
    has_bad_call: bool = False  # The text holds a call that is malformed, or of a tool that is not on offer.


@dataclass(frozen=True)
class Transcript:
    """What an episode keeps between a sample's turns, so that their tokens stay as they were sampled."""

    text: str = ""  # All of the sample's tokens, as the template and the model wrote them.
    ends: tuple[tuple[int, int], ...] = ()  # After each reply in it, the characters and the tokens so far.
    replies: dict[int, dict[str, Any]] = field(default_factory=dict)  # By position, with their white space.
    earlier: tuple[dict[str, Any], ...] = ()  # The token fields of each context that the template has rewritten.
