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

_INPUTS_AND_OUTPUTS = [
    *("GenerateFnInput", "GenerateFnOutput", "RolloutFnConstructorInput", "RolloutFnInput", "RolloutFnOutput"),
    *("RolloutFnTrainInput", "RolloutFnTrainOutput", "RolloutFnEvalInput", "RolloutFnEvalOutput"),
]
# Each of slime's modules, and its names by the module here that defines them.
MODULES = {
    "backends.megatron_utils.cp_utils": {"helpers": ["all_gather_with_cp", "slice_log_prob_with_cp"]},
    "utils.types": {"types": ["Sample"]},
    "utils.http_utils": {"web": ["post", "get"]},
    "utils.misc": {"helpers": ["SingletonMeta"], "imports": ["load_function"]},
    "utils.async_utils": {"helpers": ["run"]},
    "utils.processing_utils": {
        "helpers": ["load_tokenizer"],
        "processor": ["load_processor", "build_processor_kwargs", "encode_image_for_rollout_engine"],
    },
    "rollout.sglang_rollout": {
        "generation": ["GenerateState", "generate", "generate_and_rm", "generate_and_rm_group"],
        "rollout": ["generate_rollout"],
    },
    "rollout.fully_async_rollout": {"rollout": ["generate_rollout_fully_async"]},
    "rollout.base_types": {"types": _INPUTS_AND_OUTPUTS},
    "rollout.rm_hub": {"rewards": ["async_rm", "batched_async_rm"], "maths": ["grade_answer_verl"]},
    "rollout.rm_hub.math_utils": {"maths": ["extract_answer", "grade_answer_verl"]},
    "rollout.rm_hub.math_dapo_utils": {"maths": ["compute_score"]},
    "rollout.filter_hub.base_types": {"types": ["DynamicFilterOutput"]},
    "rollout.filter_hub.dynamic_sampling_filters": {
        "filters": ["check_reward_nonzero_std", "check_reward_nonzero_std_with_fallback"]
    },
}
_ROOTS = ("slime", "miles")
_NOT_PROVIDED = "The bridge does not provide that: docs/slime-plugins.md lists what it does"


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
        for own, names in MODULES.get(module.__name__.partition(".")[2], {}).items():
            source = importlib.import_module(f"{__package__}.{own}")
            vars(module).update({name: getattr(source, name) for name in names})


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
        fix = _NOT_PROVIDED if is_ours else "Fix it, or PYTHONPATH"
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
