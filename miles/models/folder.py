"""Finds or downloads a model's folder, and checks what is in it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from miles.errors import ConfigError
from miles.models.hf_config import parse_config
from miles.models.hub import download
from miles.models.spec import EMBEDDING, HEAD, ModelSpec
from miles.models.tied import are_copies

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What goes with the weights, as glob patterns.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def find_model(name_or_folder: str, revision: str | None = None) -> tuple[ModelSpec, str | None]:
    """The model, and its commit on the hub if it came from there. Downloads only the config and the tokenizer."""
    folder, commit = find_folder(name_or_folder, revision)
    return read_config(folder, name_or_folder) if commit else read_model_spec(folder), commit


def find_shape(name_or_folder: str, revision: str | None = None) -> ModelSpec:
    """From config.json alone."""
    return read_config(find_folder(name_or_folder, revision, ["config.json"])[0], name_or_folder)


def find_folder(
    name_or_folder: str, revision: str | None, files: Sequence[str] = (*SIDE_FILES, INDEX)
) -> tuple[Path, str | None]:
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path.resolve(), None
    if path.exists() or name_or_folder.startswith((".", "/", "~")) or name_or_folder.count("/") > 1:
        raise ConfigError(
            f"model.path={name_or_folder} is not a folder. Name a folder with config.json, or a hub model."
        )
    folder = download(name_or_folder, revision, list(files), quiet=True)
    return folder, folder.name


def fetch_model(name_or_folder: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The model's local folder with its weights in it, and its commit."""
    model, commit = find_model(name_or_folder, revision)
    if commit and (missing := [name for name in weight_names(model.folder) if not (model.folder / name).exists()]):
        download(name_or_folder, commit, missing, quiet=False)
    return model.folder, commit


def read_model_spec(folder: Path) -> ModelSpec:
    spec = read_config(folder, str(folder))
    expected = spec.tensors()
    files = weight_files(folder)
    found = {name: shape for shapes in files.values() for name, shape in shapes.items()}
    unused = [name for name in found if name not in expected and name != HEAD and not name.endswith(".inv_freq")]
    faults = {
        "missing": [name for name in expected if name not in found],
        "of the wrong shape": [
            f"{name}, {found[name]} instead of {shape}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
        f"unknown to the {spec.family} family": unused,
    }
    problems = [
        f"model.path={folder}: {len(names)} tensors are {fault}, such as {names[0]}. "
        "Use weights that go with this config.json."
        for fault, names in faults.items()
        if names
    ]
    if problems:
        raise ConfigError(*problems)
    places = {name: (path, name) for path, shapes in files.items() for name in shapes}
    if spec.tied_embeddings and HEAD in places and not are_copies(places[HEAD], places[EMBEDDING]):
        raise ConfigError(
            f"model.path={folder}: config.json says tie_word_embeddings, but the weights have an {HEAD} that "
            "differs from the embedding. To keep that head, as transformers does, set tie_word_embeddings to false in "
            "a copy of the folder. To train the tied model, remove the tensor."
        )
    return spec


def weight_files(folder: Path) -> dict[Path, dict[str, tuple[int, ...]]]:
    """The name and shape of each tensor in each file."""
    files = {}
    for path in (folder / name for name in weight_names(folder)):
        if not path.is_file():
            raise ConfigError(f"model.path={folder} has no {path.name}. Use a model whose weights are safetensors.")
        try:
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                files[path] = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"model.path={folder}: cannot read {path.name} ({error}). Download it again.") from None
    return files


def weight_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    return sorted(set(_read_json(folder / INDEX).get("weight_map", {}).values()))


def read_config(folder: Path, source: str) -> ModelSpec:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model.path={source} has no config.json. Name a model in Hugging Face's format.")
    generation = folder / "generation_config.json"
    return parse_config(
        folder, source, _read_json(folder / "config.json"), _read_json(generation) if generation.exists() else {}
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise ConfigError(f"model.path: cannot read {path} ({error}). Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"model.path: {path} does not hold a JSON object. Repair it, or download it again.")
    return content
