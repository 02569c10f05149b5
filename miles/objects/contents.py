"""What a function consists of, as a digest that is the same in each process and wherever the function is written.

A pickle's bytes are no such digest: they hold file names, line numbers, random ids and the order of sets.
"""

import copyreg
import dis
import functools
import hashlib
import os
import sys
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from pathlib import Path
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from miles.resume.imports import is_installed

_ATOMS = (type(None), bool, int, float, complex, str, type(...))
_CODE = ("code", "consts", "names", "varnames", "freevars", "exceptiontable", "argcount", "kwonlyargcount")
_DECLARATIONS = ("__annotations__", "__pydantic_fields__")  # Other such names hold what a class has worked out.
_CACHED = type(functools.cache(len))


class Contents:
    """The code of an object, and the values that it captures.

    What another process can import counts by its name, and its module is in `imports`. The modules that cannot be
    imported there are `unimportable`. `named` has the ids of importable objects that a pickle would copy.
    """

    def __init__(self, value: Any) -> None:
        self.imports: set[str] = set()
        self.unimportable: set[ModuleType] = set()
        self.named: dict[int, tuple[str, str]] = {}
        self._seen: dict[int, tuple[Any, str]] = {}  # With each object, whose id must not pass to another.
        self._functions: list[str] = []
        self._opaque = 0  # Objects met so far that do not give their state, such as locks and sockets.
        self._can_import = functools.cache(_can_import)
        self.digest = self._of(value)

    def _of(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return ascii(value)
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            text = " ".join([type(value).__name__, *self._parts(value)])
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[str]:
        if type(value) in (list, tuple):
            return map(self._of, value)
        if isinstance(value, set | frozenset):
            return sorted(map(self._of, value))
        if type(value) in (dict, MappingProxyType):
            return sorted(f"{self._of(key)}:{self._of(item)}" for key, item in value.items())
        if isinstance(value, CodeType):
            return [self._of(getattr(value, f"co_{name}")) for name in _CODE]
        if isinstance(value, ModuleType) and self._is_imported(value.__name__):
            return [value.__name__]
        if name := self._importable_name(value):
            return name
        if isinstance(value, FunctionType):
            self._functions.append(digest := self._of(self._function(value)))
            return [digest]
        if isinstance(value, type | ModuleType):
            own = {name: item for name, item in vars(value).items() if _is_written(name, item)}
            return [self._of([value.__name__, getattr(value, "__bases__", ()), own])]
        if (held := _held_by(value)) is not None:
            return [self._of(held)]
        return self._instance(value)

    def _function(self, function: FunctionType) -> list[Any]:
        used = {}
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                used[name] = function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                self.imports.add(package := name)
            elif instruction.opname == "IMPORT_FROM":
                self.imports.add(f"{package}.{name}")
        used.pop("__file__", None)  # Paths do not count.
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, used, function.__closure__, defaults, function.__annotations__, vars(function)]

    def _instance(self, value: Any) -> list[str]:
        """A library's object with a lock or a socket in it, such as a client, counts by the functions that it holds."""
        kind, opaque, functions = type(value), self._opaque, len(self._functions)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            state = [list(each) if isinstance(each, Iterator) and at > 2 else each for at, each in enumerate(reduced)]
        except Exception:  # Whatever the object's own methods raise.
            self._opaque += 1
            return []
        digest = self._of(state)
        if self._opaque > opaque and _is_a_librarys(kind):
            return self._functions[functions:]
        return [digest]

    def _importable_name(self, value: Any) -> tuple[str, str] | None:
        if value is os.environ:
            module, name = "os", "environ"
        elif isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            module, name = type(value.__self__).__module__, value.__name__  # As `random.choice` is.
        elif isinstance(value, FunctionType | type | BuiltinMethodType | _CACHED):
            module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        else:
            return None
        found: Any = sys.modules.get(module)
        is_imported = self._is_imported(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not (is_imported and found is value):
            return None
        if not isinstance(value, FunctionType | type):
            self.named[id(value)] = module, name
        return module, name

    def _is_imported(self, module: str) -> bool:
        """Whether other processes import it by this name. Takes note of it either way."""
        if module not in sys.modules:
            return False
        if not self._can_import(module.partition(".")[0]):
            self.unimportable.add(sys.modules[module])
            return False
        self.imports.add(module)
        return True


def _can_import(name: str) -> bool:
    """Not so for a script, or for a module that was loaded from a file outside the import path."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return name != "__main__" and any(each.find_spec(name, None) for each in finders)


def _is_a_librarys(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file and is_installed(Path(file))) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _is_written(name: str, attribute: Any) -> bool:
    is_code = isinstance(attribute, FunctionType | classmethod | staticmethod | property)
    return is_code or name in _DECLARATIONS or not name.startswith(("__", "_abc_"))


def _held_by(value: Any) -> Any:
    """For the kinds whose own account of their state is missing, or differs among processes."""
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, classmethod | staticmethod | _CACHED):
        return value.__wrapped__
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return list(value)
    if isinstance(value, property):
        return value.fget, value.fset
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        plain = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
        return str(value.dtype), tuple(value.shape), plain.numpy().tobytes()
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
