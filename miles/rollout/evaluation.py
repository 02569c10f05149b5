"""Scores the served weights on named sets of prompts, without touching training's cursor or seeds."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from miles.cluster.handle import gather
from miles.config.entries import held_out_sets, named_sets
from miles.config.entry_keys import ENTRY_KEYS
from miles.config.load import load_config
from miles.config.schema import EvalConfig
from miles.data import PromptSet
from miles.errors import ConfigError, MilesError, Problems
from miles.plugins import load_declared
from miles.rewards.by_source import for_set
from miles.rollout.batches import group_of
from miles.rollout.by_source import source_figures
from miles.rollout.checks import check_groups
from miles.rollout.context import RolloutContext
from miles.rollout.eval_figures import eval_figures
from miles.rollout.prompt_digests import prompt_digests
from miles.rollout.sampler import Sampler
from miles.sample import UNRUNNABLE, Group, Status, broke_reward, copy_of

_FUNCTION = "eval.function"
_FUNCTION_EPISODES = 24  # Its deadline, in those of an episode: by default a day, as for a step's batch.
_SAMPLES_PER_ENGINE = 512
_OWN_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "samples_per_prompt",
    "max_new_tokens",
    "pass_part",
    "pass_threshold",
)


@dataclass(frozen=True)
class EvalSet:
    """A named set of prompts to evaluate on, and how it is sampled."""

    name: str
    prompts: PromptSet
    settings: EvalConfig  # With `max_new_tokens` set.
    by_loss: bool = False  # Its records hold their replies, which the trainer scores. Nothing is sampled.

    @functools.cached_property
    def digests(self) -> dict[int, str]:
        """Of each prompt, before an episode can change it. Empty if a plug-in makes the groups."""
        samples = map(self.prompts.sample, range(len(self.prompts)))
        return {} if self.settings.function and not self.by_loss else dict(enumerate(prompt_digests(samples)))


def eval_settings(
    config: EvalConfig, max_new_tokens: int, sources: Iterable[str | None] = (None,)
) -> dict[str, EvalConfig]:
    """Each named set's path and sampling. A held-out set has no path, and each of the training `sources` has one."""
    common = replace(config, max_new_tokens=config.max_new_tokens or max_new_tokens)
    sets = {name: _own_settings(name, entry, common) for name, entry in named_sets(config.path).items()}
    if config.holdout:
        sets |= dict.fromkeys(held_out_sets(sets, sources), replace(common, path=None))
    return sets


def _own_settings(name: str, entry: Any, common: EvalConfig) -> EvalConfig:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f'eval.path: "{name}" cannot name a set. Use letters, digits, ".", "-" and "_".')
    own = entry if isinstance(entry, Mapping) else {"path": entry}
    if (unknown := sorted(set(own) - {*ENTRY_KEYS, *_OWN_KEYS})) or not own.get("path"):
        found = f"has {', '.join(unknown)}" if unknown else "has no path"
        raise ConfigError(f"eval.path.{name} {found}. A set takes: {', '.join([*ENTRY_KEYS, *_OWN_KEYS])}.")
    if own.get("name") is not None and str(own["name"]) != name:
        raise ConfigError(f'eval.path.{name} is also named "{own["name"]}". Keep one of the names.')
    reading = {key: value for key, value in own.items() if key in ENTRY_KEYS}
    common = replace(common, path=reading if len(reading) > 1 else own["path"])
    if not (own := {key: value for key, value in own.items() if key in _OWN_KEYS}):
        return common
    problems = Problems()
    typed = load_config({"eval": own}, [], problems).eval
    try:
        problems.raise_any()
    except ConfigError as error:
        raise ConfigError(*(f"In eval.path.{name}: {problem}" for problem in error.problems)) from None
    return replace(common, **{key: getattr(typed, key) for key in own})


