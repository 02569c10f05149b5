"""Writes a model as a Hugging Face folder, one file's worth of tensors at a time."""

import json
import math
import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.models.folder import INDEX, SIDE_FILES, WEIGHTS, read_headers, read_untrained, unquantized_config
from miles.models.peft_folder import SETTINGS, TENSORS, peft_settings
from miles.trainer.rank.adapter_files import merged, read_factors
from miles.trainer.rank.published import FolderReader, weight_in
from miles.trainer.rank.reading import Reader, verify_checkpoint
from miles.trainer.spec import DTYPE_BYTES

FILE_BYTES = 2**31


def export_checkpoint(checkpoint: Path, model: ModelSpec, dtype: str, folder: Path) -> None:
    """Needs no process group and no GPU, whatever layout wrote the checkpoint."""
    model = model.without_frozen_tower
    published, reader = model.tensors(), Reader(checkpoint)

    def load(weights: dict[str, Tensor]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            reader.load(weights, no_dist=True)

    def read(tensors: dict[str, Tensor]) -> None:
        load({each.hf: weight_in(tensor, each) for name, tensor in tensors.items() for each in published[name].weights})

    check_checkpoint(checkpoint, model)
    verify_checkpoint(checkpoint)
    if model.adapter:
        load(factors := {weight.hf: torch.empty(weight.shape) for weight in model.saved_weights()})
        _export_merged(model, factors, dtype, folder)
    else:
        write_folder(model, dtype, folder, read)


def export_start(model: ModelSpec, dtype: str, folder: Path) -> None:
    """The model that a run would start from: unquantized, and with the adapter that it starts from merged in."""
    if model.adapter and model.adapter.folder:
        _export_merged(model, read_factors(model, model.adapter.folder), dtype, folder)
    else:
        _export_merged(replace(model, adapter=None), {}, dtype, folder)


def _export_merged(model: ModelSpec, factors: dict[str, Tensor], dtype: str, folder: Path) -> None:
    reader, published = FolderReader(read_headers(model), model.quantization), model.tensors()
    adapted = {
        each.base.hf: (factors[each.a.hf], factors[each.b.hf]) for each in model.factors(range(model.num_layers))
    }

    def read(tensors: dict[str, Tensor]) -> None:
        for weight in (each for name in tensors for each in published[name].weights):
            target, everything = weight_in(tensors[weight.tensor], weight), (slice(None),) * len(weight.shape)
            if model.adapter and weight.hf in adapted:
                reader.read(weight, everything, base := torch.empty(weight.shape))
                target.copy_(merged(base, *adapted[weight.hf], model.adapter.scale))
            else:
                reader.read(weight, everything, target)

    write_folder(model, dtype, folder, read)


def write_adapter(model: ModelSpec, state: dict[str, Tensor], folder: Path) -> None:
    """With the tokenizer. A config.json would make transformers take the folder for a whole model."""
    folder.mkdir(parents=True, exist_ok=True)
    _save(state, folder / TENSORS)
    (folder / SETTINGS).write_text(json.dumps(peft_settings(model), indent=2) + "\n")
    _copy_side_files(model, folder)


def check_checkpoint(checkpoint: Path, model: ModelSpec) -> None:
    found = {name: shape for name, shape in Reader(checkpoint).shapes.items() if not name.startswith("exp_avg")}
    if differences := sorted(set(found.items()) ^ {(each.hf, each.shape) for each in model.saved_weights()}):
        if any(name.endswith(".lora_A") for name in found) != bool(model.adapter):
            raise ConfigError(
                f"The checkpoint {checkpoint} holds {'a whole model' if model.adapter else 'an adapter'}, and this run "
                "trains the other kind. Turn it into a model with `miles export`, and name that as model.path."
            )
        of_tower = " and model.vision" * differences[0][0].startswith(model.names.untrained)
        also = " and the `lora` keys" if model.adapter else of_tower
        raise ConfigError(
            f"The checkpoint {checkpoint} is not of the model in {model.folder}: they differ in {differences[0][0]}. "
            f"Set model.path{also} to what it was trained with."
        )


def write_folder(model: ModelSpec, dtype: str, folder: Path, fill: Callable[[dict[str, Tensor]], None]) -> None:
    """`fill` gets the empty tensors of each file in turn, in the model's order. The untrained ones are copied."""
    folder.mkdir(parents=True, exist_ok=True)
    trained = model.tensors()
    untrained = {name: each for name, each in read_untrained(model).items() if name not in trained}
    reader, total = FolderReader(untrained, model.quantization), 0
    files = _plan_files(
        {name: math.prod(each.shape) * DTYPE_BYTES[dtype] for name, each in (trained | untrained).items()}
    )
    for file, names in files.items():
        own = (trained[name] for name in names if name in trained)
        if tensors := {each.name: torch.empty(each.shape, dtype=getattr(torch, each.dtype(dtype))) for each in own}:
            fill(tensors)
        tensors |= {name: reader.whole(name, getattr(torch, dtype)) for name in names if name in untrained}
        _save(tensors, folder / file)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    _copy_side_files(model, folder)
    (folder / "config.json").write_text(json.dumps(unquantized_config(model, dtype), indent=2) + "\n")


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors 0.8 leaves it readable only by its owner.


def _copy_side_files(model: ModelSpec, folder: Path) -> None:
    for source in (path for pattern in SIDE_FILES if pattern != "config.json" for path in model.folder.glob(pattern)):
        target = folder / source.relative_to(model.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)


def _plan_files(sizes: dict[str, int]) -> dict[str, list[str]]:
    """The tensors of each file."""
    files: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": names for number, names in enumerate(files, 1)}
