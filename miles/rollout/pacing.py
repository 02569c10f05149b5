"""When a group may start, and how many finished ones a step may take. Pure functions."""

from collections import Counter
from dataclasses import dataclass

from miles.config.schema import RolloutConfig


def batches_ahead(config: RolloutConfig) -> int:
    return config.target_lag if config.mode == "async" else 0


@dataclass(frozen=True)
class Pace:
    """How many groups may be in flight, and how stale they may become. `lag` is 0 in sync mode."""

    groups_per_step: int
    total_steps: int
    lag: int
    max_staleness: int
    over_sampling: int = 0

    def slots(self, served_version: int) -> int:
        """The bound on trained, queued and in-flight groups. None starts for a step after the last."""
        if served_version >= self.total_steps:
            return 0
        return min(served_version + 1 + self.lag, self.total_steps) * self.groups_per_step + self.over_sampling

    def last_step(self, version: int) -> int:
        """The last step that may train a group whose oldest token has this version."""
        return version + self.max_staleness + 1

    def acceptable(self, step: int, finished: Counter[int], running: Counter[int]) -> int:
        """How many finished groups a step may take, given how many groups have each version as their oldest.

        It keeps places for running groups that later steps would have no room for before they went stale.
        """
        size, kept = self.groups_per_step, 0
        for version in set(running) | set(finished):
            done = sum(count for other, count in finished.items() if other <= version)
            pending = sum(count for other, count in running.items() if other <= version)
            later_room = max(0, self.last_step(version) - step) * size
            kept = max(kept, min(size, done + pending - later_room) - done)
        return min(finished.total(), size - kept)
