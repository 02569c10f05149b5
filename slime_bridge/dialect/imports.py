"""Makes slime's module names importable, and loads plug-ins with them."""

import ast
import functools
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from miles import ConfigError

# Each of slime's modules: the one here that defines its names, and those names.
MODULES = {
    "utils.types": ("types", ["Sample"]),
    "utils.http_utils": ("helpers", ["post", "get"]),
    "utils.misc": ("helpers", ["SingletonMeta"]),
    "utils.async_utils": ("helpers", ["run"]),
    "utils.processing_utils": ("helpers", ["load_tokenizer"]),
    "rollout.sglang_rollout": ("helpers", ["GenerateState", "generate"]),
    "rollout.base_types": ("types", ["RolloutFnTrainOutput", "RolloutFnEvalOutput"]),
    "rollout.rm_hub": ("rewards", ["async_rm", "batched_async_rm"]),
    "rollout.rm_hub.math_utils": ("maths", ["extract_answer", "grade_answer_verl"]),
    "rollout.rm_hub.math_dapo_utils": ("maths", ["compute_score"]),
    "rollout.filter_hub.base_types": ("types", ["DynamicFilterOutput"]),
    "rollout.filter_hub.dynamic_sampling_filters": ("rewards", ["check_reward_nonzero_std"]),
}
_ROOTS = ("slime", "miles")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that makes the modules of `MODULES` under one root name."""

    def __init__(self, root: str) -> None:
        self._root = root

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        root, _dot, rest = name.partition(".")
        if root == self._root and any(not rest or f"{known}.".startswith(f"{rest}.") for known in MODULES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        rest = module.__name__.partition(".")[2]
        if rest in MODULES:
            source = importlib.import_module(f"{__package__}.{MODULES[rest][0]}")
            vars(module).update({name: getattr(source, name) for name in MODULES[rest][1]})
        if rest == "utils.misc":
            vars(module)["load_function"] = load_function


@functools.cache
def _install() -> None:
    """Before an installed slime, whose modules would not reach our engines. After miles' own."""
    sys.meta_path[:] = [_Aliases("slime"), *sys.meta_path, _Aliases("miles")]


def load_function(path: str) -> Any:
    _install()
    if os.getcwd() not in sys.path:  # As under `python train.py`.
        sys.path.append(os.getcwd())
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def load_plugin(flag: str, path: str) -> Any:
    """Also tries the imports from slime that the plug-in's file makes only later, inside functions."""
    if "." not in path or ":" in path or "/" in path:
        raise ConfigError(f"{flag} {path} must be a dotted path, such as package.module.function.")
    try:
        plugin = load_function(path)
        _try_later_imports(source_file(path))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
        own = traceback.format_list([frame for frame in frames if frame.filename != __file__])
        is_ours = isinstance(error, ImportError) and (error.name or "").partition(".")[0] in _ROOTS
        fix = (
            "The bridge does not provide that: docs/slime.md lists what it does" if is_ours else "Fix it, or PYTHONPATH"
        )
        trace = "".join([*own, *traceback.format_exception_only(error)])
        raise ConfigError(f"{flag} {path} does not import:\n{trace}{fix}.") from None
    if not callable(plugin):
        raise ConfigError(f"{flag} {path} is not a function. Name one.")
    return plugin


def source_file(path: str) -> Path | None:
    """Of a plug-in that has been loaded."""
    file = getattr(sys.modules[path.rpartition(".")[0]], "__file__", None) or ""
    return Path(file) if file.endswith(".py") else None


@functools.cache
def _try_later_imports(file: Path | None) -> None:
    for node in _imports_in_functions(ast.parse(file.read_bytes())) if file else []:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        if not getattr(node, "level", 0) and all(name.partition(".")[0] in _ROOTS for name in names):
            exec(compile(ast.Module([node], []), str(file), "exec"), {})


def _imports_in_functions(node: ast.AST, is_inside: bool = False) -> Iterator[ast.Import | ast.ImportFrom]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom) and is_inside:
            yield child
        elif not (isinstance(child, ast.Try) and child.handlers):  # The plug-in may have a way round.
            yield from _imports_in_functions(
                child, is_inside or isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)
            )
