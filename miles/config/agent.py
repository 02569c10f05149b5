"""Options of an agent program."""

from dataclasses import dataclass


@dataclass
class AgentConfig:
    pass
