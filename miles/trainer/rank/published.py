"""Weights in the tensors of a Hugging Face folder. Reading dequantizes them, a few rows at a time."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from miles.models.quantization import Quantization
from miles.models.stored import MXFP4_GROUP, Stored, fp8_block
from miles.models.weights import Place, Weight

_CHUNK = 2**20  # Numbers that are dequantized at once.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By the low three bits. The fourth is the sign.
_SCALE_BIAS = 127


def weight_in(tensor: Tensor, weight: Weight) -> Tensor:
    """A view of the whole tensor that the weight lies in."""
    if not (place := weight.place):
        return tensor
    matrix = tensor if place.expert is None else tensor[place.expert]
    return (matrix.T if place.transposed else matrix)[_slice(place.rows)].view(weight.shape)


class FolderReader:
    """Reads parts of a folder's tensors. The files are mapped, so that nothing else is read."""

    def __init__(self, found: dict[str, Stored], quantization: Quantization | None) -> None:
        self._found, self._quantization = found, quantization
        self._open = functools.lru_cache(4)(_open)

    def read(self, weight: Weight, box: tuple[slice, ...], out: Tensor) -> None:
        """Copies `weight[box]` to `out`."""
        if weight.hf in self._found or not weight.place:
            self._copy(Place(weight.hf, weight.shape, range(weight.shape[0])), box, out)
        else:
            self._copy(weight.place, box, out)

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """In its own type, or in this one if it is quantized."""
        stored = self._found[name]
        if not stored.scales:
            return self._open(stored.path).get_tensor(stored.name)
        out = torch.empty(stored.shape, dtype=dtype)
        for expert, matrix in enumerate(out.mT) if out.ndim == 3 else [(None, out)]:
            self._copy(Place(name, stored.shape, range(len(matrix)), expert, out.ndim == 3), (slice(None),) * 2, matrix)
        return out

    def _copy(self, place: Place, box: tuple[slice, ...], out: Tensor) -> None:
        stored, rows = self._found[place.tensor], place.rows[box[0]]
        expert = () if place.expert is None else (place.expert,)
        step = max(1, _CHUNK // math.prod(out.shape[1:])) if stored.scales else max(1, len(rows))
        for start in range(0, len(rows), step):
            some, target = rows[start : start + step], out[start : start + step]
            if stored.scales and expert:
                values = self._mxfp4(stored, stored.scales, (*expert, _slice(some)), out.device)
            elif stored.scales:
                values = self._fp8(stored, stored.scales, some, out.device)
            elif place.transposed:
                values = self._part(stored, (*expert, slice(None), _slice(some))).T
            else:
                values = self._part(stored, (*expert, _slice(some)))
            target.copy_(values.flatten(1)[:, box[1]] if box[1:] else values)

    def _fp8(self, stored: Stored, scales: Stored, rows: range, device: torch.device) -> Tensor:
        block = self._quantization and fp8_block(stored.shape, scales.shape, self._quantization)
        assert block
        (height, width), columns = block, stored.shape[1]
        factors = self._open(scales.path).get_tensor(scales.name).float().view(-1, -(-columns // width))
        factors = factors[torch.tensor(rows) // height].to(device).repeat_interleave(width, 1)[:, :columns]
        return _looked_up(_fp8_values(device), self._part(stored, (_slice(rows),))).view_as(factors).mul_(factors)

    def _mxfp4(self, blocks: Stored, scales: Stored, index: tuple[int | slice, ...], device: torch.device) -> Tensor:
        """A scale is a power of two."""
        powers = self._part(scales, index).to(device).float().sub_(_SCALE_BIAS).exp2_()
        values = _looked_up(_fp4_pairs(device), self._part(blocks, index))
        return values.view(*powers.shape, MXFP4_GROUP).mul_(powers[..., None]).flatten(1)

    def _part(self, stored: Stored, index: tuple[int | slice, ...]) -> Tensor:
        return self._open(stored.path).get_tensor(stored.name)[index]


@functools.cache
def _fp8_values(device: torch.device) -> Tensor:
    """By byte. On a CPU, looking them up is faster than torch's conversion."""
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


@functools.cache
def _fp4_pairs(device: torch.device) -> Tensor:
    """By byte, which has the first value in its low half."""
    values = [*_FP4, *(-each for each in _FP4)]
    return torch.tensor([(low, high) for high in values for low in values], device=device)


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """The bytes go to the table's device first, so that a GPU does the work."""
    return table.index_select(0, codes.view(torch.uint8).flatten().to(table.device).int())


def _open(path: Path) -> Any:
    return safe_open(path, framework="pt")


def _slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
