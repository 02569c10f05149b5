"""Loads and checks all that a user brings: the model, the prompts, the reward and other plug-ins."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from miles.agents.attempts import AttemptGrader
from miles.agents.program import Program
from miles.algorithms.catalog import algorithm_of
from miles.config.entries import entry_title, held_out_sets, named_sets, source_names
from miles.config.inputs import DataConfig, plain_name
from miles.config.schema import Config
from miles.data import PromptSet, Tokenizer, load_prompts
from miles.data.loading import RecordCheck
from miles.data.offer import Offer
from miles.data.roster import Roster
from miles.data.sources import TaskReader, resolve_sources
from miles.data.tasks import PROBLEM_FIELD
from miles.environments.openenv import row_problem
from miles.errors import ConfigError, Problems
from miles.models import ModelSpec
from miles.plan.sources import entries_by_set, evaluation_sets, key_of_set
from miles.plan.tasks import leave_out_unrunnable
from miles.plan.tokens import default_longest_prompt, prompt_limit
from miles.plan.validation import evaluates_replies, is_scored_by_loss
from miles.rewards.by_source import for_set, for_source, has_own_reward
from miles.rewards.grader import Grader, NoReward
from miles.rollout.evaluation import EvalSet, load_eval_function
from miles.rollout.sampler import INPUT_MARGIN, OUTPUT_MARGIN


@dataclass(frozen=True)
class Prompts:
    """A run's training prompts, if it trains, and its evaluation sets."""

    training: PromptSet | None
    evaluation: list[EvalSet]
    cautions: tuple[str, ...] = ()  # Of the tasks that cannot be run.


def make_grader(config: Config, training: bool) -> Grader:
    """An algorithm that learns from no reward needs one only to evaluate."""
    algorithm, reward = algorithm_of(config.algorithm), config.reward
    is_set, evaluates = reward.function or reward.group_function, evaluates_replies(config)
    if training and config.run.replay_from:  # The samples have their rewards.
        return NoReward()
    if (config.agent.is_set or config.openenv.url) and not is_set:  # Each task's tests score it, or the server.
        return NoReward()
    if not algorithm.advantages and not evaluates and (algorithm.supervised or (training and not is_set)):
        return NoReward()
    if training and config.algorithm.teacher and not is_set and not evaluates:
        raise ConfigError("reward.function is not set. To learn from the teacher alone, set algorithm.name=distill.")
    return AttemptGrader(reward) if config.agent.is_set else Grader(reward)


def check_sources(config: Config, training: bool, gym: TaskReader, problems: Problems) -> None:
    """What can be said of the prompt files without a tokenizer."""
    if config.eval.function:
        with problems.collect():
            load_eval_function(config.eval.function)
    for name, entries in entries_by_set(config, training, problems).items():
        with problems.collect():
            resolve_sources(key_of_set(name), entries, gym=gym)
        for entry in entries:
            if config.agent.is_set and entry.options.get("system_prompt"):
                title = entry_title(key_of_set(name), entry.name or entry.path)
                problems.add(f"An agent writes its own system prompt. Move the system_prompt of {title} into it.")


def prompt_room(
    config: Config, budget_key: str, budget: int, context: int, supervised: bool, is_evaluation: bool = False
) -> int:
    """The tokens that a context leaves for a prompt, beside a reply of `budget`."""
    room = context - max(budget + OUTPUT_MARGIN, INPUT_MARGIN)
    limit_key, limit = prompt_limit(config, is_evaluation)
    if room < 1:
        raise ConfigError(f"{budget_key}={budget} leaves no room for a prompt in a context of {context}. Lower it.")
    if (limit or 0) > room and not supervised:
        raise ConfigError(
            f"{limit_key}={limit} and {budget_key}={budget} do not fit a "
            f"context of {context} tokens. Lower one, such as the first to {room}."
        )
    return room


def _record_check(
    grader: Grader | None, program: Program | None, set_name: str | None, source: str | None
) -> RecordCheck:
    """A record is checked against its own source's reward alone. There is no `grader` if a reward has a mistake."""
    own = for_source(for_set(grader, set_name), source) if grader else NoReward()
    if not program:
        return lambda label, metadata: metadata.get(PROBLEM_FIELD) or own.check_record(label, metadata)
    is_scored = not grader or has_own_reward(for_set(grader, set_name), source)
    return lambda label, metadata: own.check_record(label, metadata) or program.check_record(label, metadata, is_scored)


