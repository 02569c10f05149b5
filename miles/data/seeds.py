"""Seeds in place of prompts, for an environment that makes its own tasks."""

import re

from miles.errors import ConfigError

PREFIX, SEED_FIELD = "seeds:", "seed"
_MOST = 1_000_000
_FIRST_EVALUATED = 1_000_000_000  # Far from training's, and within 31 bits.


def read_seeds(key: str, name: str) -> range:
    """What `seeds:N` stands for. Those of `eval.path` are never those of `data.path`."""
    if not (count := re.fullmatch(rf"{PREFIX} *([1-9][0-9]{{0,6}})", name)) or int(count[1]) > _MOST:
        raise ConfigError(f"{key}={name} is not understood. Give a count from 1 to {_MOST}, as in {PREFIX}1000.")
    first = 0 if key == "data.path" else _FIRST_EVALUATED
    return range(first, first + int(count[1]))


def seed_record(seed: object) -> dict[str, object]:
    """Its prompt only tells the rows apart."""
    return {"prompt": f"Seed {seed}", SEED_FIELD: seed}
