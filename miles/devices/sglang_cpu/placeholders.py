"""A placeholder for torchvision, which SGLang imports at start-up but text models never call."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any, NoReturn

_CALL_TORCHVISION_ON_IMPORT = {"sglang.srt.multimodal.exact_gpu_image_preprocess"}


def _missing(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing(f"{owner}.{name}", (), {})


class _Missing(type):
    """A class that can be imported, named in annotations and subclassed, but not called."""

    def __getattr__(cls, name: str) -> type:
        return _missing(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{cls.__name__} is not available in the slim CPU install")


class _Module(types.ModuleType):
    """A module whose every attribute is a placeholder."""

    def __getattr__(self, name: str) -> type:
        return _missing(self.__name__, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that answers for torchvision with placeholders."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname.partition(".")[0] == "torchvision" or fullname in _CALL_TORCHVISION_ON_IMPORT:
            return importlib.machinery.ModuleSpec(fullname, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


def install() -> None:
    if "torchvision" in sys.modules or importlib.util.find_spec("torchvision"):
        return
    from transformers.utils import import_utils

    # transformers caches these answers. Asking first keeps it from using the placeholders.
    import_utils.is_torchvision_available()
    import_utils.is_torchvision_v2_available()
    sys.meta_path.insert(0, _Finder())
