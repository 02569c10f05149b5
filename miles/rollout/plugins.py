"""The user's rollout code, loaded and checked before any worker starts."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from miles.config.schema import RolloutConfig
from miles.errors import ConfigError, Problems
from miles.plugins import load_declared
from miles.rollout.context import RolloutContext
from miles.rollout.fully_async import generate_rollout_fully_async
from miles.rollout.hooks import RolloutHooks, load_hooks
from miles.rollout.sampler import Episode, Sampler
from miles.rollout.summary import trajectory_rewards
from miles.rollout.tool_loop import load_tools, use_tools
from miles.rollout.tools import Tool
from miles.sample import Group, Sample


def varied_rewards(group: Group) -> bool:
    """Equal rewards give no gradient."""
    return len(set(trajectory_rewards(group))) > 1


@dataclass
class RolloutPlugins:
    """The user's rollout code, or its defaults. `names` has those that decide what is learned, by config key."""

    function: Callable[..., Awaitable[list[Group]]] = generate_rollout_fully_async
    episode: Callable[[Sampler, Episode, Sample], Awaitable[Any]] | None = None
    keep: Callable[[Group], bool] = lambda group: True
    hooks: list[RolloutHooks] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    tools: dict[str, Tool] = field(default_factory=dict)


def load_rollout_plugins(config: RolloutConfig, problems: Problems) -> RolloutPlugins:
    plugins = RolloutPlugins()

    def load(key: str, name: str, form: str, *args: Any, **kwargs: Any) -> Any:
        plugin = load_declared(key, name, form, *args, **kwargs)
        plugins.names[key] = name
        return plugin

    with problems.collect():
        if config.function:
            form = "async def rollout(context, step, *, hooks)"
            plugins.function = load("rollout.function", config.function, form, None, 1, hooks=None)
            if "hooks" not in inspect.signature(plugins.function).parameters:  # **kwargs would swallow them.
                raise ConfigError(f"rollout.function={config.function} does not take `hooks`. Declare it as `{form}`.")
    with problems.collect():
        if config.generate:
            generate = load("rollout.generate", config.generate, "async def generate(sample, context)", None, None)
            plugins.episode = lambda sampler, episode, sample: generate(sample, RolloutContext(sampler, episode))
    plugins.tools = load_tools(config, problems)
    plugins.names |= {f"rollout.tools ({name})": tool.plugin for name, tool in plugins.tools.items()}
    if config.tools and not config.generate:
        play = functools.partial(use_tools, max_turns=config.max_turns)
        plugins.episode = lambda sampler, episode, sample: play(sample, RolloutContext(sampler, episode))
    with problems.collect():
        if config.filter == "varied_rewards":
            plugins.keep = varied_rewards
        elif config.filter and ":" not in config.filter:
            raise ConfigError(f"rollout.filter={config.filter} is not known. Use varied_rewards, or file.py:name.")
        elif config.filter:
            plugins.keep = load("rollout.filter", config.filter, "def keep(group)", None)
    for name in config.hooks:
        with problems.collect():
            plugins.hooks.append(load_hooks(name))
    return plugins
