"""Copies a function to other processes with all that it captures, by the cloudpickle that comes with Ray."""

import functools
import importlib
import io
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ray import cloudpickle
from ray.cloudpickle.cloudpickle import _make_skeleton_class, _make_skeleton_enum

_CACHED = type(functools.cache(len))


def dumps(value: Any, unimportable: Iterable[ModuleType], named: Mapping[int, tuple[str, str]]) -> bytes:
    """What the `unimportable` modules define is copied. Objects whose ids are `named` are imported by that name."""
    with ExitStack() as stack:
        for module in unimportable:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.named = named
        pickler.dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Cloudpickle's pickler, for what version 3.1.2 gets wrong here."""

    named: Mapping[int, tuple[str, str]]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.named:
            return _imported, self.named[id(value)]
        if isinstance(value, _CACHED):  # It would be looked up in a __main__ that only the driver has.
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and reduced[0] in (_make_skeleton_class, _make_skeleton_enum):
            # With its tracking id, loading a class in the notebook that defined it would replace the class's methods.
            *arguments, _, extra = reduced[1]
            return reduced[0], (*arguments, None, extra), *reduced[2:]
        return reduced


def _imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
