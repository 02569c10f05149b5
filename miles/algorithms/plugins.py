"""The user's advantage, loss and importance functions."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from miles.algorithms.catalog import algorithm_of, has_reference
from miles.config.training import AlgorithmConfig
from miles.errors import ConfigError, MilesError, Problems
from miles.plugins import check_importable, load_declared, load_plugin, ship_plugin
from miles.sample import Sample
from miles.trainer.trie import Array
from miles.trainer.verbs import Arrays, Step

if TYPE_CHECKING:
    from torch import Tensor

ADVANTAGE, LOSS, IMPORTANCE = "algorithm.advantage", "algorithm.loss", "algorithm.importance"
_FORMS = {
    ADVANTAGE: "def advantage(samples: list[Sample]) -> list[float]",
    LOSS: "def loss(tokens) -> Tensor",
    IMPORTANCE: "def importance(old: list[Tensor], engine: list[Tensor]) -> list[Tensor]",
}


@dataclass(frozen=True)
class Tokens:
    """What the `algorithm.loss` plug-in gets. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    engine_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None
    teacher_logprobs: Tensor | None


def load_step(config: AlgorithmConfig) -> Step:
    """The algorithm's step, with the user's loss and importance in place of its own."""
    algorithm = algorithm_of(config)
    if config.loss:
        algorithm = replace(algorithm, objective=partial(_objective, load_plugin(LOSS, config.loss)))
    if config.importance:
        algorithm = replace(algorithm, importance=partial(_importance, load_plugin(IMPORTANCE, config.importance)))
    return partial(algorithm.step, algorithm)


def plugin_names(config: AlgorithmConfig) -> dict[str, str]:
    names = {ADVANTAGE: config.advantage, LOSS: config.loss, IMPORTANCE: config.importance}
    return {key: name for key, name in names.items() if name}


def shipped(config: AlgorithmConfig, folder: Path) -> AlgorithmConfig:
    """With the plug-ins that run on the ranks copied to a folder that all nodes share."""
    loss, importance = (name and ship_plugin(name, folder) for name in (config.loss, config.importance))
    return replace(config, loss=loss, importance=importance)


def check_plugins(config: AlgorithmConfig, problems: Problems) -> None:
    for key, name in plugin_names(config).items():
        with problems.collect():
            plugin = load_declared(key, name, _FORMS[key], *[None] * (1 + (key == IMPORTANCE)))
            if key != ADVANTAGE:
                _try_on_made_up_tokens(key, name, plugin, config)


def plugin_advantages(name: str, samples: Sequence[Sample]) -> list[Array]:
    """For each of a group's samples, an advantage for each of its response tokens."""
    result = load_plugin(ADVANTAGE, name)(list(samples))
    try:
        lengths = (len(sample.column("response_ids")) for sample in samples)
        found = [np.broadcast_to(np.asarray(each, np.float64), n) for each, n in zip(result, lengths, strict=True)]
        if all(np.isfinite(each).all() for each in found):
            return found
    except (TypeError, ValueError):
        pass
    raise MilesError(
        f"{ADVANTAGE}={name} gave {result!r:.100} for the {len(samples)} samples of row {samples[0].row}. "
        "For each sample, return a finite number, or a list with one for each of its response_ids."
    )


def _objective(plugin: Callable[[Tokens], Any], arrays: Arrays, _: AlgorithmConfig) -> Tensor:
    frozen = arrays.get("reference"), arrays.get("teacher")
    tokens = Tokens(arrays["logprobs"], arrays["old"], arrays["engine"], arrays["advantages"], *frozen)
    losses = plugin(tokens)
    lacks_gradient = tokens.logprobs.requires_grad and not getattr(losses, "requires_grad", False)
    if getattr(losses, "shape", None) != tokens.logprobs.shape or lacks_gradient:
        raise MilesError(
            f"{LOSS} gave {losses!r:.100}. Return a tensor with a loss for each token, computed from tokens.logprobs. "
            "miles takes the mean."
        )
    return losses


def _importance(plugin: Callable[..., Any], old: list[Any], engine: list[Any]) -> tuple[Any, dict[str, float]]:
    """Takes a tensor for each trajectory. Gives all of their tokens' weights as one, and the plug-in's metrics."""
    import torch

    result = plugin([each.clone() for each in old], [each.clone() for each in engine])
    weights, metrics = result if isinstance(result, tuple) and isinstance(result[-1], dict) else (result, {})
    shapes = [getattr(each, "shape", None) for each in weights] if isinstance(weights, list | tuple) else None
    if shapes != [each.shape for each in old]:
        raise MilesError(f"{IMPORTANCE} gave {result!r:.100}. Return a list of tensors with the shapes of `old`.")
    return torch.cat(weights).detach().float(), {f"train/{name}": float(value) for name, value in metrics.items()}


def _try_on_made_up_tokens(key: str, name: str, plugin: Callable[[Any], Any], config: AlgorithmConfig) -> None:
    import torch

    check_importable(key, name)
    old = torch.tensor([-0.5, -1.0, -2.0])
    names = ["old", "engine", *["reference"] * has_reference(config), *["teacher"] * bool(config.teacher)]
    arrays = {"logprobs": old.clone().requires_grad_(), "advantages": torch.tensor([1.0, -1.0, 0.0])}
    try:
        if key == LOSS:
            _objective(plugin, arrays | dict.fromkeys(names, old), config)
        else:
            _importance(plugin, [old, old[:2]], [old - 0.01, old[:2] + 0.01])
    except MilesError as error:
        raise ConfigError(str(error)) from None
    except Exception:
        raise ConfigError(f"{key}={name} fails on made-up tokens. Fix it:\n{traceback.format_exc()}") from None
