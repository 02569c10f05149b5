"""Turns a checkpoint into a Hugging Face folder."""

import shutil
from pathlib import Path

from miles.config.load import load_config
from miles.errors import ConfigError, Problems
from miles.files import PARTIAL, commit_folder, explaining_disk_errors, partial_name, start_folder
from miles.models import find_model
from miles.run.directory import RunDirectory
from miles.run.state import TRAINER_FOLDER, read_state


def export(checkpoint: Path, target: Path, dtype: str | None = None, base: str | None = None) -> None:
    """The config and the tokenizer come from `base`, or else from the model that the run started with."""
    from miles.trainer.export import export_checkpoint

    if target.exists() and (not target.is_dir() or any(not each.name.startswith(PARTIAL) for each in target.iterdir())):
        raise ConfigError(f"{target} exists and is not an empty folder. Name a new one.")
    recipe = RunDirectory(checkpoint.parent.parent).relocated({"model": read_state(checkpoint)["config"]["model"]})
    saved = load_config(recipe | ({"model.path": None} if base else {}), [], problems := Problems()).model
    problems.raise_any()
    model, _ = find_model(base) if base else find_model(saved.path or "", saved.revision)
    # An existing folder may be a mount point or the shell's own, so it is filled and not replaced.
    staged = target / "export" if target.exists() else target
    with explaining_disk_errors(target):
        try:
            export_checkpoint(checkpoint / TRAINER_FOLDER, model, dtype or saved.dtype or "", start_folder(staged))
            commit_folder(staged)
        finally:
            shutil.rmtree(partial_name(staged), ignore_errors=True)
        if staged != target:
            for file in list(staged.iterdir()):
                file.rename(target / file.name)
            staged.rmdir()
