"""Gives a function or a class a plug-in's name."""

import functools
import hashlib
import keyword
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from miles import given
from miles.errors import ConfigError
from miles.objects.contents import Contents
from miles.objects.store import keep, store_folder
from miles.plugins import forget_file
from miles.resume.imports import is_users_module, user_folders

# A resume compares this text, and the user's modules that it imports, as it does for any plug-in. A change to it would
# count as a change of every function that was ever given.
_MODULE = """\
# An object that was given to miles from Python. Its contents: {digest}
from miles.given import load

globals()[{name!r}] = load(__file__)


def _uses():
    import {imports}
"""

# What a function does to the values that it captures, such as counting its calls, is no edit.
_digest_before_use: dict[str, str] = {}


@contextmanager
def named_function(key: str, function: Any) -> Iterator[str]:
    """In this process the name stands for the function itself, with the state that it shares. Elsewhere, a copy."""
    try:
        contents = Contents(function)
    except RecursionError:
        raise ConfigError(f"{key} uses a value that is nested too deeply. Make that inside the function.") from None
    name, digest = _name_of(function), _digest_before_use.get(contents.digest, contents.digest)
    folders = [str(folder) for folder in user_folders() if folder != store_folder()]
    imports = ["miles", *sorted(filter(_is_dotted_name, filter(is_users_module, contents.imports)))]
    text = _MODULE.format(digest=digest, name=name, imports=", ".join(imports))
    stem = "object_" + hashlib.sha256(ascii([text, contents.digest, folders]).encode()).hexdigest()[:16]
    pickled, problem = _pickled(function, contents)
    keep(stem + given.PICKLE, lambda file: file.writelines([pickle.dumps(given.Header(folders, problem)), pickled]))
    module = keep(f"{stem}.py", lambda file: file.write(text.encode()))
    forget_file(module)
    given.originals[module] = function
    try:
        yield f"{module}:{name}"
    finally:
        forget_file(module)
        with suppress(RuntimeError):  # It has grown too deep, or a thread is changing it.
            _digest_before_use[Contents(function).digest] = digest


def _pickled(function: Any, contents: Contents) -> tuple[bytes, str | None]:
    """One that cannot be pickled can still run in the driver."""
    from miles.cluster.pickling import dumps

    try:
        return dumps(function, contents.unimportable, contents.named), None
    except Exception as error:  # Pickling raises whatever the object's own methods do.
        return b"", f"{type(error).__name__}: {error}"


def _name_of(function: Any) -> str:
    """A reward is logged under it."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() and name != "_uses" else "function"


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
