"""Which of a run's evaluation sets are scored by their loss, and which by generating."""

from miles.algorithms.catalog import algorithm_of
from miles.config.schema import Config


def is_scored_by_loss(config: Config, is_held_out: bool) -> bool:
    """Only in SFT. What it holds out has its replies, and so has `eval.path`, unless something is to grade replies."""
    grades = config.reward.function or config.reward.group_function or config.agent.is_set or config.eval.function
    return algorithm_of(config.algorithm).supervised and (is_held_out or not grades)


def evaluates_loss(config: Config) -> bool:
    return any(_kinds(config))


def evaluates_replies(config: Config) -> bool:
    return not all(_kinds(config))


def _kinds(config: Config) -> list[bool]:
    given = {False: config.eval.path, True: config.eval.holdout}
    return [is_scored_by_loss(config, is_held_out) for is_held_out, value in given.items() if value]