def load_eval_function(name: str) -> Callable[..., Awaitable[Any]]:
    return load_declared(_FUNCTION, name, "async def evaluate(context, name, version, groups)", *[None] * 4)


async def evaluate(
    eval_set: EvalSet, sampler: Sampler, version: int, max_failure_rate: float
) -> tuple[list[Group], dict[str, float]]:
    settings, prompts = eval_set.settings, eval_set.prompts
    temperature = sampler.sampling.temperature * (settings.samples_per_prompt > 1)
    sampling = replace(
        sampler.sampling,
        max_new_tokens=settings.max_new_tokens or sampler.sampling.max_new_tokens,
        temperature=temperature if settings.temperature is None else settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k,
    )
    sampler = replace(sampler, sampling=sampling, salt=f"{sampler.salt}/{eval_set.name}", evaluation=True)
    sampler = replace(sampler, grader=for_set(sampler.grader, eval_set.name))
    groups = [group_of(i, prompts.sample(i), settings.samples_per_prompt) for i in range(len(prompts))]
    turns = asyncio.Semaphore(max(1, _SAMPLES_PER_ENGINE * sampler.router.engine_count // settings.samples_per_prompt))

    async def play(group: Group) -> None:
        async with turns:  # So that an episode's deadline does not run while thousands are ahead of it.
            await sampler.play(group)

    if settings.function:
        groups = await _call_function(settings.function, sampler, eval_set.name, version, groups)
    given = [Group(group.number, list(map(copy_of, group.samples))) for group in groups if settings.function]
    await gather(map(play, groups))
    again = [(number, group) for number, group in enumerate(groups) if len(group.usable) < len(group.samples)]
    for number, group in again:
        start = given[number] if given else group_of(number, prompts.sample(number), settings.samples_per_prompt)
        _restart_failed(group, start, whole=not sampler.grader.per_sample)
    await gather(play(group) for _, group in again)
    samples = [sample for group in groups for sample in group.samples]
    if others := {v for sample in samples for v in np.unique(sample.column("weight_versions")).tolist() if v >= 0} - {
        version
    }:
        raise MilesError(f"The evaluation of version {version} sampled from versions {sorted(others)}.")
    # A task that cannot be run counts as wrong in the figures, and is no sign that the run is in trouble.
    samples = [sample for sample in samples if sample.ending != UNRUNNABLE] or samples
    failed = [sample for sample in samples if sample.status is Status.FAILED or broke_reward(sample)]
    if len(failed) == len(samples) or len(failed) > max_failure_rate * len(samples):
        raise MilesError(
            f'{len(failed)} of {len(samples)} samples of the evaluation set "{eval_set.name}" failed, above '
            f"rollout.max_failure_rate={max_failure_rate:g}. The last one:\n{failed[-1].error}"
        )
    figures = eval_figures(eval_set.name, groups, settings, eval_set.digests) | {"weight_version": version}
    figures = source_figures(eval_set.name, groups, settings, eval_set.digests) | figures
    return groups, {f"eval/{eval_set.name}/{key}": value for key, value in figures.items()}


async def _call_function(name: str, sampler: Sampler, *arguments: Any) -> list[Group]:
    try:
        async with sampler.router.clock.timeout(sampler.timeout_s * _FUNCTION_EPISODES) as deadline:
            groups = await load_eval_function(name)(RolloutContext(sampler), *arguments)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise MilesError(f"{_FUNCTION} took over {_FUNCTION_EPISODES} times rollout.timeout_s. Raise that.") from None
    check_groups(groups, _FUNCTION, sampler.vocab_size)
    return groups


def _restart_failed(group: Group, start: Group, whole: bool) -> None:
    """`whole` is for a reward that compares the replies."""
    failed = {sample.index for sample in group.samples if whole or sample.status is Status.FAILED}
    kept = [sample for sample in group.samples if sample.index not in failed]
    group.samples[:] = kept + [sample for sample in start.samples if sample.index in failed]
