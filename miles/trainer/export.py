"""Writes a model as a Hugging Face folder, one file's worth of tensors at a time."""

import json
import math
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.models.folder import INDEX, SIDE_FILES, WEIGHTS, read_headers, read_untrained, unquantized_config
from miles.trainer.rank.published import FolderReader, weight_in
from miles.trainer.rank.reading import Reader, verify_checkpoint
from miles.trainer.spec import DTYPE_BYTES

FILE_BYTES = 2**31


def export_checkpoint(checkpoint: Path, model: ModelSpec, dtype: str, folder: Path) -> None:
    """Needs no process group and no GPU, whatever layout wrote the checkpoint."""
    published, reader = model.tensors(), Reader(checkpoint)

    def read(tensors: dict[str, Tensor]) -> None:
        views = {
            each.hf: weight_in(tensor, each) for name, tensor in tensors.items() for each in published[name].weights
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            reader.load(views, no_dist=True)

    check_checkpoint(checkpoint, model)
    verify_checkpoint(checkpoint)
    write_folder(model, dtype, folder, read)


def check_checkpoint(checkpoint: Path, model: ModelSpec) -> None:
    found = {name: shape for name, shape in Reader(checkpoint).shapes.items() if not name.startswith("exp_avg")}
    if differences := sorted(set(found.items()) ^ {(each.hf, each.shape) for each in model.all_weights()}):
        raise ConfigError(
            f"The checkpoint {checkpoint} is not of the model in {model.folder}: they differ in {differences[0][0]}. "
            "Set model.path to the model that it was trained from."
        )


def write_folder(model: ModelSpec, dtype: str, folder: Path, fill: Callable[[dict[str, Tensor]], None]) -> None:
    """`fill` gets the empty tensors of each file in turn, in the model's order. The untrained ones are copied."""
    folder.mkdir(parents=True, exist_ok=True)
    trained, untrained = model.tensors(), read_untrained(model)
    reader, total = FolderReader(untrained, model.quantization), 0
    files = _plan_files(
        {name: math.prod(each.shape) * DTYPE_BYTES[dtype] for name, each in (trained | untrained).items()}
    )
    for file, names in files.items():
        own = (trained[name] for name in names if name in trained)
        if tensors := {each.name: torch.empty(each.shape, dtype=getattr(torch, each.dtype(dtype))) for each in own}:
            fill(tensors)
        tensors |= {name: reader.whole(name, getattr(torch, dtype)) for name in names if name in untrained}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors 0.8 leaves it readable only by its owner.
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    for source in (path for pattern in SIDE_FILES for path in model.folder.glob(pattern)):
        target = folder / source.relative_to(model.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    (folder / "config.json").write_text(json.dumps(unquantized_config(model, dtype), indent=2) + "\n")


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


def write_unquantized(model: ModelSpec, dtype: str, folder: Path) -> None:
    """Exports the weights that are in the model's own folder."""
    published, reader = model.tensors(), FolderReader(read_headers(model), model.quantization)

    def read(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for weight in published[name].weights:
                reader.read(weight, (slice(None),) * len(weight.shape), weight_in(tensor, weight))

    write_folder(model, dtype, folder, read)
