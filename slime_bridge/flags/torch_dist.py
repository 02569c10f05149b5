"""Tells whether a Megatron checkpoint in the `torch_dist` format was converted from a Hugging Face folder.

It compares a piece of the embedding, and of several kinds of projection in the last layer that has each. A merged
adapter may have changed only one of them. Converting renames these pieces and does not rearrange them.
"""

import io
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_EMBEDDING = "embedding.word_embeddings.weight"
_IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)\.weight")
_EXPERT = "mlp.experts.0.down_proj"  # A model that publishes its experts fused has none, and they are not compared.
_QUERIES, _VALUES = "self_attn.q_proj", "self_attn.v_proj"
_PROJECTIONS = {
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.linear_qkv": _QUERIES,
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.experts.experts.linear_fc2": _EXPERT,
    "mlp.experts.experts.0.linear_fc2": _EXPERT,
}
_TEXT_MODEL = re.compile(r"(model\.|language_model\.|text_model\.)+")
_ROWS = 4096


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
    """False too if either cannot be read. Of an FP8 model, only the embedding is compared."""
    if not ((checkpoint / ".metadata").is_file() and any(model.glob("*.safetensors"))):
        return False
    from safetensors import SafetensorError

    try:
        stored = _stored_tensors(model)
        results = [
            _agrees(checkpoint, place, *stored[name])
            for name, place in _pieces(checkpoint).items()
            if name in stored or _EXPERT not in name
        ]
    except (OSError, EOFError, KeyError, AttributeError, RuntimeError, pickle.UnpicklingError, SafetensorError):
        return False
    return True in results and False not in results


def _pieces(checkpoint: Path) -> dict[str, Any]:
    """By Hugging Face's name, where the tensor's first piece is stored, or for values its last."""
    with (checkpoint / ".metadata").open("rb") as file:
        places = _Unpickler(file).load().storage_data
    found = {}
    projections: dict[str, dict[tuple[int, int], Any]] = {}  # By the layer and the first row.
    for index, place in places.items():
        name, offset = index.fqn.removeprefix("language_model."), list(getattr(index, "offset", None) or ())
        if name == _EMBEDDING and not any(offset):
            found["embed_tokens.weight"] = place
        elif (match := _IN_LAYER.fullmatch(name)) and (kind := _PROJECTIONS.get(match[2])):
            layer = int(match[1] or offset.pop(0))  # Equal layers are stacked in one tensor, and so are experts.
            if not any(offset):
                projections.setdefault(kind, {})[layer, 0] = place
            if kind == _QUERIES:
                projections.setdefault(_VALUES, {})[layer, offset[0]] = place
    return found | {f"layers.{max(each)[0]}.{name}.weight": each[max(each)] for name, each in projections.items()}


def _stored_tensors(model: Path) -> dict[str, tuple[Path, str]]:
    from safetensors import safe_open

    found: dict[str, tuple[Path, str]] = {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {
                name[start.end() :]: (path, name) for name in list(file.keys()) if (start := _TEXT_MODEL.match(name))
            }
    return found


def _agrees(checkpoint: Path, place: Any, path: Path, name: str) -> bool | None:
    """None for a quantized tensor."""
    import torch
    from safetensors import safe_open

    with (checkpoint / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        piece = torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
    piece = piece.flatten(0, -2)
    with safe_open(path, "pt") as stored:
        tensor = stored.get_slice(name)
        if tensor.get_dtype().startswith("F8"):
            return None
        rows, columns = map(min, piece.shape, tensor.get_shape())  # Megatron pads the vocabulary.
        # It interleaves queries, keys and values, so only the first and the last row have one place in every model.
        if _VALUES in name:
            return bool(torch.equal(tensor[tensor.get_shape()[0] - 1 :].to(piece.dtype), piece[-1:]))
        rows = min(rows, 1 if _QUERIES in name else _ROWS)
        return bool(torch.equal(tensor[:rows, :columns].to(piece.dtype), piece[:rows, :columns]))
