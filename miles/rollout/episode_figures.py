"""Figures about episodes: their turns, their calls of tools, and why they ended."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from miles.sample import Sample

_USUAL_ENDINGS = ("finished", "length", "max_turns", "context_overflow")  # Logged at 0 too, so that curves go down.


def episode_tally(pieces: Sequence[Sample]) -> dict[str, Any] | None:
    """What one trajectory adds, as plain data. None if it was a single turn, with no episode."""
    last = max(reversed(pieces), key=lambda piece: piece.episode_counts.get("turns", 0))
    return {"ending": str(last.ending), "counts": dict(last.episode_counts)} if last.ending else None


def episode_figures(tallies: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The mean of each count, and the share of each ending."""
    episodes = [episode for tally in tallies for episode in tally.get("episodes", ())]
    if not episodes:
        return {}
    names = dict.fromkeys(name for each in episodes for name in each["counts"])
    endings = Counter(dict.fromkeys(_USUAL_ENDINGS, 0))
    endings.update(each["ending"] for each in episodes)
    means = {name: statistics.fmean(each["counts"].get(name, 0) for each in episodes) for name in names}
    return means | {f"ended/{reason}": number / len(episodes) for reason, number in endings.items()}
