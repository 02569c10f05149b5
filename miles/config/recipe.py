"""Finds and reads a recipe: a packaged name or a YAML file, which may build on others through a `defaults` list."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from miles.config.load import SECTIONS, leaves
from miles.config.paths import anchored
from miles.config.revisions import stale_revisions
from miles.errors import ConfigError

PACKAGED = Path(__file__).with_name("recipes")
MAX_RECIPE_BYTES = 2**20
MAX_RECIPE_VALUES = 10_000
MAX_RECIPE_FILES = 100

_SELF = "_self_"
_PACKAGE_HEADER = re.compile(rb"^#\s*@package\s+(\S+)", re.MULTILINE)


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), PACKAGED / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    names = ", ".join(sorted(path.stem for path in PACKAGED.glob("*.yaml")))
    raise ConfigError(f'There is no recipe "{name}". Give a YAML file, or one of: {names}.')


def read_recipe(path: Path) -> dict[str, Any]:
    """The recipe's values, with interpolations left for later so that they see the overrides."""
    values = _load(path)
    if "defaults" in values:
        values = _compose(path)
    if _is_saved_config(path) and (values.get("trainer") or {}).get("attention") == "flex":
        values["trainer"]["attention"] = "auto"  # A run's saved config may name this kernel, which `auto` replaced.
    if isinstance(slurm := values.get("slurm"), dict) and isinstance(slurm.get("time"), int):
        raise ConfigError(f"{path}: put slurm.time in quotes. YAML reads 12:00:00 as 43200, and Slurm that as minutes.")
    return values


def _is_saved_config(path: Path) -> bool:
    return path.with_name("run.json").exists()


def _load(path: Path) -> dict[str, Any]:
    """One file's own values. What a run saved has no limits: it adds the overrides and all other keys."""
    advice = "Keep data in files of its own, and name them in the recipe."
    try:
        is_limited = not _is_saved_config(path)
        if is_limited and path.stat().st_size > MAX_RECIPE_BYTES:
            raise ConfigError(f"{path} is over a recipe's limit of {MAX_RECIPE_BYTES >> 20} MiB. {advice}")
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
        if is_limited and next(itertools.islice(_nodes(root), MAX_RECIPE_VALUES, None), None):
            raise ConfigError(f"{path} is over a recipe's limit of {MAX_RECIPE_VALUES:,} values. {advice}")
        is_map = root is None or isinstance(root, yaml.MappingNode) or not root.value
        recipe = OmegaConf.load(io.BytesIO(path.read_bytes())) if is_map else None
        if not isinstance(recipe, DictConfig):
            raise ConfigError(f"{path}: a recipe is a map of sections, such as `model:` and `data:`.")
        values: Any = OmegaConf.to_container(recipe)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply, or has an alias inside its own anchor. Flatten it.") from None
    return values


def _unreadable(path: Path, error: Exception) -> ConfigError:
    is_pasted = isinstance(error, yaml.YAMLError) and ":\N{NO-BREAK SPACE}".encode() in path.read_bytes()
    hint = ". It has a no-break space after a colon, as text from a web page can. Retype it." if is_pasted else ""
    return ConfigError(f"{path} is not a readable recipe: {' '.join(str(error).split())}{hint}")


def _nodes(node: yaml.Node | None) -> Iterator[yaml.Node]:
    """Every value, once for each alias that leads to it."""
    if node is not None:
        yield node
    if isinstance(node, yaml.CollectionNode):
        for inner in node.value:
            yield from _nodes(inner[1] if isinstance(inner, tuple) else inner)


def _compose(path: Path) -> dict[str, Any]:
    layers = list(itertools.islice(_layers([path], "", {}), MAX_RECIPE_FILES + 1))
    if len(layers) > MAX_RECIPE_FILES:
        raise ConfigError(f"{path} builds on more than {MAX_RECIPE_FILES} recipes, with repeats. Name each once.")
    try:
        recipe = OmegaConf.merge(*layers)
        for key in stale_revisions(dict(leaves(layer)) for layer in layers):
            OmegaConf.update(recipe, key, None)
    except (OmegaConfBaseException, TypeError) as error:
        raise _unreadable(path, error) from None
    values: Any = OmegaConf.to_container(recipe)
    values.pop("hydra", None)
    return values


@dataclass(frozen=True)
class _Default:
    """An entry of `defaults`, in Hydra's forms: `name`, `folder/name@package` or `optional folder: name`."""

    folder: str
    names: list[str]
    package: str | None
    keywords: list[str]


