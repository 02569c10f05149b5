"""Which prompts a set holds, in a form that finds them again after the data has changed."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

_ODD = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(prompt: str | list[dict[str, Any]]) -> int:
    text = prompt if isinstance(prompt, str) else "\n".join([message["content"] for message in prompt])
    return zlib.crc32(text.encode())


def without_reply(prompt: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Less the assistant's turns that it ends in, unless it has no others."""
    if not isinstance(prompt, list):
        return prompt
    is_reply = [isinstance(each, dict) and each.get("role") == "assistant" for each in prompt]
    return prompt if all(is_reply) else prompt[: len(prompt) - is_reply[::-1].index(False)]


def question_hash(prompt: str | list[dict[str, Any]]) -> int:
    """Of what the user asks, whatever the system prompt and the replies."""
    text = prompt if isinstance(prompt, str) else "\n".join([m["content"] for m in prompt if m["role"] == "user"])
    return xxh3_64_intdigest((text.strip() or repr(prompt)).encode())


@dataclass(frozen=True, eq=False)
class Roster:
    """The kept prompts. Each has its row, ascending, a hash of its whole record, and the `fingerprint` of its text."""

    rows: np.ndarray
    records: np.ndarray
    fingerprints: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, chosen: np.ndarray) -> "Roster":
        return Roster(self.rows[chosen], self.records[chosen], self.fingerprints[chosen])

    def places_in(self, other: "Roster") -> np.ndarray:
        """Where each prompt is in `other`, or -1. One whose record was edited is found by its text."""
        places, free = np.full(len(self), -1), np.ones(len(other), bool)
        for own, others in ((self.records, other.records), (self.fingerprints, other.fingerprints)):
            left, right = np.flatnonzero(places < 0), np.flatnonzero(free)
            _, i, j = np.intersect1d(_told_apart(own[left]), _told_apart(others[right]), return_indices=True)
            places[left[i]], free[right[j]] = right[j], False
        return places


def _told_apart(hashes: np.ndarray) -> np.ndarray:
    """So that the n-th copy of a record pairs with the n-th copy."""
    order = np.argsort(hashes, kind="stable")
    copies = np.empty(len(hashes), np.uint64)
    copies[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return hashes.astype(np.uint64) + copies * _ODD
