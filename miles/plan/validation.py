"""Which of a run's evaluation sets are scored by their loss, and which by generating."""

from miles.algorithms.catalog import algorithm_of
from miles.config.schema import Config
from miles.errors import Problems
from miles.plan.sources import entries_by_set


def is_scored_by_loss(config: Config, is_held_out: bool) -> bool:
    """Only in SFT. What it holds out has its replies, and so has `eval.path`, unless something is to grade replies."""
    if not algorithm_of(config.algorithm).supervised:
        return False
    sets = entries_by_set(config, False, Problems())
    has_own_reward = any(entry.reward for name, entries in sets.items() if name for entry in entries)
    grades = config.reward.function or config.reward.group_function or config.agent.is_set or config.eval.function
    return is_held_out or not (grades or has_own_reward or config.openenv.url)


def evaluates_loss(config: Config) -> bool:
    return any(_kinds(config))


def evaluates_replies(config: Config) -> bool:
    return not all(_kinds(config))


def _kinds(config: Config) -> list[bool]:
    given = {False: config.eval.path, True: config.eval.holdout}
    return [is_scored_by_loss(config, is_held_out) for is_held_out, value in given.items() if value]
