"""Tells whether a Megatron checkpoint in the `torch_dist` format was converted from a Hugging Face folder.

It compares a piece of the embedding, and of three kinds of projection in the last layer that has each. A merged adapter
may have changed only one of them. Converting renames these pieces and does not rearrange them.
"""

import io
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_EMBEDDING = "embedding.word_embeddings.weight"
_IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)\.weight")
_PROJECTIONS = {
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.linear_qkv": "self_attn.q_proj",
    "mlp.linear_fc2": "mlp.down_proj",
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
        results = [_agrees(checkpoint, place, *stored[name]) for name, place in _pieces(checkpoint).items()]
    except (OSError, EOFError, KeyError, AttributeError, RuntimeError, pickle.UnpicklingError, SafetensorError):
        return False
    return True in results and False not in results


def _pieces(checkpoint: Path) -> dict[str, Any]:
    """By Hugging Face's name, where a piece that starts in the tensor's corner is stored."""
    with (checkpoint / ".metadata").open("rb") as file:
        places = _Unpickler(file).load().storage_data
    found = {}
    projections: dict[str, dict[int, Any]] = {}
    for index, place in places.items():
        name, offset = index.fqn.removeprefix("language_model."), list(getattr(index, "offset", None) or ())
        if any(offset[-2:]):
            continue
        if name == _EMBEDDING:
            found["embed_tokens.weight"] = place
        elif (match := _IN_LAYER.fullmatch(name)) and match[2] in _PROJECTIONS:
            layer = int(match[1] or offset[0])  # Equal layers are stacked in one tensor.
            projections.setdefault(_PROJECTIONS[match[2]], {})[layer] = place
    return found | {f"layers.{max(each)}.{name}.weight": each[max(each)] for name, each in projections.items()}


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
    # Megatron interleaves queries with keys and values, so only their first row is in the same place for every model.
    piece = piece.flatten(0, -2)[: 1 if ".q_proj." in name else _ROWS]
    with safe_open(path, "pt") as stored:
        tensor = stored.get_slice(name)
        if tensor.get_dtype().startswith("F8"):
            return None
        rows, columns = map(min, piece.shape, tensor.get_shape())  # Megatron pads the vocabulary.
        return bool(torch.equal(tensor[:rows, :columns].to(piece.dtype), piece[:rows, :columns]))
