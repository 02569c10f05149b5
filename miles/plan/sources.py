"""The entries that a run reads, and the commits of those that are on the hub."""

import logging
from dataclasses import replace

from miles.config.entries import Entry, data_entries, read_entries, source_names
from miles.config.inputs import RewardConfig
from miles.config.schema import Config, EvalConfig
from miles.data.hub import find_commit, pin_name, revision_of
from miles.errors import Problems
from miles.rollout.evaluation import eval_settings

log = logging.getLogger(__name__)


def evaluation_sets(config: Config) -> dict[str, EvalConfig]:
    """Those of `eval.path`, and the one that is held out of each source."""
    return eval_settings(config.eval, config.rollout.max_new_tokens, source_names(data_entries(config.data)))


def entries_by_set(config: Config, training: bool, problems: Problems) -> dict[str | None, list[Entry]]:
    """Those of each set of `eval.path` that has no mistake. Under None are those of `data.path`, if they are read."""
    data: list[Entry] = []
    found: dict[str | None, list[Entry]] = {}
    with problems.collect():
        if training or config.eval.holdout:
            found[None] = read_entries("data.path", config.data.path)
        data = data_entries(config.data)
    with problems.collect():
        for name, settings in eval_settings(config.eval, config.rollout.max_new_tokens).items():
            with problems.collect():
                if settings.path:
                    found[name] = read_entries("eval.path", settings.path, name, data)
    if all(each.is_gym for each in data or [each for entries in found.values() for each in entries]):
        return {name: [_with_runs_reward(each, config.reward) for each in own] for name, own in found.items()}
    return found


def _with_runs_reward(entry: Entry, reward: RewardConfig) -> Entry:
    """Where all the data is from reasoning-gym, the run's reward can be meant for nothing else."""
    if not entry.has_default_reward:
        return entry
    from_run = ("function", "by", "group_function") if reward.function else ("by", "group_function")
    kept = {name: value for name, value in entry.reward.items() if name not in from_run or value not in (None, "gym")}
    return replace(entry, reward=kept)


def key_of_set(name: str | None) -> str:
    return "data.path" if name is None else "eval.path"


def pinned(config: Config, training: bool) -> Config:
    """With the commit of each data set that is read from the hub, which the saved config then has."""
    problems, given, commits = Problems(), config.data.revisions, {}
    for name, entries in entries_by_set(config, training, problems).items():
        for entry in entries:
            with problems.collect():
                if (pin := pin_name(entry)) and pin not in commits:
                    commits[pin] = find_commit(key_of_set(name), entry.path, revision_of(entry, given))
    problems.raise_any()
    unread = {pin: given[pin] for pin in map(pin_name, data_entries(config.data)) if pin and pin in given}
    if unused := [pin for pin in given if pin not in commits and pin not in unread]:
        log.warning("data.revisions: no entry reads %s, so that has no effect.", ", ".join(unused))
    return config.updated({"data.revisions": unread | {pin: commit for pin, commit in commits.items() if commit}})
