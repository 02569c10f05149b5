"""The user's advantage, loss and importance functions."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from miles.algorithms.catalog import has_reference
from miles.config.training import AlgorithmConfig
from miles.errors import ConfigError, MilesError, Problems
from miles.plugins import check_importable, load_declared, load_plugin, ship_plugin
from miles.sample import Sample, column

ADVANTAGE, LOSS, IMPORTANCE = "algorithm.advantage", "algorithm.loss", "algorithm.importance"
_FORMS = {
    ADVANTAGE: "def advantage(samples: list[Sample]) -> list[float]",
    LOSS: "def loss(tokens) -> Tensor",
    IMPORTANCE: "def importance(old: list[Tensor], engine: list[Tensor]) -> list[Tensor]",
}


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


def plugin_advantages(name: str, samples: Sequence[Sample]) -> list[NDArray[Any]]:
    """For each of a group's samples, an advantage for each of its response tokens."""
    result = load_plugin(ADVANTAGE, name)(list(samples))
    try:
        pairs = zip(result, samples, strict=True)
        found = [
            np.broadcast_to(np.asarray(each, np.float64), len(column(sample, "response_ids"))) for each, sample in pairs
        ]
        if all(np.isfinite(each).all() for each in found):
            return found
    except (TypeError, ValueError):
        pass
    raise MilesError(
        f"{ADVANTAGE}={name} gave {result!r:.100} for the {len(samples)} samples of row {samples[0].row}. "
        "For each sample, return a finite number, or a list with one for each of its response_ids."
    )


def plugin_losses(plugin: Callable[[Any], Any], tokens: Any) -> Any:
    losses = plugin(tokens)
    if getattr(losses, "shape", None) != tokens.logprobs.shape or (
        tokens.logprobs.requires_grad and not getattr(losses, "requires_grad", False)
    ):
        raise MilesError(
            f"{LOSS} gave {losses!r:.100}. Return a tensor with a loss for each token, computed from tokens.logprobs. "
            "miles takes the mean."
        )
    return losses


def plugin_importance(plugin: Callable[..., Any], old: list[Any], engine: list[Any]) -> tuple[Any, dict[str, float]]:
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

    from miles.algorithms.losses import Tokens

    check_importable(key, name)
    old, advantages = torch.tensor([-0.5, -1.0, -2.0]), torch.tensor([1.0, -1.0, 0.0])
    reference, teacher = old if has_reference(config) else None, old if config.teacher else None
    try:
        if key == LOSS:
            plugin_losses(plugin, Tokens(old.clone().requires_grad_(), old, old, advantages, reference, teacher))
        else:
            plugin_importance(plugin, [old, old[:2]], [old - 0.01, old[:2] + 0.01])
    except MilesError as error:
        raise ConfigError(str(error)) from None
    except Exception:
        raise ConfigError(f"{key}={name} fails on made-up tokens. Fix it:\n{traceback.format_exc()}") from None
