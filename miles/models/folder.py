"""Finds or downloads a model's folder, and checks what is in it."""

import json
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

from miles.errors import ConfigError
from miles.models.hf_config import parse_config, portable_config
from miles.models.hub import download
from miles.models.spec import ModelSpec
from miles.models.stored import Stored, stored_tensors
from miles.models.tied import are_copies
from miles.models.weights import Weight

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PROCESSOR_FILES = "*processor_config.json"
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
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    PROCESSOR_FILES,
)


def find_model(name_or_folder: str, revision: str | None = None) -> tuple[ModelSpec, str | None]:
    """The model, and its commit on the hub if it came from there. Downloads only the config and the tokenizer."""
    find_shape(name_or_folder, revision)  # What is refused is refused before the tokenizer comes.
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
    _fetch(name_or_folder, commit, model.folder, weight_names(model.folder))
    return model.folder, commit


def fetch_untrained(name_or_folder: str, revision: str | None) -> ModelSpec:
    """With only those of its weights that an export copies."""
    folder, commit = find_folder(name_or_folder, revision)
    model = read_config(folder, name_or_folder)
    _fetch(name_or_folder, commit, folder, untrained_files(model))
    return model


def _fetch(name: str, commit: str | None, folder: Path, files: list[str]) -> None:
    if commit and (missing := [file for file in files if not (folder / file).exists()]):
        download(name, commit, missing, quiet=False)


def read_model_spec(folder: Path) -> ModelSpec:
    return with_checked_weights(read_config(folder, str(folder)))


def with_checked_weights(spec: ModelSpec) -> ModelSpec:
    """Raises unless its folder has the tensors that it names, and no others."""
    folder, found, head = spec.folder, read_headers(spec), spec.names.head
    expected = dict(_stored_as(weight, found) for weight in spec.all_weights())
    own = {name: each for name, each in found.items() if name in expected}
    faults = {
        "missing": [name for name in expected if name not in found],
        "of the wrong shape": [
            f"{name}, {each.shape} instead of {expected[name]}"
            for name, each in own.items()
            if each.shape != expected[name]
        ],
        "quantized in a way that config.json does not describe": [
            name for name, each in found.items() if not each.is_readable and (name in own or "F8" in each.dtype)
        ],
        f"unknown to the {spec.family} family": [
            name for name in found if name not in own and name != head and not name.startswith(spec.names.untrained)
        ],
    }
    problems = [
        f"model.path={folder}: {len(names)} tensors are {fault}, such as {names[0]}. "
        "Use weights that go with this config.json."
        for fault, names in faults.items()
        if names
    ]
    if problems:
        raise ConfigError(*problems)
    if spec.tied_embeddings and head in found and not are_copies(found[head], found[spec.names.embedding]):
        raise ConfigError(
            f"model.path={folder}: config.json says tie_word_embeddings, but the weights have an {head} that "
            "differs from the embedding. To keep that head, as transformers does, set tie_word_embeddings to false in "
            "a copy of the folder. To train the tied model, remove the tensor."
        )
    return spec


def read_headers(model: ModelSpec, files: list[str] | None = None) -> dict[str, Stored]:
    """The tensors in these files, or in all, by their published names."""
    paths = (model.folder / name for name in (weight_names(model.folder) if files is None else files))
    return {model.names.published(name): each for name, each in stored_tensors(paths, model.quantization).items()}


def read_untrained(model: ModelSpec) -> dict[str, Stored]:
    found = read_headers(model, untrained_files(model))
    return {name: each for name, each in found.items() if name.startswith(model.names.untrained)}


def untrained_files(model: ModelSpec) -> list[str]:
    if not (starts := model.names.untrained):
        return []
    return weight_names(model.folder, lambda name: model.names.published(name).startswith(starts))


def _stored_as(weight: Weight, found: Container[str]) -> tuple[str, tuple[int, ...]]:
    """The name and shape of its tensor. transformers saves experts one by one, even those published stacked."""
    if weight.place and weight.hf not in found:
        return weight.place.tensor, weight.place.shape
    return weight.hf, weight.shape


def unquantized_config(model: ModelSpec, dtype: str) -> dict[str, Any]:
    """The config.json that goes with the model's weights as the trainer gives them."""
    return portable_config(read_json(model.folder / "config.json"), dtype)


def weight_names(folder: Path, is_wanted: Callable[[str], bool] = bool) -> list[str]:
    """The files that may hold a wanted tensor."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    return sorted({file for name, file in read_json(folder / INDEX).get("weight_map", {}).items() if is_wanted(name)})


def read_config(folder: Path, source: str) -> ModelSpec:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model.path={source} has no config.json. Name a model in Hugging Face's format.")
    generation = folder / "generation_config.json"
    return parse_config(
        folder, source, read_json(folder / "config.json"), read_json(generation) if generation.exists() else {}
    )


def read_json(path: Path, key: str = "model.path") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise ConfigError(f"{key}: cannot read {path} ({error}). Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{key}: {path} does not hold a JSON object. Repair it, or download it again.")
    return content
