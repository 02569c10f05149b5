"""What a diagnosis gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A cause, the figures that show it, and the keys to change. All of it is plain text."""

    title: str
    evidence: str
    fix: str
