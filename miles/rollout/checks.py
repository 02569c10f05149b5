"""Refuses what a plug-in returns, unless the trainer can take it as it is."""

from typing import Any

import numpy as np

from miles.errors import MilesError
from miles.rollout.conversation import unfolded
from miles.sample import COLUMNS, Group, Sample, claim_samples, pack, stored_reply


def check_groups(groups: Any, key: str, vocab_size: int) -> None:
    if not (isinstance(groups, list) and groups and all(isinstance(group, Group) for group in groups)):
        raise MilesError(f"{key} must return a list of groups (miles.Group), and gave {groups!r:.100}.")
    for group in groups:
        for sample in group.samples:
            check_sample(sample, key, vocab_size)
            pack(sample)
        # The others are unfolded once they are scored.
        group.samples[:] = [p for s in group.samples for p in ([s] if s.reward is None else unfolded(s))]
        claim_samples(group)


def check_sample(sample: Any, key: str, vocab_size: int) -> None:
    """A plug-in's sample must line up token for token, or the trainer would learn from the wrong ones."""
    if not isinstance(sample, Sample):
        raise MilesError(f"{key} must return samples (miles.Sample), and gave {type(sample).__name__}.")
    is_unread = stored_reply(sample) is not None  # Then its reply is as the engine gave it.
    lists = {} if is_unread else {name: len(sample.column(name)) for name in COLUMNS}
    if len(set(lists.values())) > 1:
        raise MilesError(f"{key} returned a sample with lengths {lists}. Add tokens with sample.append_context.")
    ids = np.concatenate([sample.prompt_ids, [] if is_unread else sample.column("response_ids")])
    if not sample.prompt_ids or ids.min() < 0 or ids.max() >= vocab_size:
        raise MilesError(f"{key} returned a sample with no prompt_ids, or an id outside 0 to {vocab_size - 1}.")
