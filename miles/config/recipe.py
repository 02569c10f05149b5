"""Finds and reads a recipe: a packaged name or a YAML file, which may build on others through Hydra's `defaults`."""

import warnings
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from miles.config.load import leaves
from miles.config.revisions import stale_revisions
from miles.errors import ConfigError

PACKAGED = Path(__file__).with_name("recipes")


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), PACKAGED / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    names = ", ".join(sorted(path.stem for path in PACKAGED.glob("*.yaml")))
    raise ConfigError(f'There is no recipe "{name}". Give a YAML file, or one of: {names}.')


def read_recipe(path: Path) -> dict[str, Any]:
    """The recipe's values, with interpolations left for later so that they see the overrides."""
    try:
        with path.open("rb") as file:
            recipe = OmegaConf.load(file)
        if not isinstance(recipe, DictConfig):
            raise ConfigError(f"{path}: a recipe is a map of sections, such as `model:` and `data:`.")
        if "defaults" in recipe:
            recipe = _compose(path)
    except (yaml.YAMLError, OmegaConfBaseException, HydraException, OSError) as error:
        raise ConfigError(f"{path} is not a readable recipe: {' '.join(str(error).split())}") from None
    values: Any = OmegaConf.to_container(recipe)
    if path.with_name("run.json").exists() and (values.get("trainer") or {}).get("attention") == "flex":
        values["trainer"]["attention"] = "auto"  # A run's saved config may name this kernel, which `auto` replaced.
    if isinstance(slurm := values.get("slurm"), dict) and isinstance(slurm.get("time"), int):
        raise ConfigError(f"{path}: put slurm.time in quotes. YAML reads 12:00:00 as 43200, and Slurm that as minutes.")
    return dict(values)


def _compose(path: Path) -> DictConfig:
    with warnings.catch_warnings(), initialize_config_dir(str(path.parent), version_base=None):
        warnings.filterwarnings("ignore", ".*_self_")  # Without it, the recipe's own values win, as users expect.
        search = [f'hydra.searchpath=["file://{PACKAGED}"]']
        recipe = compose(path.name, search)
        parts = GlobalHydra.instance().config_loader().compute_defaults_list(path.name, search, RunMode.RUN).defaults
    for key in stale_revisions(_layer(part, path.parent) for part in parts):
        OmegaConf.update(recipe, key, None)
    return recipe


def _layer(part: Any, folder: Path) -> dict[str, Any]:
    """What one entry of Hydra's list of defaults sets. Hydra's own entries have no file here."""
    name = part.config_path.removesuffix(".yaml") + ".yaml"
    if file := next((each / name for each in (folder, PACKAGED) if (each / name).is_file()), None):
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
        return dict(leaves(values, f"{part.package}." if part.package else ""))
    return {}
