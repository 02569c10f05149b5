"""Which modules `lora.targets` names, by PEFT's rules."""

import re
from collections.abc import Iterator
from typing import Any

from miles.errors import ConfigError
from miles.models.adapter import DOWNS, GATES_AND_UPS, modules_of
from miles.models.feed_forwards import Experts
from miles.models.spec import ModelSpec

_EVERY_MODULE = "all-linear"


def targeted_modules(model: ModelSpec, targets: Any) -> tuple[frozenset[str], ...]:
    """For each layer. Experts also answer to the names of their projections, as they do in PEFT."""
    if targets in (None, _EVERY_MODULE, [_EVERY_MODULE]):
        return tuple(map(modules_of, model.layers))
    patterns = _patterns(targets)
    unmatched, chosen = set(patterns), []
    for index in range(model.num_layers):
        found: dict[str, set[str]] = {}
        for module, name in _names(model, index):
            if matching := {target for target, pattern in patterns.items() if pattern.fullmatch(name)}:
                unmatched -= matching
                found.setdefault(module, set()).add(name)
        if len(halves := found.get(GATES_AND_UPS, set())) == 1 and not min(halves).endswith(GATES_AND_UPS):
            raise ConfigError(
                f"lora.targets names {min(halves)}, but an expert's gate and up projections are one matrix. Name both."
            )
        chosen.append(frozenset(found))
    if unmatched:
        known = sorted(
            {name.rpartition(".")[2] for index in range(model.num_layers) for _, name in _names(model, index)}
        )
        raise ConfigError(
            f"lora.targets has {', '.join(sorted(unmatched))}, which names no linear layer in the model's blocks. "
            f"Use some of: {', '.join(known)}."
        )
    return tuple(chosen)


def _patterns(targets: Any) -> dict[str, re.Pattern[str]]:
    """Text that is only names and commas is a list: as a regular expression, it could match nothing."""
    if isinstance(targets, str) and re.fullmatch(r"[\w\s,]+", targets):
        targets = targets.replace(",", " ").split()
    if isinstance(targets, list) and targets and all(isinstance(each, str) for each in targets):
        return {each: re.compile(rf"(.*\.)?{re.escape(each)}") for each in targets}
    try:
        return {targets: re.compile(targets)}
    except (TypeError, re.error):
        raise ConfigError(f"lora.targets={targets} is neither a list of names nor a regular expression.") from None


def _names(model: ModelSpec, index: int) -> Iterator[tuple[str, str]]:
    """Each module with each of its whole names."""
    layer, start = model.layers[index], f"{model.names.in_memory}layers.{index}."
    yield from ((module, start + module) for module in modules_of(layer))
    if isinstance(experts := layer.feed_forward, Experts):
        for module, projection in zip((GATES_AND_UPS, GATES_AND_UPS, DOWNS), experts.projections, strict=True):
            yield module, f"{start}mlp.experts.{projection}"
