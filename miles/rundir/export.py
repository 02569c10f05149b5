"""Turns a checkpoint into a Hugging Face folder. An adapter is merged into its model."""

import shutil
from dataclasses import replace
from pathlib import Path

from miles.config.load import load_config
from miles.config.schema import Config
from miles.config.training import LoraConfig
from miles.errors import ConfigError, Problems
from miles.files import (
    PARTIAL,
    commit_folder,
    explaining_disk_errors,
    file_digest,
    joined_digest,
    partial_name,
    start_folder,
)
from miles.models import ModelSpec
from miles.models.adapter import Adapter, modules_of
from miles.models.folder import fetch_model, fetch_untrained, read_model_spec, weight_names
from miles.models.vision.reading import with_tower
from miles.rundir.chat_files import adapt_chat_files
from miles.rundir.directory import RunDirectory
from miles.rundir.state import TRAINER_FOLDER, read_state

_TEMPLATE_KEYS = ("apply_chat_template", "chat_template_args")
_SCALE_KEYS = ("rank", "alpha", "rslora")


def export(checkpoint: Path, target: Path, dtype: str | None = None, base: str | None = None) -> None:
    """The config, the tokenizer and what was not trained come from `base`, or else from the run's own model."""
    from miles.trainer.export import export_checkpoint

    if target.exists() and (not target.is_dir() or any(not each.name.startswith(PARTIAL) for each in target.iterdir())):
        raise ConfigError(f"{target} exists and is not an empty folder. Name a new one.")
    config = _saved_config(checkpoint, with_model=not base)
    saved, source = config.model, base or config.model.path or ""
    revision = None if base else saved.revision
    if config.lora.rank:
        model = _with_saved_adapter(read_model_spec(fetch_model(source, revision)[0]), config.lora, checkpoint)
    else:
        model = fetch_untrained(source, revision)
    if saved.vision == "trained":
        model = with_tower(model, saved.vision, config.data.max_image_pixels)
    # An existing folder may be a mount point or the shell's own, so it is filled and not replaced.
    staged = target / "export" if target.exists() else target
    with explaining_disk_errors(target):
        try:
            export_checkpoint(checkpoint / TRAINER_FOLDER, model, dtype or saved.dtype or "", start_folder(staged))
            adapt_chat_files(partial_name(staged), model, config)
            commit_folder(staged)
        finally:
            shutil.rmtree(partial_name(staged), ignore_errors=True)
        if staged != target:
            for file in list(staged.iterdir()):
                file.rename(target / file.name)
            staged.rmdir()


def _with_saved_adapter(model: ModelSpec, lora: LoraConfig, checkpoint: Path) -> ModelSpec:
    """The checkpoint says which modules it has, so the folder that it started from is not needed."""
    from miles.trainer.rank.reading import Reader

    files = (model.folder / name for name in weight_names(model.folder))
    if read_state(checkpoint)["facts"]["digests"]["model.path (weights)"] != joined_digest(map(file_digest, files)):
        raise ConfigError(
            f"The weights in {model.folder} are not those that the adapter in {checkpoint} was trained on. "
            "Name those with --base."
        )
    saved = Reader(checkpoint / TRAINER_FOLDER).shapes
    adapter = Adapter(lora.rank or 0, lora.alpha or 0, bool(lora.rslora), tuple(map(modules_of, model.layers)))
    by_layer = (replace(model, adapter=adapter).factors(range(index, index + 1)) for index in range(model.num_layers))
    modules = tuple(frozenset(each.module for each in factors if each.a.hf in saved) for factors in by_layer)
    return replace(model, adapter=replace(adapter, modules=modules))


def _saved_config(checkpoint: Path, with_model: bool) -> Config:
    """Only the keys that an export needs, since the others may read variables that are not set here."""
    saved = read_state(checkpoint)["config"]
    needed = {"model": saved["model"], "data": {key: saved["data"][key] for key in _TEMPLATE_KEYS}}
    needed["lora"] = {key: value for key, value in saved.get("lora", {}).items() if key in _SCALE_KEYS}
    recipe = RunDirectory(checkpoint.parent.parent).relocated(needed)
    config = load_config(recipe | ({} if with_model else {"model.path": None}), [], problems := Problems())
    problems.raise_any()
    return config.updated({f"rollout.{key}": saved["rollout"][key] for key in ("generate", "function")})
