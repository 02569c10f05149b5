"""Tells whether a Megatron checkpoint in the `torch_dist` format was converted from a Hugging Face folder.

Converting renames, fuses, splits and transposes tensors, each family in its own way, and changes no value. So the two
are compared part by part, such as a layer or the tower, by how often each value occurs in that part.
"""

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

_EMBEDDING, _HEAD, _NORM, _TOWER = "embed_tokens", "lm_head", "norm", "tower"
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": _EMBEDDING,
    "output_layer.weight": _HEAD,
    "decoder.final_layernorm.weight": _NORM,
}
_MEGATRON_LAYER = re.compile(r"decoder\.layers\.(\d+)?")
_PUBLISHED_PART = re.compile(rf"(?:model\.|language_model\.|text_model\.)*(layers\.\d+|{_EMBEDDING}|{_HEAD}|{_NORM})\.")
_NOT_COMPARED = re.compile(r"(^|\.)(mtp|optimizer|_extra_state|inv_freq|position_ids)\b")  # A run reads none of these.
_UNQUANTIZED = ("F32", "F16", "BF16")
_THREADS, _VALUES_AT_ONCE = 8, 2**20


class _Piece(NamedTuple):
    """Where a conversion stores a part of a tensor, and the row at which that part starts."""

    place: Any
    first_row: int


class _Tensor(NamedTuple):
    """A tensor of a Hugging Face folder."""

    file: Path
    name: str
    shape: list[int]
    is_quantized: bool


class _Record(SimpleNamespace):
    """In place of any class in `.metadata`."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    """Runs none of a file's code, and needs none of the packages that wrote it."""

    def find_class(self, module: str, name: str) -> Any:
        return {"torch.Size": tuple, "collections.OrderedDict": dict}.get(f"{module}.{name}", _Record)


def has_same_weights(checkpoint: Path, model: Path) -> bool:
    """False too if either cannot be read. A part that the model holds quantized cannot be compared."""
    if not ((checkpoint / ".metadata").is_file() and any(model.glob("*.safetensors"))):
        return False
    from safetensors import SafetensorError

    threads = ThreadPoolExecutor(_THREADS)
    try:
        converted, published = _converted_parts(checkpoint), _published_parts(model)
        published[_HEAD] = published[_HEAD] or published[_EMBEDDING]  # They are tied.
        parts = [part for part in converted if not any(each.is_quantized for each in published[part])]
        agreements = threads.map(lambda part: _agrees(checkpoint, part, converted[part], published[part]), parts)
        return bool(parts) and all(agreements)
    except (OSError, EOFError, KeyError, AttributeError, RuntimeError, pickle.UnpicklingError, SafetensorError):
        return False
    finally:
        threads.shutdown(cancel_futures=True)


def _converted_parts(checkpoint: Path) -> dict[str, list[_Piece]]:
    with (checkpoint / ".metadata").open("rb") as file:
        places = _Unpickler(file).load().storage_data
    parts = defaultdict(list)
    for index, place in places.items():
        name, offset = index.fqn.removeprefix("language_model."), getattr(index, "offset", None)
        if not offset or _NOT_COMPARED.search(name):  # What is no tensor has no offset.
            continue
        layer = _MEGATRON_LAYER.match(name)  # Equal layers are stacked in one tensor, with no number in its name.
        part = f"layers.{layer[1] or offset[0]}" if layer else _OUTSIDE_LAYERS.get(name, _TOWER)
        parts[part].append(_Piece(place, offset[0]))
    return parts


def _published_parts(model: Path) -> defaultdict[str, list[_Tensor]]:
    from safetensors import safe_open

    index = model / "model.safetensors.index.json"
    listed = index.read_text() if index.is_file() else None  # Mistral's folders hold the model twice.
    parts = defaultdict(list)
    for path in (path for path in model.glob("*.safetensors") if listed is None or f'"{path.name}"' in listed):
        with safe_open(path, "pt") as file:
            for name in (name for name in list(file.keys()) if not _NOT_COMPARED.search(name)):
                part, stored = _PUBLISHED_PART.match(name), file.get_slice(name)
                tensor = _Tensor(path, name, stored.get_shape(), stored.get_dtype() not in _UNQUANTIZED)
                parts[part[1] if part else _TOWER].append(tensor)
    return parts


def _agrees(checkpoint: Path, part: str, pieces: list[_Piece], tensors: list[_Tensor]) -> bool:
    if not tensors:
        return False
    rows = tensors[0].shape[0] if part in (_EMBEDDING, _HEAD) else None  # Megatron pads the vocabulary.
    converted = _value_counts(_read_piece(checkpoint, piece, rows) for piece in pieces)
    return bool(converted.equal(_value_counts(map(_read_tensor, tensors))))


def _read_piece(checkpoint: Path, piece: _Piece, rows: int | None) -> Any:
    import torch

    with (checkpoint / piece.place.relative_path).open("rb") as file:
        file.seek(piece.place.offset)
        values = torch.load(io.BytesIO(file.read(piece.place.length)), map_location="cpu", weights_only=True)
    return values if rows is None else values[: max(rows - piece.first_row, 0)]


def _read_tensor(tensor: _Tensor) -> Any:
    from safetensors import safe_open

    with safe_open(tensor.file, "pt") as file:
        return file.get_tensor(tensor.name)


def _value_counts(tensors: Iterable[Any]) -> Any:
    """How often each value of bfloat16 occurs. Zero is left out, since padding and a missing bias add it."""
    import torch

    counts = torch.zeros(2**16, dtype=torch.int64)
    for tensor in tensors:
        for values in tensor.detach().flatten().split(_VALUES_AT_ONCE):
            counts += torch.bincount(values.bfloat16().view(torch.uint16).int(), minlength=2**16)
    return counts[1:]
