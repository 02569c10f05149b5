"""Chooses the prompts to hold out of each source."""

from collections.abc import Mapping

import numpy as np

from miles.data.roster import Roster
from miles.errors import ConfigError


def choose_held_out(
    size: float, roster: Roster, sources: Mapping[str | None, np.ndarray], earlier: Roster | None
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the prompts that are held out, and of all that are barred from training. `sources` has each one's mask.

    A source that still has prompts of `earlier` keeps those. Any other gives `size` of its own.
    """
    if size <= 0 or (size >= 1 and size != int(size)):
        raise ConfigError(f"eval.holdout={size} must be a share between 0 and 1, or a whole number of prompts.")
    texts = roster.fingerprints
    still_held, barred, is_settled = np.zeros((3, len(roster)), bool)
    if earlier and (still_held := np.isin(np.arange(len(roster)), earlier.places_in(roster))).any():
        barred = np.isin(texts, earlier.fingerprints)
        is_settled = np.any([own for own in sources.values() if still_held[own].any()], axis=0)
    is_new = ~np.isin(texts, texts[is_settled])
    # Near-equal texts have related checksums. Multiplying by an odd constant scatters them.
    ranks = texts * np.uint32(0x9E3779B1)
    for own in sources.values():
        if len(among := np.sort(ranks[own & is_new])):
            count = max(1, round(size * len(among))) if size < 1 else int(size)
            barred = barred | np.isin(ranks, among[:count])
    held = still_held | (barred & ~is_settled)
    for name, own in sources.items():
        whose = f' of "{name}"' if name else ""
        if barred[own].all():
            raise ConfigError(
                f"eval.holdout={size} leaves none of the {len(np.unique(ranks[own]))} distinct prompts{whose} to "
                "train on. Lower it, or add prompts."
            )
        if not held[own].any():
            raise ConfigError(
                f"eval.holdout={size}: the run already trains on all the prompts{whose}, in other sources, so none can "
                "be held out. Add new ones."
            )
    return held, barred
