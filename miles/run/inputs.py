"""Loads and checks all that a user brings: the model, the prompts, the reward and other plug-ins."""

import hashlib
from dataclasses import dataclass

from miles.config.schema import Config
from miles.data import PromptSet, Tokenizer, load_prompts
from miles.data.sources import resolve_sources
from miles.errors import ConfigError, Problems
from miles.models import ModelSpec
from miles.plugins import plugin_digest
from miles.rewards import Grader
from miles.rollout.episodes import INPUT_MARGIN, OUTPUT_MARGIN
from miles.rollout.evaluation import EvalSet, eval_settings


@dataclass(frozen=True)
class Prompts:
    training: PromptSet | None
    evaluation: list[EvalSet]


def check_sources(config: Config, training: bool, problems: Problems) -> None:
    """What can be said of the prompt files without a tokenizer."""
    if training or config.eval.holdout:
        with problems.collect():
            resolve_sources("data.path", config.data.path)
    with problems.collect():
        for settings in eval_settings(config.eval, config.rollout.max_new_tokens).values():
            with problems.collect():
                if settings.path:
                    resolve_sources("eval.path", settings.path)


def read_prompts(
    config: Config, model: ModelSpec, tokenizer: Tokenizer, grader: Grader | None, context: int, training: bool
) -> Prompts:
    def read(key: str, path: object, budget_key: str, budget: int) -> PromptSet:
        room = context - max(budget + OUTPUT_MARGIN, INPUT_MARGIN)
        if room < 1:
            raise ConfigError(f"{budget_key}={budget} leaves no room for a prompt in a context of {context}. Lower it.")
        if (config.data.max_prompt_tokens or 0) > room:
            raise ConfigError(
                f"data.max_prompt_tokens={config.data.max_prompt_tokens} and {budget_key}={budget} do not fit a "
                f"context of {context} tokens. Lower one, such as the first to {room}."
            )
        return load_prompts(
            config.data,
            tokenizer,
            max_prompt_tokens=config.data.max_prompt_tokens or room,
            vocab_size=model.vocab_size,
            key=key,
            path=path,
            check=grader.check_record if grader else None,
        )

    problems, prompts, held_out, sets = Problems(), None, None, []
    if training or config.eval.holdout:
        with problems.collect():
            prompts = read("data.path", config.data.path, "rollout.max_new_tokens", config.rollout.max_new_tokens)
            if config.eval.holdout:
                prompts, held_out = prompts.split_holdout(config.eval.holdout)
    for name, settings in eval_settings(config.eval, config.rollout.max_new_tokens).items():
        with problems.collect():
            key = (
                "eval.max_new_tokens"
                if settings.max_new_tokens != config.rollout.max_new_tokens
                else "rollout.max_new_tokens"
            )
            own = read("eval.path", settings.path, key, settings.max_new_tokens or 0) if settings.path else held_out
            if own:
                sets.append(EvalSet(name, own, settings))
    problems.raise_any()
    return Prompts(prompts, sets)


def fingerprint(model: ModelSpec, prompts: PromptSet, plugins: dict[str, str]) -> dict[str, str]:
    """Digests of the contents that must not change under a resume, by the key that names each."""
    return {key: plugin_digest(key, name) for key, name in plugins.items()} | {
        "data.path": prompts.digest,
        "model.path": hashlib.sha256((model.folder / "config.json").read_bytes()).hexdigest(),
    }
