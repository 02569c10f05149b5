"""The user's advantage and loss functions."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from miles.algorithms.catalog import has_reference
from miles.config.training import AlgorithmConfig
from miles.errors import ConfigError, MilesError, Problems
from miles.plugins import check_signature, load_plugin
from miles.sample import Sample

ADVANTAGE, LOSS = "algorithm.advantage", "algorithm.loss"
_FORMS = {ADVANTAGE: "def advantage(samples: list[Sample]) -> list[float]", LOSS: "def loss(tokens) -> Tensor"}


def plugin_names(config: AlgorithmConfig) -> dict[str, str]:
    return {key: name for key, name in {ADVANTAGE: config.advantage, LOSS: config.loss}.items() if name}


def check_plugins(config: AlgorithmConfig, problems: Problems) -> None:
    for key, name in plugin_names(config).items():
        with problems.collect():
            plugin = load_plugin(key, name)
            check_signature(f"{key}={name}", plugin, _FORMS[key], None)
            if inspect.iscoroutinefunction(plugin):
                raise ConfigError(f"{key}={name} is never awaited. Declare it as `{_FORMS[key]}`.")
            if key == LOSS:
                _try_loss(name, plugin, config)


def plugin_advantages(name: str, samples: Sequence[Sample]) -> list[NDArray[Any]]:
    """For each of a group's samples, an advantage for each of its response tokens."""
    result = load_plugin(ADVANTAGE, name)(list(samples))
    try:
        pairs = zip(result, samples, strict=True)
        found = [np.broadcast_to(np.asarray(each, np.float64), len(sample.response_ids)) for each, sample in pairs]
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


def _try_loss(name: str, plugin: Callable[[Any], Any], config: AlgorithmConfig) -> None:
    import torch

    from miles.algorithms.losses import Tokens

    if name.startswith("__main__:"):
        raise ConfigError(f"{LOSS}={name}: a worker cannot import the running script. Move it to a file of its own.")
    old, advantages = torch.tensor([-0.5, -1.0, -2.0]), torch.tensor([1.0, -1.0, 0.0])
    reference, teacher = old if has_reference(config) else None, old if config.teacher else None
    try:
        plugin_losses(plugin, Tokens(old.clone().requires_grad_(), old, old, advantages, reference, teacher))
    except MilesError as error:
        raise ConfigError(str(error)) from None
    except Exception:
        raise ConfigError(f"{LOSS}={name} fails on made-up tokens. Fix it:\n{traceback.format_exc()}") from None