def _data_options(config: Config) -> DataConfig:
    """A field that names an agent's container holds no picture, whatever it is called."""
    is_taken = plain_name(config.agent.image_key or "") in ("image", "images")
    return replace(config.data, image_key=None) if is_taken and config.data.image_key == "images" else config.data


def _with_reset(check: RecordCheck) -> RecordCheck:
    return lambda label, metadata: check(label, metadata) or row_problem(metadata)


def read_prompts(
    config: Config,
    model: ModelSpec,
    tokenizer: Tokenizer,
    grader: Grader | None,
    program: Program | None,
    context: int,
    training: bool,
    held_before: Roster | None,
    offer: Offer | None = None,
    gym: TaskReader | None = None,
) -> Prompts:
    supervised = training and algorithm_of(config.algorithm).supervised
    entries = entries_by_set(config, training, unread := Problems())
    unread.raise_any()
    load_any = functools.partial(
        load_prompts, _data_options(config), tokenizer, vocab_size=model.vocab_size, tower=model.tower, gym=gym
    )

    def read(name: str | None, budget_key: str, budget: int) -> PromptSet:
        key, path = key_of_set(name), entries[name]
        check = {source: _record_check(grader, program, name, source) for source in source_names(path)}
        if config.openenv.url:
            check = {source: _with_reset(own) for source, own in check.items()}
        load = functools.partial(load_any, key=key, path=path, check=check, offer=offer)
        limit_key, limit = prompt_limit(config, name is not None)
        room, most = (
            prompt_room(config, budget_key, budget, each, supervised, name is not None)
            for each in (context, model.context_length)
        )
        allowed = min(limit or default_longest_prompt(config) or most, most)
        found = load(max_prompt_tokens=min(room, allowed))
        if found.images and config.agent.harness:
            raise ConfigError(
                f"{key} has images, and agent.harness={config.agent.harness} takes its prompt only as text. "
                "Use an agent.command that reads messages, or set data.image_key=null."
            )
        if room < allowed and found.dropped and (count := len(load(max_prompt_tokens=allowed)) - len(found)):
            raise ConfigError(
                f"{key}: {count:,} prompts are over the {room:,} tokens that this device has planned room for. "
                f"Set {limit_key}: to {room} to leave them out, or higher to plan for them."
            )
        return found

    def read_with_replies(name: str | None = None) -> PromptSet:
        longest = min(prompt_limit(config, name is not None)[1] or model.context_length, model.context_length)
        where: dict[str, Any] = {} if name is None else {"key": "eval.path", "path": entries[name]}
        return load_any(max_prompt_tokens=longest, supervised=True, **where)

    problems, prompts, held_out, sets = Problems(), None, None, []
    with problems.collect():
        if supervised or (config.eval.holdout and is_scored_by_loss(config, is_held_out=True)):
            prompts = read_with_replies()
        elif training or config.eval.holdout:
            prompts = read(None, "rollout.max_new_tokens", config.rollout.max_new_tokens)
        if prompts is not None and config.eval.holdout:
            prompts, held_out = prompts.split_holdout(config.eval.holdout, held_before)
    parts = held_out.by_source() if held_out else {}
    held = {name: parts[source] for name, source in held_out_sets(named_sets(config.eval.path), parts).items()}
    for name, settings in evaluation_sets(config).items():
        with problems.collect():
            if is_scored_by_loss(config, is_held_out=not settings.path):
                if own := read_with_replies(name) if settings.path else held.get(name):
                    sets.append(EvalSet(name, own, settings, by_loss=True))
                continue
            key = (
                "eval.max_new_tokens"
                if settings.max_new_tokens != config.rollout.max_new_tokens
                else "rollout.max_new_tokens"
            )
            own = read(name, key, settings.max_new_tokens or 0) if settings.path else held.get(name)
            if own:
                sets.append(EvalSet(name, own, settings))
    problems.raise_any()
    if program and program.unrunnable:
        prompts, cautions = leave_out_unrunnable(prompts, sets, program.unrunnable)
        return Prompts(prompts, sets, cautions)
    return Prompts(prompts, sets)
