"""Loads a bucket that lasts, in host memory, without SGLang's loaders, which cost half as much as the copies."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from miles.devices.copying import copy_each
from miles.models.weights import HfTensor


class Copies:
    """The matrices that SGLang has just copied from a bucket as they are, each into some rows of a parameter.

    `metadata` is as in SGLang's `flattened_bucket` format. The `rest` of it still needs the loaders.
    """

    def __init__(self, module: Any, tensors: Mapping[str, HfTensor], flat: Tensor, metadata: Sequence[Any]) -> None:
        sent = {each.name: flat[each.start_idx : each.end_idx].view(each.dtype).view(each.shape) for each in metadata}
        stacks = defaultdict(list)
        for tensor in tensors.values():
            stacks[tensor.weights[0].sglang].append(tensor)
        self._targets: dict[str, Tensor] = {}
        for parameter, stack in stacks.items():
            if all(each.name in sent and len(each.shape) == 2 and each.is_only_copied for each in stack):
                held = operator.attrgetter(parameter)(module).data
                self._targets |= _rows_holding(held, {each.name: sent[each.name] for each in stack})
        self._mapped = flat  # torch finds a mapping that is still held: the same address, and no new page faults.
        self._sources = [sent[name] for name in self._targets]
        self.rest = [each for each in metadata if each.name not in self._targets]

    def repeat(self) -> None:
        copy_each(list(self._targets.values()), self._sources)


def _rows_holding(parameter: Tensor, matrices: dict[str, Tensor]) -> dict[str, Tensor]:
    """Nothing, unless the parameter is in host memory too, and is just these, one below the other."""
    heights = list(map(len, matrices.values()))
    if not parameter.is_cpu or sum(heights) != len(parameter):
        return {}
    rows = dict(zip(matrices, parameter.split(heights), strict=True))
    return rows if all(rows[name].equal(matrix) for name, matrix in matrices.items()) else {}
