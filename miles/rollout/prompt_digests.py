"""Which of an evaluation's records ask the same, in a form that outlasts a change in their order."""

import json
from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_64_hexdigest

from miles.data.roster import without_reply
from miles.sample import Sample


def prompt_digests(samples: Iterable[Sample]) -> list[str]:
    """Where all have one text, as an environment's may, the label and the metadata tell the problems apart."""
    pairs = [(_digest(without_reply(each.prompt)), _digest([each.label, each.metadata])) for each in samples]
    is_one_text = len({text for text, _ in pairs}) == 1
    return [rest if is_one_text else text for text, rest in pairs]


def _digest(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(value, default=str, skipkeys=True).encode())
