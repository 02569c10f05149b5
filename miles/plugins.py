"""Loads the user's code, named as `package.module:name` or `path/to/file.py:name`."""

import copy
import hashlib
import importlib
import importlib.util
import inspect
import json
import shutil
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from miles import given
from miles.errors import ConfigError, MilesError

_config: dict[str, Any] = {}
loaded: dict[str, dict[str, str]] = {}  # By file and then by function, the `key=name` that asked for each plug-in.


def run_config() -> dict[str, Any]:
    """The run's config as nested maps, without secrets. A plug-in may call this from the moment it is imported."""
    if not _config:
        raise MilesError("miles.run_config() was called outside a run. Call it from a plug-in.")
    return copy.deepcopy(_config)


def shared_config() -> dict[str, Any]:
    """What to give to `share_config` in another process."""
    return _config


def share_config(values: dict[str, Any]) -> None:
    """Call it in each process that loads plug-ins, before it does."""
    global _config
    _config = values


def load_plugin(key: str, name: str) -> Any:
    """The callable that config key `key` names."""
    module, attribute = _import(key, name)
    found = getattr(module, attribute, None)
    if not callable(found):
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f'{key}={name}: there is no function "{attribute}". It defines: {", ".join(own) or "none"}.')
    loaded.setdefault(getattr(module, "__file__", None) or "", {})[attribute] = f"{key}={name}"
    return found


def check_signature(key: str, plugin: Any, expected: str, *args: Any, **kwargs: Any) -> None:
    """Refuses a plug-in that cannot be called with these arguments."""
    try:
        inspect.signature(plugin).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{key}: {error}. Declare it as `{expected}`.") from None


def load_declared(key: str, name: str, form: str, *args: Any, **kwargs: Any) -> Any:
    """A plug-in that takes these arguments, and is async exactly if its `form`, such as `def keep(group)`, is."""
    plugin = load_plugin(key, name)
    check_signature(f"{key}={name}", plugin, form, *args, **kwargs)
    if is_async(plugin) != form.startswith("async"):
        raise ConfigError(f"{key}={name}{' is never awaited' * is_async(plugin)}: declare it as `{form}`.")
    return plugin


def is_async(plugin: Any) -> bool:
    return inspect.iscoroutinefunction(plugin) or inspect.iscoroutinefunction(type(plugin).__call__)


def check_importable(key: str, name: str) -> None:
    """For a plug-in that runs in another process."""
    if name.startswith("__main__:"):
        raise ConfigError(f"{key}={name}: a worker cannot import the running script. Move it to a file of its own.")
    if problem := given.why_not_copied(name):
        raise ConfigError(
            f"{key}: {name.rpartition(':')[2]} runs in other processes, and uses something that cannot be copied to "
            f"them ({problem}). Make that inside the function, or in a module that it imports."
        )


def plugin_digest(key: str, name: str, arguments: Any) -> str:
    """By which a resume notices a change: the plug-in's own `digest`, or one of its file and its `arguments`."""
    module, attribute = _import(key, name)
    if isinstance(own := getattr(getattr(module, attribute, None), "digest", None), str):
        return own
    file = getattr(module, "__file__", None)
    content = Path(file).read_bytes() if file else b""
    content += json.dumps(arguments, sort_keys=True, default=str).encode() if arguments else b""
    return hashlib.sha256(content).hexdigest() if content else ""


def plugin_module(key: str, name: str) -> ModuleType | None:
    """Whose imports are part of the plug-in. One with a `digest` of its own names it in `wraps`, if there is any."""
    module, attribute = _import(key, name)
    plugin = getattr(module, attribute, None)
    return getattr(plugin, "wraps", None) if isinstance(getattr(plugin, "digest", None), str) else module


def ship_plugin(name: str, folder: Path) -> str:
    """Copies a file plug-in, with the modules beside it, to a folder that all nodes share. Gives its name there."""
    where, _, attribute = name.rpartition(":")
    if not where.endswith(".py"):
        return name
    source = Path(where).expanduser().resolve()
    target = folder / hashlib.sha256(bytes(source.parent)).hexdigest()[:8]
    if pickled := given.pickle_of(name):  # Its neighbours belong to other runs.
        for file in (source, pickled):
            given.copy_privately(file, target)
    else:
        target.mkdir(parents=True, exist_ok=True)
        for module in source.parent.glob("*.py"):
            shutil.copyfile(module, target / module.name)
    return f"{target / source.name}:{attribute}"


def _import(key: str, name: str) -> tuple[ModuleType, str]:
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise ConfigError(f"{key}={name}: name a plug-in as package.module:name or path/to/file.py:name.")
    path = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if path and not path.is_file():
        raise ConfigError(f"{key}={name}: there is no file {path}. Check the path.")
    try:
        if path:
            return _import_file(path), attribute
        _add_to_path(Path.cwd())  # As `python -m` does, so that `miles` and `python -m miles` agree.
        return importlib.import_module(where), attribute
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "importlib" not in f.filename]
        own = traceback.format_list([frame for frame in frames if frame.filename != __file__])
        trace = "".join([*own, *traceback.format_exception_only(error)]).rstrip()
        raise ConfigError(f"{key}={name} does not import. Fix it, or install what it needs:\n{trace}") from None


def forget_file(path: Path) -> None:
    """The next plug-in that is loaded from this file imports it again."""
    sys.modules.pop(_module_name(path), None)


def _module_name(path: Path) -> str:
    return f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _import_file(path: Path) -> ModuleType:
    name = _module_name(path)
    if name not in sys.modules:
        _add_to_path(path.parent)  # It may import its neighbours, as a script would.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