def _read_default(path: Path, entry: Any) -> _Default:
    if isinstance(entry, str):
        name, at, package = entry.partition("@")
        folder, slash, name = name.rpartition("/")
        return _Default(folder + slash, [name], package if at else None, [])
    if isinstance(entry, dict) and len(entry) == 1 and str(next(iter(entry))).strip():
        [(group, choice)] = entry.items()
        *keywords, group = str(group).split()
        folder, at, package = group.partition("@")
        names = choice if isinstance(choice, list) else [] if choice is None else [choice]
        return _Default(f"{folder}/", list(map(str, names)), package if at else None, keywords)
    raise ConfigError(
        f"{path}: {entry!r:.60} in `defaults` is not understood. Write `defaults: [name, ../other/name]`."
    )


def _layers(chain: list[Path], package: str, choices: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    """The values of the chain's last file and of all that it builds on. Later ones win.

    Its keys go under `package`. `choices` has what the files before it chose by `override folder: name`.
    """
    path = chain[-1]
    values = _load(path)
    entries = values.pop("defaults", None) or []
    entries = entries if isinstance(entries, list) else [entries]
    defaults = [_read_default(path, entry) for entry in (entries if _SELF in entries else [*entries, _SELF])]
    choices = {each.folder.strip("/"): each.names for each in defaults if "override" in each.keywords} | choices
    for default in defaults:
        if default.names == [_SELF]:
            for name in reversed(package.split(".") if package else []):
                values = {name: values}
            is_elsewhere = not package and path.parent not in (chain[0].parent, PACKAGED)
            yield _beside(path.parent, values) if is_elsewhere else values
        elif "override" not in default.keywords:
            for name in choices.get(default.folder.strip("/"), default.names):
                if base := _find_base(chain, default.folder + name, "optional" in default.keywords):
                    yield from _layers([*chain, base], _package(base, default, package), choices)


def _find_base(chain: list[Path], name: str, is_optional: bool) -> Path | None:
    """Beside the file that names it, then beside the first recipe, then among the packaged ones."""
    places = [chain[-1].parent / Path(name).expanduser()]
    places += [folder / name.lstrip("/") for folder in (chain[0].parent, PACKAGED)]
    files = (Path(f"{place}{suffix}") for place in places for suffix in (".yaml", ".yml", ""))
    found = [Path(os.path.abspath(file)) for file in files if os.path.isfile(file)]
    # A recipe may have the name of the packaged one that it builds on.
    base = next((file for file in found if not file.samefile(chain[-1])), found[0] if found else None)
    if base is None and not is_optional:
        raise ConfigError(
            f'{chain[-1]}: there is no recipe "{name}" to build on. Give its path from this file, or a packaged name.'
        )
    if base and any(map(base.samefile, chain)):
        cycle = " -> ".join(file.name for file in [*chain, base])
        raise ConfigError(f"{chain[0]}: its `defaults` form a cycle ({cycle}). Remove one of them.")
    if len(chain) > MAX_RECIPE_FILES:
        raise ConfigError(f"{chain[0]} builds on more than {MAX_RECIPE_FILES} recipes. Join some of them.")
    return base


def _package(base: Path, default: _Default, outer: str) -> str:
    """The section that a file's keys belong to. A whole recipe has none, but `optim/fast.yaml` may hold only `lr`."""
    if default.package is not None:
        parts = [outer, default.package]
    elif header := _PACKAGE_HEADER.search(base.read_bytes()[:MAX_RECIPE_BYTES]):
        parts = ["_global_", header[1].decode(errors="replace")]
    else:
        parts = ["_global_" if default.folder.startswith("/") else outer, *default.folder.split("/")]
        parts = [part for part in parts if part not in ("", ".", "..")]
        section = next((part for part in parts if part != "_global_"), "").partition(".")[0]
        if section not in SECTIONS or SECTIONS.issuperset(_load(base).keys() - {"defaults"} or {""}):
            return ""
    own = ".".join(parts).rpartition("_global_")[2]
    return ".".join(part for part in own.split(".") if part not in ("", "_here_"))


def _beside(folder: Path, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values, with the names of files that lie in their own recipe's folder made absolute."""
    return {
        name: _beside(folder, value, f"{prefix}{name}.")
        if f"{prefix}{name}" in SECTIONS and isinstance(value, dict)
        else anchored(f"{prefix}{name}", value, folder)
        for name, value in values.items()
    }
