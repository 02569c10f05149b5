"""The user's own modules that a plug-in imports, found in its source so that an import inside a function counts."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_NOT_THE_USERS = ("miles", "slime_bridge", "megatron", "sglang")  # Also where a checkout stands in for an install.


def is_installed(path: Path) -> bool:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(path.is_relative_to, installed))


def user_folders() -> list[Path]:
    """Those of the import path that hold no installed packages."""
    return [folder for each in sys.path if not is_installed(folder := Path(each).absolute())]


def is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _NOT_THE_USERS and bool(_find(name, user_folders()))


def helper_files(module: ModuleType) -> dict[str, Path]:
    """By module name, through any number of imports. Installed packages are left out."""
    folders = user_folders()
    start = Path(getattr(module, "__file__", None) or "")
    found: dict[str, Path] = {}
    pending = [(start, module.__package__ or "")] if start.suffix == ".py" else []
    while pending:
        for name in _imported(*pending.pop()):
            if name not in found and name.partition(".")[0] not in _NOT_THE_USERS and (file := _find(name, folders)):
                found[name] = file
                pending.append((file, name if file.name == "__init__.py" else name.rpartition(".")[0]))
    return {name: file for name, file in found.items() if file != start}


def _find(name: str, folders: list[Path]) -> Path | None:
    path = name.replace(".", "/")
    files = (folder / each for folder in folders for each in (f"{path}/__init__.py", f"{path}.py"))
    return next((file for file in files if file.is_file()), None)


def _imported(file: Path, package: str) -> Iterator[str]:
    """Every name that may be a module, with the packages above it."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # It fails when it is imported, if it ever is.
        return
    for node in nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names = [".".join(filter(None, (base, node.module, alias.name))) for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[: count + 1]) for count in range(len(parts)))
