"""Tells whether a Megatron checkpoint in the `torch_dist` format was converted from a Hugging Face folder.

It compares a piece of the embedding, and of the last attention's output projection, which fine-tuning also changes
under a frozen embedding. Converting renames those two and does not rearrange them.
"""

import io
import pickle
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_EMBEDDING = "embedding.word_embeddings.weight"
_PROJECTION = re.compile(r"decoder\.layers\.(?:(\d+)\.)?self_attention\.linear_proj\.weight")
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
    found, projections = {}, {}
    for index, place in places.items():
        name, offset = index.fqn.removeprefix("language_model."), list(getattr(index, "offset", None) or ())
        if any(offset[-2:]):
            continue
        if name == _EMBEDDING:
            found["embed_tokens.weight"] = place
        elif match := _PROJECTION.fullmatch(name):  # Equal layers are stacked in one tensor.
            projections[int(match[1] or offset[0])] = place
    if projections:
        found[f"layers.{max(projections)}.self_attn.o_proj.weight"] = projections[max(projections)]
    return found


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
    piece = piece.flatten(0, -2)[:_ROWS]
    with safe_open(path, "pt") as stored:
        tensor = stored.get_slice(name)
        if tensor.get_dtype().startswith("F8"):
            return None
        rows, columns = map(min, piece.shape, tensor.get_shape())  # Megatron pads the vocabulary.
        return bool(torch.equal(tensor[:rows, :columns].to(piece.dtype), piece[:rows, :columns]))
