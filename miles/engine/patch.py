"""An engine's half of a delta: it changes some elements of tensors that SGLang has fused and divided among its ranks.

Only SGLang's loaders know where an element lies. So they load tensors that are NaN wherever nothing has changed, and
each NaN that lands in a parameter then gives way to the value that was there.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from miles.devices.changes import fill_in
from miles.models.weights import HfTensor

NamedTensors = Sequence[tuple[str, Tensor]]


@contextmanager
def patching(module: Any, tensors: Mapping[str, HfTensor], delta: NamedTensors) -> Iterator[NamedTensors]:
    """Gives what is to be loaded inside. `delta` is laid out as `Bucket.as_delta` says."""
    *named, (_, values), (_, gaps) = delta
    patched = [tensors[name] for name, tensor in named if not tensor.numel()]
    sizes = [each.size for each in patched]
    flat = values.new_full((sum(sizes),), torch.nan)
    flat[gaps.view(torch.int16).cumsum(0)] = values
    expanded = {each.name: part.view(each.shape) for each, part in zip(patched, flat.split(sizes), strict=True)}
    names = {weight.sglang for each in patched for weight in each.weights}
    before = [(parameter := operator.attrgetter(name)(module), parameter.data.clone()) for name in names]
    yield [(name, expanded.get(name, tensor)) for name, tensor in named]
    for parameter, old in before:
        fill_in(parameter.data, old)
