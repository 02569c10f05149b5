"""A revision belongs to the model that was named when it was set, and does not pass to another."""

from collections.abc import Iterable, Mapping
from typing import Any

_MODEL_OF = {"model.revision": "model.path", "algorithm.teacher_revision": "algorithm.teacher"}


def stale_revisions(layers: Iterable[Mapping[str, Any]]) -> list[str]:
    """The revision keys whose model a later layer replaces. Each layer has dotted keys, and overrides those before."""
    models: dict[str, Any] = {}
    owners: dict[str, Any] = {}
    for layer in layers:
        for revision, model in _MODEL_OF.items():
            models[revision] = layer.get(model, models.get(revision))
            if revision in layer:
                owners[revision] = models[revision]
    return [revision for revision, owner in owners.items() if owner and owner != models[revision]]
