"""The filter of `rollout.filter_part`, and what can be said of that key before a reply is scored."""

import logging
from collections import Counter
from collections.abc import Collection

from miles.config.entries import data_entries, source_names
from miles.config.schema import Config
from miles.errors import ConfigError, MilesError
from miles.rewards.parts import KnownParts
from miles.rollout.summary import trajectory_parts, trajectory_rewards
from miles.rollout.variance import is_varied, part_scores
from miles.sample import Group

log = logging.getLogger(__name__)

_PATIENCE = 32  # Groups of each source.


class PartFilter:
    """Keeps the groups whose replies differ in one part of the reward.

    A group without the part is judged by its whole reward, once the part is known to exist. Until then it is dropped,
    so that a misspelt name trains on nothing. Not so in a mixture of `sources`, where the part may be a rare one's.
    """

    def __init__(self, part: str, exists: bool = False, sources: Collection[str | None] = ()) -> None:
        self._part, self._exists = part, exists
        self._sources, self._lacking = sources if len(sources) > 1 else (), Counter[str | None]()
        self._others: set[str] = set()
        self._has_warned = False

    def __call__(self, group: Group) -> bool:
        parts = trajectory_parts(group)
        if scores := part_scores(parts, self._part):
            self._exists = True
            return is_varied(scores)
        if all(own is None for own in parts):  # Every reply broke the reward.
            return False
        if self._exists:
            self._warn_once(group)
            return is_varied(trajectory_rewards(group))
        self._lacking[group.samples[0].source if self._sources else None] += 1
        self._others.update(name for own in parts for name in own or ())
        if all(self._lacking[source] >= _PATIENCE for source in self._sources or [None]):
            raise MilesError(
                f"rollout.filter_part={self._part}: no reply of {self._lacking.total()} groups has that part. "
                f"{_advice(self._part, sorted(self._others))}"
            )
        return bool(self._sources) and is_varied(trajectory_rewards(group))

    def _warn_once(self, group: Group) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "No reply to row %d has rollout.filter_part=%s. Such groups are filtered by their whole reward.",
                group.samples[0].row,
                self._part,
            )


def part_filter(part: str, config: Config, known: KnownParts) -> PartFilter:
    if config.rollout.filter not in (None, "varied_rewards"):
        raise ConfigError(
            f"rollout.filter_part={part} does not go with rollout.filter={config.rollout.filter}. "
            "Remove one. A plug-in can read sample.reward_parts itself."
        )
    if config.rollout.samples_per_prompt == 1:
        raise ConfigError(
            f"rollout.filter_part={part} compares the replies to a prompt, so rollout.samples_per_prompt=1 would drop "
            "every group. Raise it, or remove the filter."
        )
    episodes_may_add = config.rollout.generate or config.rollout.function or config.agent.is_set
    if not (episodes_may_add or known.may_have(part)):
        raise ConfigError(f"rollout.filter_part={part} is not a part of the reward. {_advice(part, known.listed)}")
    return PartFilter(part, part in known.names, source_names(data_entries(config.data)))


def _advice(part: str, others: list[str]) -> str:
    if others:
        return f"Name one of: {', '.join(others)}."
    return f'The reward has no parts. Return {{"reward": ..., "{part}": ...}}, or use rollout.filter=varied_rewards.'
