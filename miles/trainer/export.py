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
from miles.models.folder import INDEX, SIDE_FILES, WEIGHTS
from miles.trainer.rank.reading import Reader, verify_checkpoint
from miles.trainer.spec import DTYPE_BYTES

FILE_BYTES = 2**31


def export_checkpoint(checkpoint: Path, model: ModelSpec, dtype: str, folder: Path) -> None:
    """Needs no process group and no GPU, whatever layout wrote the checkpoint."""

    def read(tensors: dict[str, Tensor]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            Reader(checkpoint).load(tensors, no_dist=True)

    check_checkpoint(checkpoint, model)
    verify_checkpoint(checkpoint)
    write_folder(model, dtype, folder, read)


def check_checkpoint(checkpoint: Path, model: ModelSpec) -> None:
    found = {name: shape for name, shape in Reader(checkpoint).shapes.items() if not name.startswith("exp_avg")}
    if differences := sorted(set(found.items()) ^ set(model.tensors().items())):
        raise ConfigError(
            f"The checkpoint {checkpoint} is not of the model in {model.folder}: they differ in {differences[0][0]}. "
            "Set model.path to the model that it was trained from."
        )


def plan_files(model: ModelSpec, dtype: str) -> dict[str, list[str]]:
    """The tensors of each file."""
    files: list[list[str]] = []
    room = 0
    for name, shape in model.tensors().items():
        size = math.prod(shape) * DTYPE_BYTES[dtype]
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size
    if len(files) == 1:
        return {WEIGHTS: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": names for number, names in enumerate(files, 1)}


def write_folder(model: ModelSpec, dtype: str, folder: Path, fill: Callable[[dict[str, Tensor]], None]) -> None:
    """`fill` gets the empty tensors of each file in turn."""
    folder.mkdir(parents=True, exist_ok=True)
    files, shapes = plan_files(model, dtype), model.tensors()
    for file, names in files.items():
        tensors = {name: torch.empty(shapes[name], dtype=getattr(torch, dtype)) for name in names}
        fill(tensors)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors 0.8 leaves it readable only by its owner.
        del tensors
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": model.num_parameters * DTYPE_BYTES[dtype]}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    for source in (path for pattern in SIDE_FILES for path in model.folder.glob(pattern)):
        target = folder / source.relative_to(model.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    config = json.loads((model.folder / "config.json").read_bytes())
    # transformers 4 reads `torch_dtype`, and transformers 5 `dtype`.
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype, "torch_dtype": dtype}, indent=2) + "\n")
