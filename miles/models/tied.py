"""Tells whether a stored LM head is a copy of the embedding, without reading either into memory whole."""

import json
import math

import numpy as np

from miles.models.stored import Stored

_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no bfloat16.
_CHUNK = 2**22
# A copy in another dtype differs by its rounding: bfloat16's is the coarsest, and float16 loses the tiniest values.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 2**-24


def are_copies(first: Stored, second: Stored) -> bool:
    one, other = _mapped(first), _mapped(second)
    if one is None or other is None or one.size != other.size:
        return False
    pairs = ((one[start : start + _CHUNK], other[start : start + _CHUNK]) for start in range(0, one.size, _CHUNK))
    if one.dtype == other.dtype:
        return all(np.array_equal(a, b) for a, b in pairs)
    return all(np.allclose(_floats(a), _floats(b), _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING) for a, b in pairs)


def _mapped(stored: Stored) -> np.ndarray | None:
    with stored.path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(size))[stored.name]
    if entry["dtype"] not in _STORED_AS:
        return None
    offset = 8 + size + entry["data_offsets"][0]
    return np.memmap(stored.path, np.dtype(_STORED_AS[entry["dtype"]]), "r", offset, (math.prod(entry["shape"]),))


def _floats(values: np.ndarray) -> np.ndarray:
    is_bfloat16 = values.dtype.kind == "u"
    return (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values.astype(np.float32)
