"""Makes one grader for each distinct reward among a run's sources."""

import logging
from dataclasses import replace

from miles.algorithms.catalog import algorithm_of
from miles.config.entries import Entry, entry_title
from miles.config.own_settings import naming, own_reward
from miles.config.schema import Config, EvalConfig
from miles.errors import ConfigError, Problems
from miles.plan.inputs import make_grader
from miles.plan.sources import entries_by_set, key_of_set
from miles.rewards.bounds import Bounds
from miles.rewards.by_source import SourceGrader
from miles.rewards.grader import Grader, NoReward

log = logging.getLogger(__name__)


def make_graders(config: Config, training: bool) -> Grader:
    """The run's own grader, unless a source has a reward of its own."""
    sets = entries_by_set(config, training, unread := Problems())
    if unread and not config.reward.function and "'reward'" in repr([config.data.path, config.eval.path]):
        unread.raise_any()  # Whether the run needs a reward is not known until these are mended.
    everything = [entry for entries in sets.values() for entry in entries]
    if not any(entry.reward for entry in everything):
        return make_grader(config, training)
    problems = Problems()
    plugins: dict[str, str] = {}
    distinct: dict[str, Grader] = {}
    graders: dict[str | None, dict[str | None, Grader]] = {name: {} for name in sets}
    for name, entries in sets.items():
        for entry in {each.name: each for each in entries}.values():
            with problems.collect():
                settings, grader = _grader_of(config, training, name, entry)
                if not isinstance(grader, NoReward) and settings not in distinct:
                    distinct[settings] = grader
                    plugins |= {_plugin_key(name, entry, key): each for key, each in grader.plugins.items()}
                graders[name][entry.name] = grader if isinstance(grader, NoReward) else distinct[settings]
    problems.raise_any()
    is_replaced = all({"function", "group_function"} <= entry.reward.keys() for entry in everything)
    if (config.reward.function or config.reward.group_function) and is_replaced:
        log.warning("Every source has a reward of its own, so the run's reward.function has no effect.")
    if not distinct:
        return NoReward()
    bounds = Bounds()
    for grader in distinct.values():
        grader.bounds = bounds
    return SourceGrader(graders.get(None, {}), {name: own for name, own in graders.items() if name}, plugins)


def _grader_of(config: Config, training: bool, set_name: str | None, entry: Entry) -> tuple[str, Grader]:
    """Its settings as text, and its grader. The rules for a run's reward hold for each source's."""
    key = key_of_set(set_name)
    with naming(key, entry):
        config = replace(config, reward=own_reward(entry, config.reward))
    has_graded_holdout = config.eval.holdout and not algorithm_of(config.algorithm).supervised
    if set_name is None and not has_graded_holdout:
        config = replace(config, eval=EvalConfig())
    try:
        with naming(key, entry if entry.reward else Entry(entry.path)):
            return repr(config.reward), make_grader(config, training)
    except ConfigError:
        if config.reward.function or config.reward.group_function:
            raise
        fix = "Give it a `reward`" + ", give it the name of a source of data.path" * (set_name is not None)
        title = entry_title(key, entry.name or set_name or entry.path)
        raise ConfigError(f"{title} has no reward. {fix}, or set reward.function.") from None


def _plugin_key(set_name: str | None, entry: Entry, key: str) -> str:
    """What a resume calls the plug-in."""
    if not entry.reward:
        return key
    names = dict.fromkeys(filter(None, [set_name, entry.name, key]))
    return entry_title(key_of_set(set_name), ", ".join(names))
