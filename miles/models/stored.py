"""What a folder's safetensors files hold, from their headers alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from miles.errors import ConfigError
from miles.models.quantization import Quantization

MXFP4_GROUP = 32  # Neighbouring inputs that share a scale.
_FLOATS = ("F64", "F32", "F16", "BF16")
_FP8_SCALES = ("_scale_inv", "_scale")  # Both multiply.
_UNUSED = (".inv_freq", ".input_scale", ".k_scale", ".v_scale")  # Derived, or for quantized activations.


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. A quantized one has `scales`, and the shape of what it stands for."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    scales: "Stored | None" = None

    @property
    def is_readable(self) -> bool:
        return self.dtype in _FLOATS or self.scales is not None


def stored_tensors(paths: Iterable[Path], quantization: Quantization | None) -> dict[str, Stored]:
    """By the name that each would have if it were not quantized."""
    found = {each.name: each for path in paths for each in _header(path) if not each.name.endswith(_UNUSED)}
    if not quantization:
        return found
    for name, each in list(found.items()):
        if each.dtype == "F8_E4M3" and len(each.shape) == 2:
            scales = next((found[name + end] for end in _FP8_SCALES if name + end in found), None)
            if scales and fp8_block(each.shape, scales.shape, quantization):
                found[name] = replace(each, scales=found.pop(scales.name))
        elif name.endswith("_blocks") and each.dtype == "U8" and each.shape[3:] == (MXFP4_GROUP // 2,):
            stem, (experts, outputs, groups, _) = name.removesuffix("_blocks"), each.shape
            if (scales := found.get(stem + "_scales")) and scales.shape == each.shape[:3]:
                shape = experts, groups * MXFP4_GROUP, outputs
                found[stem] = replace(found.pop(name), shape=shape, scales=found.pop(scales.name))
    return found


def fp8_block(shape: tuple[int, ...], scales: tuple[int, ...], quantization: Quantization) -> tuple[int, ...] | None:
    """The rows and columns that each scale is for, if there are as many scales as that takes."""
    if block := quantization.block:
        return block if scales == tuple(-(-size // step) for size, step in zip(shape, block, strict=True)) else None
    return {1: shape, shape[0]: (1, shape[1])}.get(math.prod(scales))


def _header(path: Path) -> list[Stored]:
    if not path.is_file():
        raise ConfigError(f"model.path={path.parent} has no {path.name}. Use a model whose weights are safetensors.")
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            views = {name: file.get_slice(name) for name in names}
            return [Stored(path, name, view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()]
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"model.path={path.parent}: cannot read {path.name} ({error}). Download it again.") from None
