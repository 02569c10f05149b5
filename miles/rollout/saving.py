"""Groups in a checkpoint: JSON and arrays, from which every value comes back with its type, and no code runs."""

import base64
import datetime
from array import array
from collections.abc import Callable, Mapping
from dataclasses import fields
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any
from uuid import UUID

import numpy as np

from miles.image import Image
from miles.routing import Routing
from miles.sample import COLUMNS, Group, Sample, columns_of, group_from_json, sample_fields
from miles.secrecy import masked, revealed
from miles.stored import DepotLost

_TYPE = "__type__"
_FIELDS = {each.name for each in fields(Sample)}
_TOKENS = COLUMNS | {"prompt_ids": "i"}
_AS_THEY_ARE = {*_TOKENS, "status", "error", "draws"}
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    **{kind: kind for kind in (Decimal, Fraction, PosixPath, UUID, complex)},
    datetime.date: datetime.date.fromisoformat,
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: decode for kind, decode in _FROM_TEXT.items()},
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
    "bytes": base64.b64decode,
    "scalar": lambda held: held[()],
    "secret": revealed,
}


def save_group(group: Group) -> dict[str, Any]:
    """One that holds an object of another type, or has lost its tokens, is saved empty. A resume plays it again."""
    try:
        saved = {"number": group.number, "samples": list(map(_save_sample, group.samples))}
    except (TypeError, RecursionError, DepotLost):
        return saved_empty(group)
    images = {each.file_name: np.frombuffer(each.data, np.uint8) for x in group.samples for each in x.images}
    return saved | {"images": images} if images else saved


def saved_empty(group: Group) -> dict[str, Any]:
    return {"number": group.number, "samples": None}


def restore_group(saved: Mapping[str, Any]) -> Group | None:
    if saved["samples"] is None:
        return None
    samples = [
        {name: _as_lists(value) if name in _AS_THEY_ARE else _decoded(value) for name, value in each.items()}
        for each in saved["samples"]
    ]
    extras = [(each.pop("routing", None), each.pop("added", {})) for each in samples]
    images = {name: Image(data.tobytes()) for name, data in saved.get("images", {}).items()}
    group = group_from_json({"number": saved["number"], "samples": samples}, images.__getitem__)
    for sample, (routing, added) in zip(group.samples, extras, strict=True):
        sample.routing = routing and Routing(*routing)
        vars(sample).update(added)
    return group


def _save_sample(sample: Sample) -> dict[str, Any]:
    if type(sample) is not Sample:
        raise TypeError(type(sample))
    if sample.transcript and sample.transcript.earlier:  # Its earlier contexts are not samples yet.
        raise TypeError(type(sample.transcript))
    values = sample_fields(sample)
    values |= {
        name: _as_array(own, _TOKENS[name])
        for name, own in (columns_of(sample) | {"prompt_ids": sample.prompt_ids}).items()
    }
    if sample.draws:
        values["draws"] = [
            {name: np.array(value) if isinstance(value, array) else value for name, value in vars(each).items()}
            for each in sample.draws
        ]
    if sample.routing is not None:
        values["routing"] = [sample.routing.tokens, sample.routing.experts]
    if added := {name: value for name, value in vars(sample).items() if name not in _FIELDS}:
        values["added"] = added
    return {name: value if name in _AS_THEY_ARE else _encoded(value) for name, value in values.items()}


def _as_array(values: Any, kind: str) -> Any:
    """A copy. As JSON, a large job's tokens would keep its devices waiting for a minute."""
    try:
        return np.array(array(kind, values))
    except (TypeError, OverflowError):  # A plug-in has put something unusual there.
        return list(values)


def _as_lists(value: Any) -> Any:
    """Of one of the fields that are saved as they are."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [{name: _as_lists(item) for name, item in each.items()} for each in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _encoded(value: Any) -> Any:
    """A subclass is another type."""
    kind = type(value)
    if value is None or kind in (bool, int, float) or (kind is np.ndarray and not value.dtype.hasobject):
        return value
    if kind is str:
        return value if (shown := masked(value)) == value else _tagged("secret", shown)
    if kind is list:
        return list(map(_encoded, value))
    if kind is dict and all(type(name) is str and not name.startswith("__") for name in value):
        return {name: _encoded(item) for name, item in value.items()}
    if kind in (tuple, set, frozenset, dict):
        return _tagged(kind.__name__, list(map(_encoded, value.items() if kind is dict else value)))
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if isinstance(value, np.generic):
        return _tagged("scalar", _encoded(np.array(value)))
    if kind in _FROM_TEXT:
        return _tagged(kind.__name__, str(value))
    raise TypeError(kind)


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TYPE: kind, "value": value}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if _TYPE in value:
        return _DECODERS[value[_TYPE]](_decoded(value["value"]))
    return {name: _decoded(item) for name, item in value.items()}
