"""Options of an OpenEnv server."""

from dataclasses import dataclass
from typing import Any

from miles.config.option import option


@dataclass(frozen=True)
class OpenEnvConfig:
    """The OpenEnv server that episodes are played against."""

    url: str | None = option(None, "An OpenEnv server, such as `http://localhost:8000`.", may_change=True)
    token: str | None = option(None, "A bearer token for `openenv.url`.", may_change=True, secret=True)
    observe: str | None = option(None, "A plug-in that words an observation for the model: `(observation) -> str`.")
    act: str | None = option(None, "A plug-in that reads a reply: `(reply) -> dict`, or None if it holds no action.")
    reset: dict[str, Any] = option({}, "Arguments of each reset, beside its seed.")
    seeded: bool = option(True, "Stop if two resets with one seed begin differently.", may_change=True)
    reward: str = option("sum", "How the steps' rewards become the episode's.", choices=["sum", "last"])
    invalid_reward: float | None = option(
        None, "The score of an episode that ends in no valid action. By default its group's worst, and at most 0."
    )
    max_turns: int = option(10, "The most turns that the model takes in an episode.", at_least=1)
    timeout_s: float = option(60.0, "Seconds that a reset or a step may take.", above=0, may_change=True)
    wait_s: float = option(
        600.0,
        "Seconds to wait while the server is full or away, and this run has no session.",
        above=0,
        may_change=True,
    )
    retries: int = option(1, "New attempts after a failure that is not the model's.", at_least=0, may_change=True)
